"""Runs a job into a file, a folder or standard output, or again from its receipt."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from jitney.data.readers import format_of, named_format
from jitney.data.storage import File, locate, opened
from jitney.jobs import identity
from jitney.jobs.driver import JobDriver
from jitney.jobs.folder import OutputFolder
from jitney.jobs.folder_job import joined, run_into_folder
from jitney.jobs.journal import Header
from jitney.jobs.source import JobInput, UnreadableInput
from jitney.jobs.target import Outcome, Target
from jitney.jobs.task import Share
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject


def run_job(
    driver: JobDriver,
    source: JobInput,
    out: File,
    *,
    format: str | None = None,
    overwrite: bool = False,
    show: Callable[[str], object] = sys.stdout.write,
) -> JsonObject:
    """Does what `out` lacks, and returns the job's summary.

    `format` is an output's suffix, and `show` takes the rows if `out` is standard output.
    """
    if out.fs is None and format in (None, "jsonl") and source.part == (0, 1):
        outcome = _to_stream(driver, source, show)
    else:
        with rereadable(source) as source:
            if out.fs is None:
                outcome = _to_stream_at_the_end(driver, source, format, show)
            elif out.is_folder:
                return run_into_folder(driver, source, OutputFolder(out, format or "jsonl"), overwrite)
            else:
                outcome = _to_file(driver, source, Target.alone(out, format, overwrite), overwrite)
    return {"output": out.label if out.fs else None} | driver.summary(outcome)


def rerun_job(driver: JobDriver, source: JobInput, receipt: JsonObject) -> JsonObject:
    """The summary of a receipt's job, done again. Its rows are hashed and thrown away."""
    source = replace(source, format_1=identity.is_format_1(receipt))
    sources = source.each() if "files" in receipt["input"] else [source.surveyed()]
    driver.expect(sources)
    worker = driver.start(receipt, list(map(Share, sources)))
    surveyed = (driver.next_input() for _ in sources)
    outcomes = [driver.drain(_header(worker, each), each, len) for each in surveyed]
    whole = joined(identity.header_of(worker), sources, outcomes) if "files" in receipt["input"] else outcomes[0]
    return {"output": None} | driver.summary(whole)


def _to_file(driver: JobDriver, source: JobInput, target: Target, overwrite: bool) -> Outcome:
    target.refuse_to_replace(source.files)
    with target.locked() as output:
        published = None if overwrite else target.outcome()
        old = published.header if published else None if overwrite else output.recover()
        done = (published.end if published else output.checkpoint).tally
        source = _surveyed(driver, replace(source, format_1=identity.is_format_1(old)))
        driver.expect([source])
        header = _header(driver.start(old, [] if published else [Share(source, done.rows)], [target]), source)
        if old:
            stopped = not published and output.journal.last().stopped
            identity.check_continues(target.file, old, header, done, stopped, driver.task.keep_going)
            if stopped and not source.begins_with(done.rows, done.records):
                raise JitneyError(
                    f"{target.file} belongs to another job: the input's rows have changed before the bad one. "
                    "--overwrite starts over"
                )
            header = identity.continued(old, header, done.rows)
        if identity.is_format_1(old):
            logging.getLogger("jitney").warning(
                "%s began in format 1, and keeps that format's rules and fields; --overwrite starts over", target.file
            )
        if not published:
            return driver.fill(target, output, header, driver.next_input())
        # For `merge`, the record follows an input in which another shard's row was mended.
        target.record.replace(header | {"published": published.header["published"]}, target.record.checkpoints())
        target.drop_spool()
        driver.count_resumed(source, done.rows, done.rows)
        return Outcome(header, published.end)


def _to_stream(driver: JobDriver, source: JobInput, show: Callable[[str], object]) -> Outcome:
    source = _surveyed(driver, source)
    driver.expect([source])
    header = _header(driver.start(None, [Share(source)]), source)
    return driver.drain(header, driver.next_input(), lambda lines: show(lines.decode()))


def _to_stream_at_the_end(
    driver: JobDriver, source: JobInput, format: str | None, show: Callable[[str], object]
) -> Outcome:
    """A table's columns are known only after its last row."""
    with tempfile.TemporaryDirectory(prefix="jitney-") as folder:
        target = Target.alone(locate(Path(folder, f"rows.{format or 'jsonl'}")))
        if target.format.compression or target.format.kind == "parquet":
            raise JitneyError(f"standard output takes jsonl or csv, not {format}: name a file")
        outcome = _to_file(driver, source, target, overwrite=False)
        with open(target.file.path, encoding="utf-8", newline="") as rows:
            for line in rows:
                show(line)
    return outcome


def _surveyed(driver: JobDriver, source: JobInput) -> JobInput:
    """The input of a single output, without the files that the job may leave out."""
    if driver.task.keep_going and len(source.files) > 1:
        readable: list[File] = []
        for each in replace(source, part=(0, 1)).each():
            try:
                readable += each.surveyed().files
            except UnreadableInput as error:
                driver.give_up(each, error)
        source = replace(source, files=tuple(readable))
    source = source.surveyed()
    if source.shard and not source.shard.rows and next(replace(source, shard=None).records(), None) is None:
        is_table = any(format_of(file, source.format).startswith(("csv", "tsv")) for file in source.files)
        raise JitneyError(f"{source} has no rows" + " below its header" * is_table)
    return source


def _header(worker: Header, source: JobInput) -> Header:
    header = identity.header_of(worker, source)
    return header if source.name else header | {"input": {"sha256": source.digest()} | header["input"]}


@contextmanager
def rereadable(source: JobInput, needed: bool = True) -> Iterator[JobInput]:
    """With a copy of each stream in its place."""
    with tempfile.TemporaryDirectory(prefix="jitney-") as folder:
        files = list(source.files)
        for at, file in enumerate(files):
            if needed and file.is_stream:
                with opened(file, unpack=False) as stream, Path(folder, str(at)).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
                name = file.name if named_format(file) else "stdin.jsonl"
                files[at] = replace(locate(copy.name), label=file.label, name=name, is_copy=True)
        yield replace(source, files=tuple(files))
