"""`jitney generate --prompts`."""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Option

from jitney import files
from jitney.cli import INTERRUPTED, output, turns
from jitney.cli.prompt_rows import PromptRow, read_prompts
from jitney.cli.turn_options import Prompting, SamplingOptions, Serving
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.engine.results import Turn

FORMAT_VERSION = 1
BATCH_SIZE = 8


@dataclass(frozen=True)
class Many:
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Many prompts: one a line, or rows with a prompt or messages.")
    ] = None
    format: Annotated[
        str | None, Option(metavar="NAME", help="text, jsonl, csv, tsv or parquet, if its name does not say.")
    ] = None
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT.jsonl", help="Their results.")] = None
    samples: Annotated[int | None, Option(metavar="N", min=1, help="Samples of each prompt.")] = None
    batch_size: Annotated[int | None, Option(metavar="N", min=1, help=f"Rows at a time: {BATCH_SIZE}.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False

    def refuse_without_prompts(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) != field.default:
                raise JitneyError(f"--{field.name.replace('_', '-')} needs --prompts FILE")


class _Results(ExitStack):
    """Writes turns in input order. The file is opened for the first, so that a refused run replaces nothing."""

    def __init__(self, many: Many, rows: list[PromptRow]) -> None:
        super().__init__()
        self._many, self._rows = many, rows
        self._file: TextIO | None = sys.stdout if many.output is None else None
        self._early: dict[int, Turn] = {}
        self.reasons: Counter[str] = Counter()
        self.speculation = Counter(turns.NO_SPECULATION)
        self.tokens = self.reused = self._next = 0
        self.callback(self._write_early)

    def add(self, index: int, turn: "Turn") -> None:
        if turn.finish_reason != "cancelled":
            self.reasons[turn.finish_reason] += 1
            self.tokens += len(turn.tokens)
            self.reused += turn.reused
            self.speculation.update({key: getattr(turn.speculation, key, 0) for key in turns.NO_SPECULATION})
            self._early[index] = turn
        while self._next in self._early:
            self._write(self._next)
            self._next += 1

    def _write_early(self) -> None:
        """After an interruption, these are the turns that ended while one before them did not."""
        for index in sorted(self._early):
            self._write(index)
        if self._file is not None and self._file is not sys.stdout:
            self._file.close()

    def _write(self, index: int) -> None:
        if self._file is None:
            assert self._many.output is not None
            self._file = self._many.output.open("w" if self._many.overwrite else "x", encoding="utf-8", newline="\n")
        prompt, sample = divmod(index, self._many.samples or 1)
        found = turns.record(self._early.pop(index))
        del found["timings"], found["reused"], found["speculation"]  # these depend on a row's neighbours, or on time
        row = {"format_version": FORMAT_VERSION, "id": self._rows[prompt].id, "sample": sample, **found}
        print(output.to_json(row), file=self._file, flush=True)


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
    if json and many.output is None:
        raise JitneyError("with --prompts, --json prints a summary, so the rows need -o OUT.jsonl")
    if samples > 1 and not settings["temperature"]:
        output.note("notice: at --temperature 0 all samples of a prompt are the same")
    if many.output is not None:
        files.check_destination(many.output, [many.prompts], overwrite=many.overwrite)
    rows = read_prompts(many.prompts, prompting.encoding, many.format, prompting.opening(), chat)
    total = len(rows) * samples

    with serving.session(model, many.prompts, many.output) as session:
        if many.output is not None:
            files.check_destination(many.output, [*session.model.files, serving.tokenizer, serving.draft])
        prompts = [row.encode(session.model.tokenizer, session.context, parse_special) for row in rows]
        start = time.perf_counter()
        with _Results(many, rows) as results, output.progress("generating", bar=many.output is not None) as update:

            def on_turn(index: int, turn: "Turn") -> None:
                results.add(index, turn)
                update(results.reasons.total(), total)

            update(0, total)
            size = many.batch_size or BATCH_SIZE
            session.generate_many(prompts, n=samples, batch_size=size, on_turn=on_turn, **settings)
        seconds = time.perf_counter() - start

    done = results.reasons.total()
    if json:
        counts = {"prompts": len(rows), "rows": done, "tokens": results.tokens, "reused": results.reused}
        summary = {"seconds": seconds, "seed": settings["seed"], "settings": settings, "route": session.route}
        totals = {"finish_reasons": results.reasons, "speculation": results.speculation}
        output.print_json({"output": many.output, **counts, **totals, **summary})
    remarks = [f"{done} of {total} rows, {results.tokens} tokens in {seconds:.1f} s"]
    for reason, limit in (("length", "budget"), ("context", "context")):
        remarks += [f"the {limit} cut {results.reasons[reason]} short"] * (reason in results.reasons)
    remarks += [f"sampled with --seed {settings['seed']}"] * bool(settings["temperature"])
    remarks += ["interrupted: the finished rows are kept"] * (done < total)
    output.note(f"[{'; '.join(remarks)}]")
    if done < total:
        raise typer.Exit(INTERRUPTED)
