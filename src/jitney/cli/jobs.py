"""What `score`, `generate --prompts` and `merge` share: the options of a job, running one, and showing its progress."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from jitney.cli import FAILED, options, output, sessions
from jitney.data import inputs
from jitney.data.readers import FormatName, check_encoding, format_of
from jitney.data.storage import STANDARD, File, locate
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.jobs.driver import JobStatus
    from jitney.jobs.source import JobInput
    from jitney.jobs.task import Executor, Task
    from jitney.session import Session

Overwrite = Annotated[bool, Option("--overwrite", help="Start over, whatever the output holds.")]
OutputSuffix = Literal["jsonl", "jsonl.gz", "jsonl.zst", "csv", "csv.gz", "csv.zst", "parquet"]


@dataclass(frozen=True)
class JobOptions:
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="OUT", help="A .jsonl, .csv or .parquet file, a FOLDER/, a URL, or -."),
    ] = None
    output_format: Annotated[OutputSuffix | None, Option(help="For a folder or for -. By default jsonl.")] = None
    format: Annotated[FormatName | None, Option(help="The input's. By default, as its name says.")] = None
    batch_size: Annotated[
        int | None, Option("--batch-size", "-b", metavar="N", min=1, help="The most rows at a time.")
    ] = None
    shard: Annotated[str, Option(metavar="I/N", help="Do only part I of N, counting from 0.")] = "0/1"
    keep_going: Annotated[
        bool, Option("--keep-going", help="Write an error row for a bad row, and leave out an unreadable file.")
    ] = False
    overwrite: Overwrite = False
    engine: Annotated[Literal["local", "ray"], Option(help="Work in this process, or on a Ray cluster.")] = "local"
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Of Ray. By default one for each accelerator, or each machine.")
    ] = None

    @property
    def out(self) -> File:
        return locate(self.output or STANDARD)

    def source(self, places: Sequence[str], encoding: str, json: bool) -> "JobInput":
        """The input files, after the checks that need no model."""
        from jitney.jobs.source import JobInput, parsed_part

        if json and self.out.fs is None:
            raise JitneyError("--json prints a summary, so the rows need -o with a file or a folder")
        if self.workers and self.engine != "ray":
            raise JitneyError("--workers needs --engine ray")
        check_encoding(encoding)
        files = inputs.find(places, self.format, excluding=self.out)
        for file in files:
            format_of(file, self.format)
        return JobInput(tuple(files), self.format, encoding, parsed_part(self.shard))

    def opener(self, model: str, **keywords: Any) -> Callable[..., "Session"]:
        """`open_session`, for a worker to call. One on a cluster has another working folder."""
        named: dict[str, Any] = {"model": model} | keywords
        for name in ("model", "tokenizer", "adapter", "draft") * (self.engine == "ray"):
            if named.get(name) and os.path.exists(named[name]):
                named[name] = os.path.abspath(named[name])
        return partial(sessions.open_session, **named)

    def executor(self, where: options.Where) -> "Executor":
        from jitney.jobs.cluster import RayExecutor
        from jitney.jobs.task import run_here

        device = "cpu" if where.backend == "native" else where.device
        return RayExecutor(self.workers, device, where.threads) if self.engine == "ray" else run_here

    def run(self, task: "Task", source: "JobInput", executor: "Executor") -> dict[str, Any]:
        from jitney.jobs.driver import JobDriver
        from jitney.jobs.run import rereadable, run_job

        out, stdout = self.out, sys.stdout

        def show(rows: str) -> None:
            output.write(rows.replace("\r\n", "\n") if stdout.isatty() else rows, stdout)

        with (
            redirect_stdout(sys.stderr),  # Ray reports a lost worker on standard output
            _resumption_noted(out),
            _progress(bar=out.fs is not None) as progress,
            rereadable(source, needed=self.engine == "ray") as source,
            JobDriver(task, executor, progress) as driver,
        ):
            return run_job(driver, source, out, format=self.output_format, overwrite=self.overwrite, show=show)


def note_errors(summary: dict[str, Any]) -> None:
    if summary["errors"]:
        output.note(f"notice: {summary['errors']:,} of {summary['rows']:,} rows have an error instead of a result")


def exit_if_incomplete(summary: dict[str, Any]) -> None:
    if failed := [entry["input"] for entry in summary.get("failed", ())]:
        output.note(f"the job is incomplete, since it has left out {inputs.listed(failed)}")
        raise typer.Exit(FAILED)


def describe(status: "JobStatus") -> str:
    parts = [f"{status.files_done:,} of {status.files:,} files"] * (status.files > 1)
    parts.append(f"{status.rows:,} row{'s' * (status.rows != 1)}")
    if status.new_tokens and status.seconds:
        parts.append(f"{status.new_tokens / status.seconds:,.0f} tokens/s")
    if status.size and (new := status.size_done - status.size_resumed) > 0:
        left = max(0.0, status.size - status.size_done) * status.seconds / new
        parts.append(f"{timedelta(seconds=round(left))} left")
    return ", ".join(parts)


@contextmanager
def _resumption_noted(out: File) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if out.fs is not None:
            output.note("interrupted: the rows that are done are kept, and the same command resumes")
        raise


@contextmanager
def _progress(bar: bool) -> Iterator[Callable[["JobStatus"], None]]:
    with output.status(bar=bar) as update:
        yield lambda status: update(status.size_done / status.size if status.size else None, describe(status))
