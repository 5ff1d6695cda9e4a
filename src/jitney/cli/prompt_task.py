"""`generate --prompts` as the task of a job."""

import hashlib
import itertools
import json
import logging
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from jitney import receipts
from jitney.cli import output, turns
from jitney.data.records import Record, as_list
from jitney.engine.buckets import bucket
from jitney.engine.generation.batch import Batch
from jitney.engine.generation.draft_source import files_of
from jitney.engine.generation.job import Job
from jitney.engine.settings import CONSTRAINTS, Settings
from jitney.jobs import identity
from jitney.jobs.journal import Header
from jitney.jobs.tally import Tally, record_term
from jitney.jobs.task import OutputBlock, WorkerReport, chunks
from jitney.jobs.templates import TEMPLATE_FIELDS, template_arguments, template_date
from jitney.model.errors import JitneyError
from jitney.session import Session

FORMAT_VERSION = 1  # of an output row
BATCH_SIZE = 8
# Batches to a block, in which a turn that ends makes room for the next. Where the batch can change a bit, a block is
# written whole, and so is what a kill loses.
BLOCK_BATCHES, WHOLE_BLOCK_BATCHES = 64, 8
BLOCK_CHARACTERS = 2**24
COLUMNS = {"format_version": "int64", "id": None, "sample": "int64", "text": "string", "error": "string"}
_SOURCES = ("prompt", "messages", "text")


@dataclass(frozen=True)
class PromptRules:
    """How a row becomes a prompt."""

    text_column: str | None
    chat: bool  # whether text becomes a user's message
    opening: list[dict[str, str]]  # goes before every conversation
    parse_special: bool
    chat_template_kwargs: Mapping[str, Any] | None

    def prompt(self, record: Record) -> str | list[Any]:
        if record.problem:
            raise JitneyError(record.problem)
        found = record.filled([self.text_column] if self.text_column else _SOURCES)
        if len(found) != 1:
            wanted = (
                repr(self.text_column) if self.text_column else "exactly one of the fields prompt, text and messages"
            )
            raise JitneyError(f"a row needs {wanted}; it has {record.listed()}")
        value = record.get(found[0])
        if found == ["messages"]:
            if not (value := as_list("messages", value)):
                raise JitneyError('messages must be a list of at least one {"role": ..., "content": ...}')
            if self.opening and isinstance(value[0], dict) and value[0].get("role") == "system":
                raise JitneyError("the row has a system message, and --system gives another")
            return [*self.opening, *value]
        if not isinstance(value, str) or not value:
            raise JitneyError("the prompt must be text that is not empty")
        if not self.chat and (self.opening or self.chat_template_kwargs):
            flag = "--system" if self.opening else "--chat-template-kwargs"
            raise JitneyError(f"the row is plain text, for which {flag} needs --chat")
        return [*self.opening, {"role": "user", "content": value}] if self.chat else value

    def note_unused(self, record: Record, is_chat: bool) -> None:
        sources = [self.text_column.partition(".")[0].casefold()] if self.text_column else _SOURCES
        used = (*sources, "id", *CONSTRAINTS, *TEMPLATE_FIELDS * is_chat)
        if unused := [name for name in record.fields if name.casefold() not in used and record.holds(name)]:
            logging.getLogger("jitney").warning("these fields of the prompts are not used: %s", ", ".join(unused))


