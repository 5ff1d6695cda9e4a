"""Runs a job that gives each input file an output of its own."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from jitney.jobs import identity
from jitney.jobs.driver import BadRow, JobDriver
from jitney.jobs.folder import OutputFolder
from jitney.jobs.journal import Header, JobCheckpoint
from jitney.jobs.source import JobInput, Shard, UnreadableInput
from jitney.jobs.tally import Tally, hexadecimal
from jitney.jobs.target import Outcome, Target
from jitney.jobs.task import Share
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject

LOOKUPS = 16  # outputs that are examined at once, since a bucket is slow to answer but answers many


def run_into_folder(driver: JobDriver, whole: JobInput, folder: OutputFolder, overwrite: bool) -> JsonObject:
    index, count = whole.part
    if overwrite and count > 1:
        raise JitneyError("with --shard, --overwrite would remove the other shards' outputs: delete the folder first")
    sources, targets = whole.each(), folder.targets(whole.files)[index::count]
    with folder.locked(shared=count > 1), ThreadPoolExecutor(LOOKUPS) as pool:
        old = None if overwrite else folder.header()
        found = [None] * len(targets) if overwrite else list(pool.map(_standing, targets, sources))
        driver.expect(sources)
        for source, standing in zip(sources, found, strict=True):
            if isinstance(standing, UnreadableInput):
                driver.give_up(source, standing)
        outcomes = [standing if isinstance(standing, Outcome) else None for standing in found]
        missing = [at for at, standing in enumerate(found) if standing is None]
        shares = [Share(sources[at], _resumable(targets[at], sources[at], old)) for at in missing]
        worker = driver.start(old, shares)
        header = identity.header_of(worker) | {"suffix": folder.suffix}
        _check_continues(folder, old, header, list(filter(None, outcomes)), driver.task.keep_going)
        if overwrite:
            folder.clear(targets)
        folder.journal.replace(header)
        for source, outcome in zip(sources, outcomes, strict=True):
            if outcome:
                driver.count_resumed(source, outcome.end.tally.rows, outcome.end.tally.rows)
        for at, share in zip(missing, shares, strict=True):
            try:
                outcomes[at] = _filled(driver, targets[at], share, worker)
            except UnreadableInput as error:
                driver.give_up(share.input, error)
            except BadRow:
                folder.journal.replace(header | {"stopped": True})
                raise
        finished = [source for source, outcome in zip(sources, outcomes, strict=True) if outcome]
        summary = driver.summary(joined(header, finished, list(filter(None, outcomes))))
        if count == 1:
            folder.save_receipt(summary["receipt"])
    return {"output": folder.root.label, "files": len(finished)} | summary


def _standing(target: Target, source: JobInput) -> Outcome | UnreadableInput | None:
    """The outcome of a file that is done. Its input is read again only if it has been touched.

    If that fails, the output stays as it is, but nothing shows that it is still the input's.
    """
    outcome = target.outcome()
    if outcome and (source.stamp is None or outcome.header["stamp"] != source.stamp):
        try:
            shard = source.surveyed().shard
        except UnreadableInput as error:
            return error
        if shard and asdict(shard) != outcome.header["shard"]:
            raise JitneyError(
                f"the rows of {source} are not those that {target.file} was made from: "
                "delete that output to have it made again"
            )
        target.record.replace(outcome.header | {"stamp": source.stamp}, [outcome.end])
    if outcome:
        target.drop_spool()
    return outcome


def _resumable(target: Target, source: JobInput, job: Header | None) -> int:
    """How many rows of an unfinished file stand. A spool is the job's own, so one that does not fit is dropped."""
    if job is None or not target.spool.exists():
        return 0
    with target.locked() as output:
        try:
            old, done = output.recover(), output.checkpoint.tally
            fits = old and not identity.changes(old | {"shard": {}}, job)
            return done.rows if fits and source.begins_with(done.rows, done.records) else 0
        except JitneyError:
            return 0


def _filled(driver: JobDriver, target: Target, share: Share, worker: Header) -> Outcome:
    source = driver.next_input()
    header = identity.header_of(worker, source) | {"stamp": source.stamp}
    with target.locked() as output:
        if share.done and (old := output.recover()):
            header = identity.continued(old, header, share.done)
        if output.checkpoint.tally.rows != share.done:
            raise JitneyError(f"another process is writing {target.file}")
        if output.checkpoint.tally.errors and not driver.task.keep_going:
            raise JitneyError(f"{target.file} has error rows: pass --keep-going again, or --overwrite to start over")
        return driver.fill(target, output, header, source)


def joined(job: Header, sources: Sequence[JobInput], outcomes: Sequence[Outcome]) -> Outcome:
    """A folder's outputs as one, so that the receipt does not grow with them by more than their names."""
    tally, digest, environments = Tally(), hashlib.sha256(), []
    for outcome in outcomes:
        starts = outcome.header["environments"]
        environments += [entry | {"from_row": tally.rows + entry["from_row"]} for entry in starts]
        tally += outcome.end.tally
        digest.update(outcome.end.sha256.encode())
    reading = {"format": sources[0].format, "encoding": sources[0].encoding} if sources else {}
    source = job["input"]["source"] | reading | {"path": [source.files[0].url for source in sources]}
    header = job | {
        "input": {"files": len(sources), "source": source},
        "shard": asdict(Shard(0, 1, 0, tally.rows, hexadecimal(tally.records))),
        "environments": identity.without_repeats(environments or job["environments"]),
    }
    return Outcome(header, JobCheckpoint(tally, sha256=digest.hexdigest()))


def _check_continues(
    folder: OutputFolder, old: Header | None, new: Header, outcomes: Sequence[Outcome], keep_going: bool
) -> None:
    if old:
        if old["suffix"] != folder.suffix:
            raise JitneyError(f"{folder.root} has --output-format {old['suffix']}. --overwrite starts over")
        done = sum((outcome.end.tally for outcome in outcomes), Tally())
        identity.check_continues(folder.root, old, new, done, "stopped" in old, keep_going)
    # Shards that began at the same moment have not seen each other's headers.
    for outcome in outcomes:
        for change in identity.changes(outcome.header | {"shard": {}}, new):
            if change.name not in identity.MENDABLE:
                raise JitneyError(f"{folder.root} holds outputs of another job: {change}. --overwrite starts over")
