"""`jitney eval`: lm-evaluation-harness's own command line, with the `jitney` model."""

import io
import json as json_module
import re
import sys
from contextlib import redirect_stdout
from copy import copy
from typing import Annotated, Any

import typer

from jitney.cli import REFUSED, options, output, sessions
from jitney.model.errors import JitneyError

# The short flags are left to the harness, where -t is --tasks and -c is --use_cache.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def evaluate(
    invocation: typer.Context,
    model: options.ModelName,
    context: Annotated[int | None, typer.Option("--context", metavar="N", min=2, help="In tokens.")] = None,
    tokenizer: options.TokenizerPath = None,
    adapter: options.AdapterPath = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    device: Annotated[
        str, typer.Option("--device", metavar="NAME", help="auto, cpu, gpu, tpu, or as for torch, cuda or cuda:N.")
    ] = "auto",
    backend: options.Backend = "auto",
    mesh: options.Mesh = None,
    precision: options.Precision = None,
    threads: Annotated[
        int | None, typer.Option("--threads", metavar="N", min=1, help="Of the native back end.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Run lm-evaluation-harness's tasks: jitney eval MODEL --tasks NAME,NAME.

    Every other flag after MODEL is that of `lm-eval run`, such as --num_fewshot, --limit, --include_path,
    --apply_chat_template, --output_path and --log_samples. The harness downloads a task's data.
    """
    from jitney.model.files.locate import locate

    if model.startswith("-"):
        raise JitneyError("the model comes first: jitney eval MODEL --tasks NAME")
    locate(model)
    from jitney.evaluation.rerun_eval import require_harness

    require_harness()
    flags = [re.sub(r"(?<=^--)[a-z-]+", lambda name: name[0].replace("-", "_"), flag) for flag in invocation.args]
    if any(flag.partition("=")[0] in ("--model", "-M") for flag in flags):
        raise JitneyError("eval takes no --model: its model is MODEL")
    own = {
        "max_length": context,
        "tokenizer": tokenizer,
        "adapter": adapter,
        "chat_template_kwargs": options.template_arguments(chat_template_kwargs) or None,
        "backend": backend,
        "mesh": mesh,
        "precision": precision,
        "threads": threads,
    }
    arguments = {"pretrained": model} | {name: value for name, value in own.items() if value not in (None, "auto")}
    start = ["--model", "jitney", "--model_args", json_module.dumps(arguments), "--device", device]
    sessions.configure_jax(device)
    printed, asked = _run([*start, "--batch_size", "auto", *flags, *["--show_config"] * json])
    if json:
        # --show_config prints the results as indented JSON, among the harness's other lines.
        opening = printed.rindex('{\n  "results"')
        results = json_module.JSONDecoder().raw_decode(printed, opening)[0]
        # `reproduce` needs these. The harness adds the first two only to the files that it writes.
        results |= {name: getattr(asked, name) for name in ("system_instruction", "fewshot_as_multiturn")}
        results["config"]["samples"] = asked.samples
        output.print_json(results)
    else:
        output.write(printed)


def _run(arguments: list[str]) -> tuple[str, Any]:
    """Returns what the harness prints, and its configuration."""
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig
    from lm_eval.utils import setup_logging

    import jitney.evaluation.harness  # noqa: F401  Registers the model.
    from jitney.evaluation.rerun_eval import harness_errors

    original, sys.argv = sys.argv, ["lm-eval", "run", *arguments]
    try:
        with harness_errors(), redirect_stdout(io.StringIO()) as printed:
            setup_logging()
            parser = HarnessCLI()
            parsed = parser.parse_args()
            asked = EvaluatorConfig.from_cli(copy(parsed))
            parser.execute(parsed)
    except SystemExit as exit_:  # its parser has printed the reason
        raise typer.Exit(REFUSED if exit_.code else 0) from None
    finally:
        sys.argv = original
    return printed.getvalue(), asked