@dataclass(frozen=True)
class PromptTask:
    open_session: Callable[..., Session]
    rules: PromptRules
    settings: Mapping[str, Any]  # of `Session.generate`
    is_seed_fresh: bool
    drafting: Mapping[str, Any]  # the options of speculation
    reads: list[Path]  # besides the model
    samples: int
    batch_size: int | None
    keep_going: bool
    today: date = field(default_factory=date.today)

    @property
    def chunk_rows(self) -> int:
        return self.rows_in(WHOLE_BLOCK_BATCHES // 2, self.batch_size)

    def rows_in(self, batches: int, batch_size: int | None) -> int:
        return max(1, batches * (batch_size or BATCH_SIZE) // self.samples)

    def open(self, earlier: Header | None, **placement: Any) -> "PromptWorker":
        return PromptWorker(self, self.open_session(**placement), earlier)


@dataclass
class _PromptRow:
    number: int
    record: Record
    jobs: list[Job] = field(default_factory=list)  # one for each sample
    refusal: JitneyError | None = None

    @property
    def error(self) -> JitneyError | None:
        return self.refusal or next((job.error for job in self.jobs if job.error), None)

    @property
    def is_interrupted(self) -> bool:
        return any(job.finish_reason == "cancelled" and not job.error for job in self.jobs)


class PromptWorker:
    def __init__(self, task: PromptTask, session: Session, earlier: Header | None) -> None:
        receipts.start_hashing(session.model)
        self._task, self._session, self._name = task, session, uuid.uuid4().hex
        self._settings = Settings(**task.settings)
        if earlier and task.is_seed_fresh:
            self._settings = replace(self._settings, seed=earlier["settings"].get("seed"))
        self._batch_size = identity.kept_batch_size(task.batch_size, earlier, session.shape_invariant)
        self._day = template_date(session.model.tokenizer, earlier, task.today)
        self._spent = Counter[str]()

    def report(self) -> WorkerReport:
        reads = [*self._session.model.files_with_adapter, *self._task.reads]
        return WorkerReport(self._name, self._identity, reads, self._session.route, dict(self._spent))

    def blocks(self, records: Iterable[tuple[int, Record]], done: int, name: str) -> Iterator[OutputBlock]:
        is_invariant, settings = self._session.shape_invariant, self._settings
        if name:  # or the same rows of a folder's files would all draw the same noise
            digest = hashlib.sha256(ascii((settings.seed, name)).encode()).digest()
            settings = replace(settings, seed=int.from_bytes(digest[:8]))
        size = self._task.rows_in(BLOCK_BATCHES if is_invariant else WHOLE_BLOCK_BATCHES, self._batch_size)
        for block in chunks(records, size, BLOCK_CHARACTERS):
            if not is_invariant:
                self._session.forget_prefix()  # a resumed job starts with an empty cache
            width = min(self._batch_size or BATCH_SIZE, bucket(len(block) * self._task.samples))
            with self._session.batch(width) as batch:
                rows = deque(self._submitted(batch, settings, *numbered) for numbered in block)
                yield from self._generated(batch, rows, is_invariant)
            if rows:
                return

    def _generated(self, batch: Batch, rows: deque[_PromptRow], is_invariant: bool) -> Iterator[OutputBlock]:
        """Takes the rows off as they are written. A bad one leaves the rest."""
        while rows:
            if bad := next((row for row in rows if row.error and not self._task.keep_going), None):
                yield OutputBlock(b"", Tally(), self.report(), str(bad.record.refusal(bad.error)))
                return
            if any(row.is_interrupted for row in rows):
                batch.close()
                # Rows that ended before earlier ones did are kept too, until the job resumes.
                yield replace(self._written([row for row in rows if not row.is_interrupted]), provisional=True)
                raise KeyboardInterrupt
            ended = list(itertools.takewhile(lambda row: all(job.turn for job in row.jobs), rows))
            if ended and (is_invariant or len(ended) == len(rows)):
                yield self._written([rows.popleft() for _ in ended])
            while batch and not batch.step_or_interrupt():
                pass

    @cached_property
    def _identity(self) -> Header:
        task = self._task
        settings = asdict(self._settings) | asdict(task.rules) | {"samples": task.samples, **task.drafting}
        if drafts := files_of(task.drafting["draft"]):  # under rejection sampling, they decide a seed's text
            settings["draft_files"] = list(map(receipts.file_digest, drafts))
        found = identity.of_worker("generate", self._session, self._batch_size, self._day)
        return found | {
            "settings": json.loads(json.dumps(settings | {"context": self._session.context})),
            "table": COLUMNS,
        }

    def _submitted(self, batch: Batch, settings: Settings, number: int, record: Record) -> _PromptRow:
        row, rules = _PromptRow(number, record), self._task.rules
        try:
            prompt: Any = rules.prompt(record)  # and its ids after the first sample
            rules.note_unused(record, is_chat := isinstance(prompt, list))
            own = {name: record.get(name) for name in CONSTRAINTS if record.holds(name)}
            own |= {"json_schema": record.decoded("json_schema")} if "json_schema" in own else {}
            options: dict[str, Any] = {
                "parse_special": rules.parse_special,
                "chat_template_kwargs": template_arguments(record, rules.chat_template_kwargs, self._day)
                if is_chat
                else None,
            }
            for sample in range(self._task.samples):
                row.jobs.append(batch.submit(prompt, **options, **vars(settings.for_sample(number, sample)) | own))
                row.jobs[-1].streamed, prompt, options = False, row.jobs[-1].prompt, {}
        except JitneyError as error:
            row.refusal = error
        return row

    def _written(self, rows: list[_PromptRow]) -> OutputBlock:
        lines, tally = [], Tally()
        for row in rows:
            given, error = row.record.get("id"), row.error
            start = {"format_version": FORMAT_VERSION, "id": row.number if given in (None, "") else given}
            tally += Tally(rows=1, errors=int(bool(error)), records=record_term(row.number, row.record))
            for sample in range(self._task.samples):
                found = {"error": f"{row.record.place}: {error}"} if error else self._result(row.jobs[sample])
                tally += Tally(tokens=len(found.get("tokens", ())))
                lines.append(f"{output.to_json(start | {'sample': sample} | found)}\n")
        return OutputBlock("".join(lines).encode(), tally, self.report())

    def _result(self, job: Job) -> dict[str, Any]:
        """What depends on a row's neighbours, or on time, is only counted."""
        found = turns.record(job.result())
        del found["timings"]
        speculation = found.pop("speculation")
        self._spent.update({name: speculation[name] for name in turns.NO_SPECULATION})
        self._spent.update({"reused": found.pop("reused"), found["finish_reason"]: 1})
        return found
