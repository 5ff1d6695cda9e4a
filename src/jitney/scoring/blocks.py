"""Turns input rows into output rows, a block at a time. Nothing here writes a file."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from jitney.data.records import Record
from jitney.engine.results import Scores, Span
from jitney.engine.settings import MOST_TOP_LOGPROBS, whole
from jitney.model.errors import JitneyError
from jitney.scoring.rows import LONG, Encoded, RowEncoder, prefix_token, template_date
from jitney.scoring.run import Run
from jitney.session import Session

RESULTS = ("id", "logprob", "n_tokens", "n_bytes", "is_greedy", "truncated", "error")
TOKEN_RESULTS = ("token_logprobs", "token_ids", "offsets")


@dataclass(frozen=True)
class Options:
    """What decides an output row, besides the model and the input row."""

    context: int | None = None
    long: str = "error"
    prefix_token: int | Literal["auto"] | None = "auto"
    parse_special: bool = False
    text_column: str | None = None
    id_column: str | None = None
    keep_columns: Sequence[str] | str = ()  # names, or "all"
    token_logprobs: bool = False
    top_logprobs: int = 0

    def settled(self, session: Session) -> "Options":
        """Checked, and with the session's defaults in place."""
        if self.long not in LONG:
            raise JitneyError(f"long is {self.long!r}; the choices are {', '.join(LONG)}")
        kept = self.keep_columns
        if kept != "all":
            kept = [name.strip() for name in kept.split(",") if name.strip()] if isinstance(kept, str) else list(kept)
        return replace(
            self,
            context=session.context if self.context is None else whole("the context", self.context, 2, session.context),
            prefix_token=prefix_token(session.model.tokenizer, self.prefix_token),
            keep_columns=kept,
            top_logprobs=whole("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS),
        )


@dataclass(frozen=True)
class PreparedRow:
    number: int  # in the whole input, from 0
    record: Record
    copied: dict[str, Any]  # the id and the kept columns
    encoded: Encoded | None
    error: str | None = None

    @property
    def spans(self) -> list[Span]:
        return self.encoded.spans if self.encoded else []


@dataclass(frozen=True)
class ScoredBlock:
    rows: list[PreparedRow]
    outputs: list[dict[str, Any]]
    bad: PreparedRow | None  # the row that cut the block short, and ends the run


class RowScorer(Run):
    def __init__(self, session: Session, options: Options, keep_going: bool = False) -> None:
        self.options, self.keep_going = options.settled(session), keep_going
        model, o = session.model, self.options
        super().__init__(session, o.top_logprobs)
        self._taken = {*RESULTS, *TOKEN_RESULTS * bool(o.token_logprobs), *["top_logprobs"] * bool(o.top_logprobs)}
        assert o.context and o.prefix_token != "auto"
        self._encoder = RowEncoder(
            model.tokenizer, model.config.vocab_size, o.context, o.prefix_token, o.long, o.parse_special, o.text_column
        )
        self.set_date(None)

    @property
    def date(self) -> str | None:
        """The day that the chat template is told, in ISO 8601. None if it never asks."""
        return self._encoder.day.isoformat() if self._encoder.day else None

    def set_date(self, recorded: str | None) -> None:
        """An earlier run's `date`, or None for today."""
        self._encoder = replace(self._encoder, day=template_date(self.model.tokenizer, recorded))

    def blocks(
        self, records: Iterable[tuple[int, Record]], batch_size: int | None, done: int = 0
    ) -> Iterator[ScoredBlock]:
        """The scorer's blocks. Without `keep_going`, the first bad row ends them."""

        def rows() -> Iterator[PreparedRow]:
            for row in itertools.starmap(self.prepare, records):
                yield row
                if row.error and not self.keep_going:
                    return

        for block in self.scorer.blocks(rows(), lambda row: row.spans, batch_size, done):
            self.check_device()
            bad = block.pop()[0] if block[-1][0].error and not self.keep_going else None
            yield ScoredBlock([row for row, _ in block], list(itertools.starmap(self._output, block)), bad)

    def prepare(self, number: int, record: Record) -> PreparedRow:
        o, id_column = self.options, self.options.id_column or "id"
        given = record.get(id_column)
        copied = {"id": number if given is None else given}
        for name in record.fields if o.keep_columns == "all" else o.keep_columns:
            if not record.has(name) or str(name).casefold() == id_column.casefold() == "id":
                continue
            if name in self._taken:  # not a bad row: every row of a table would be one
                raise JitneyError(f"--keep-columns cannot copy {name!r}, because an output field has that name")
            copied[name] = record.get(name)
        try:
            if record.problem:
                raise JitneyError(record.problem)
            for name in [*filter(None, [o.id_column]), *(() if o.keep_columns == "all" else o.keep_columns)]:
                if not record.has(name):
                    raise JitneyError(f"the row has no field {name!r}; it has {record.listed()}")
            return PreparedRow(number, record, copied, self._encoder.encode(record))
        except JitneyError as error:
            return PreparedRow(number, record, copied, None, str(error))

    def _output(self, row: PreparedRow, windows: list[Scores]) -> dict[str, Any]:
        if row.encoded is None:
            return {"id": None, "error": f"{row.record.place}: {row.error}"} | row.copied
        logprobs = [value for scores in windows for value in scores.token_logprobs.tolist()]
        output: dict[str, Any] = {
            "id": None,
            "logprob": math.fsum(logprobs),
            "n_tokens": len(logprobs),
            "n_bytes": row.encoded.n_bytes,
            "is_greedy": all(scores.is_greedy for scores in windows),
        }
        if row.encoded.truncated:
            output["truncated"] = True
        if self.options.token_logprobs:
            output["token_logprobs"] = logprobs
            output["token_ids"] = [token for scores in windows for token in scores.tokens]
            output["offsets"] = row.encoded.offsets and list(map(list, row.encoded.offsets))
        if self.options.top_logprobs:
            output["top_logprobs"] = [
                [list(pair) for pair in zip(ids, values, strict=True)]
                for scores in windows
                for ids, values in zip(scores.top_ids.tolist(), scores.top_logprobs.tolist(), strict=True)
            ]
        return output | row.copied
