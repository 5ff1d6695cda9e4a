"""`jitney generate --prompts`."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jitney.cli import jobs, output, turns
from jitney.cli.hosts import refuse_on_ray
from jitney.cli.turn_options import Prompting, SamplingOptions, Serving
from jitney.model.errors import JitneyError


@dataclass(frozen=True)
class Many(jobs.JobOptions):
    prompts: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Many prompts: one a line, or rows with a prompt or messages. Repeatable."),
    ] = None
    text_column: Annotated[str | None, Option(metavar="NAME", help="Take each prompt from this field.")] = None
    samples: Annotated[int | None, Option(metavar="N", min=1, help="Samples of each prompt.")] = None

    def refuse_without_prompts(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) != field.default:
                raise JitneyError(f"--{field.name.replace('_', '-')} needs --prompts FILE")


def generate_many(
    model: str,
    many: Many,
    prompting: Prompting,
    sampling: SamplingOptions,
    serving: Serving,
    chat: bool,
    parse_special: bool,
    json: bool,
) -> None:
    assert many.prompts is not None
    settings, samples = sampling.settings(), many.samples or 1
    if samples > 1 and not settings["temperature"]:
        output.note("notice: at --temperature 0 all samples of a prompt are the same")
    if many.engine == "ray" and (serving.trace or serving.trace_layers):
        raise JitneyError("--trace follows one process, so it does not go with --engine ray")
    refuse_on_ray(many.engine, serving.mesh)
    source = many.source(many.prompts, prompting.encoding, json)
    from jitney.cli.prompt_task import PromptRules, PromptTask

    start = time.perf_counter()
    with ExitStack() as stack:
        traced = serving.session(model, *(file.local for file in (*source.files, many.out)))
        task = PromptTask(
            many.opener(model, **serving.keywords()) if many.engine == "ray" else partial(stack.enter_context, traced),
            PromptRules(
                many.text_column, chat, prompting.opening(), parse_special, prompting.template_arguments() or None
            ),
            settings,
            is_seed_fresh=sampling.seed in (None, -1) and bool(settings["temperature"]),
            drafting={name: getattr(serving, name) for name in ("draft", "verify", "spec")},
            reads=[Path(name) for name in (serving.tokenizer, serving.draft) if name],
            samples=samples,
            batch_size=many.batch_size,
            keep_going=many.keep_going,
        )
        summary = many.run(task, source, many.executor(serving))
    settings["seed"] = summary["receipt"]["settings"]["seed"]
    _report(summary, samples, settings, time.perf_counter() - start, json)
    jobs.exit_if_incomplete(summary)


def _report(summary: dict[str, Any], samples: int, settings: dict[str, Any], seconds: float, json: bool) -> None:
    """Rows and tokens are the whole job's. The other counts are this run's."""
    spent, rows = summary["timings"], summary["rows"] * samples
    reasons = {reason: spent[reason] for reason in ("stop", "length", "context") if reason in spent}
    jobs.note_errors(summary)
    if json:
        job = {
            key: summary[key] for key in ("output", "files", "failed", "resumed", "errors", "tokens") if key in summary
        }
        counts = {"prompts": summary["rows"], "rows": rows, "reused": spent.get("reused", 0), "finish_reasons": reasons}
        run = {"speculation": {name: spent.get(name, 0) for name in turns.NO_SPECULATION}, "seconds": seconds}
        output.print_json(
            job | counts | run | {"seed": settings["seed"], "settings": settings, "route": summary["route"]}
        )
    remarks = [f"{rows} rows, {summary['tokens']} tokens in {seconds:.1f} s"]
    remarks += [f"{summary['resumed'] * samples} were done before"] * bool(summary["resumed"])
    for reason, limit in (("length", "budget"), ("context", "context")):
        remarks += [f"the {limit} cut {reasons.get(reason)} short"] * (reason in reasons)
    remarks += [f"sampled with --seed {settings['seed']}"] * bool(settings["temperature"])
    output.note(f"[{'; '.join(remarks)}]")
