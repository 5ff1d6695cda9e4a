"""Scoring as the task of a job."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from jitney import receipts
from jitney.data.records import Record
from jitney.jobs import identity
from jitney.jobs.journal import Header
from jitney.jobs.task import OutputBlock, WorkerReport, json_lines
from jitney.scoring.blocks import RowScorer
from jitney.scoring.options import Options
from jitney.session import Session


@dataclass(frozen=True)
class ScoringTask:
    open_session: Callable[..., Session]
    options: Options
    keep_going: bool = False
    batch_size: int | None = None
    today: date = field(default_factory=lambda: date.today())
    chunk_rows: int = 512

    def open(self, earlier: Header | None, **placement: Any) -> "ScoringWorker":
        session = self.open_session(**placement)
        receipts.start_hashing(session.model)
        return ScoringWorker(session, self.options, self.keep_going, self.batch_size, earlier, self.today)


class ScoringWorker(RowScorer):
    def report(self) -> WorkerReport:
        read = self.model.files_with_adapter
        return WorkerReport(self._name, self._identity, read, self.session.route, asdict(self.timings()))

    def blocks(self, records: Iterable[tuple[int, Record]], done: int, name: str) -> Iterator[OutputBlock]:
        for block in self.scored(records, done):
            provisional = bool(block.bad) and not self.session.shape_invariant
            bad = str(block.bad) if block.bad else None
            yield OutputBlock(json_lines(block.outputs), block.tally, self.report(), bad, provisional)

    @cached_property
    def _name(self) -> str:
        return uuid.uuid4().hex

    @cached_property
    def _identity(self) -> Header:
        found = identity.of_worker("score", self.session, self.batch_size, self.day, self.format_1)
        return found | {"settings": self.options.stored(), "table": self.options.columns()}
