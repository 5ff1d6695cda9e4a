"""Turns input rows into output rows, a block at a time. Nothing here writes a file."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from jitney.data.records import Record
from jitney.engine.results import Scores, Span
from jitney.jobs import identity
from jitney.jobs.journal import Header
from jitney.jobs.tables import WORD_COLUMNS
from jitney.jobs.tally import Tally, digest_term, record_term
from jitney.jobs.templates import template_date
from jitney.model.errors import JitneyError
from jitney.scoring import words
from jitney.scoring.forms import Encoded, RowEncoder
from jitney.scoring.options import Options
from jitney.scoring.run import Run, checked_batch_size
from jitney.session import Session

MOST_NLL = 709.0  # for each token, beyond which a perplexity is too large for a float


@dataclass(frozen=True)
class PreparedRow:
    number: int  # in the whole input, from 0
    record: Record  # without its fields, of which a block of truncated rows would hold gigabytes
    digest: int  # of those fields
    copied: dict[str, Any]  # the id and the kept columns
    encoded: Encoded | None
    error: str | None = None

    def tally(self, logprob: float) -> Tally:
        spans = self.encoded.spans if self.encoded else []
        return Tally(
            rows=1,
            errors=int(self.encoded is None),
            truncated=int(bool(self.encoded and self.encoded.truncated)),
            tokens=sum(len(span.tokens) - span.first for span in spans),
            logprob=Fraction(logprob),
            records=self.digest,
            ids=digest_term(self.number, [(span.first, span.tokens) for span in spans]),
        )


@dataclass(frozen=True)
class ScoredBlock:
    outputs: list[dict[str, Any]]
    tally: Tally
    bad: JitneyError | None  # of the row that cut the block short, and ends the run


class RowScorer(Run):
    """`earlier` is the header or receipt of a run whose rules, date and batch size this one keeps."""

    def __init__(
        self,
        session: Session,
        options: Options,
        keep_going: bool = False,
        batch_size: int | None = None,
        earlier: Header | None = None,
        today: date | None = None,
    ) -> None:
        self.format_1, self.keep_going = identity.is_format_1(earlier), keep_going
        self.options = options.settled(session, self.format_1)
        super().__init__(session, self.options.top_logprobs)
        self.batch_size = identity.kept_batch_size(checked_batch_size(batch_size), earlier, session.shape_invariant)
        tokenizer, vocabulary = self.model.tokenizer, self.model.config.vocab_size
        tokenizer = tokenizer.format_1() if self.format_1 else tokenizer
        self.day = template_date(tokenizer, earlier, today or date.today())
        self._encoder = RowEncoder(tokenizer, vocabulary, self.options, self.day, self.format_1)
        self._taken = {*self.options.columns(), "truncated", *WORD_COLUMNS * self.options.word_logprobs}
        if self.options.word_logprobs:
            self.scorer.groups = words.token_groups(tokenizer, vocabulary)  # type: ignore[assignment]

    def scored(self, records: Iterable[tuple[int, Record]], done: int = 0) -> Iterator[ScoredBlock]:
        """The scorer's blocks. Without `keep_going`, the first bad row ends them."""

        def rows() -> Iterator[PreparedRow]:
            for row in itertools.starmap(self._prepared, records):
                yield row
                if row.error and not self.keep_going:
                    return

        for block in self.scorer.blocks(rows(), self._spans, self.batch_size, done):
            self.check_device()
            bad = block.pop()[0] if block[-1][0].error and not self.keep_going else None
            outputs = list(itertools.starmap(self._output, block))
            tallies = (row.tally(output.get("logprob", 0)) for (row, _), output in zip(block, outputs, strict=True))
            yield ScoredBlock(outputs, sum(tallies, Tally()), bad.record.refusal(bad.error) if bad else None)

    def _prepared(self, number: int, record: Record) -> PreparedRow:
        o, id_column = self.options, self.options.id_column or "id"
        given = record.get(id_column)
        copied = {"id": number if given is None else given}
        for name in record.fields if o.keep_columns == "all" else o.keep_columns:
            if record.has(name) and not str(name).casefold() == id_column.casefold() == "id":
                copied[self._name_of_copy(name)] = record.get(name)
        prepared = partial(PreparedRow, number, replace(record, fields={}), record_term(number, record), copied)
        try:
            if record.problem:
                raise JitneyError(record.problem)
            for name in [*filter(None, [o.id_column]), *(() if o.keep_columns == "all" else o.keep_columns)]:
                if not record.has(name):
                    raise JitneyError(f"the row has no field {name!r}; it has {record.listed()}")
            return prepared(self._encoder.encode(record))
        except JitneyError as error:
            return prepared(None, str(error))

    def _name_of_copy(self, name: str) -> str:
        if name == "perplexity":  # many corpora have one from another model
            if not self.format_1:
                logging.getLogger("jitney").warning("the input's perplexity is copied as input_perplexity")
            return name if self.format_1 else "input_perplexity"
        if name in self._taken:  # not a bad row: every row of a table would be one
            raise JitneyError(f"--keep-columns cannot copy {name!r}, because an output field has that name")
        return name

    def _spans(self, row: PreparedRow) -> list[Span]:
        if row.encoded and self.options.word_logprobs and self.options.context:
            return words.one_further(row.encoded.spans, self.options.context)
        return row.encoded.spans if row.encoded else []

    def _output(self, row: PreparedRow, windows: list[Scores]) -> dict[str, Any]:
        if (encoded := row.encoded) is None:
            return {"id": None, "error": f"{row.record.place}: {row.error}"} | row.copied
        tokens = [token for span in encoded.spans for token in span.tokens[span.first :]]

        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(scores, field) for scores in windows])

        logprobs, best = (joined(field)[: len(tokens)].tolist() for field in ("token_logprobs", "best"))
        logprob = math.fsum(logprobs)
        output: dict[str, Any] = {"id": None, "logprob": logprob, "n_tokens": len(tokens), "n_bytes": encoded.n_bytes}
        if not self.format_1:
            output["perplexity"] = math.exp(min(-logprob / len(tokens), MOST_NLL))
        output["is_greedy"] = best == tokens
        if encoded.truncated:
            output["truncated"] = True
        if self.options.token_logprobs:
            offsets = [list(offset) for offset in encoded.offsets] if encoded.offsets else None
            output |= {"token_logprobs": logprobs, "token_ids": tokens, "offsets": offsets}
        if self.options.top_logprobs:
            ids, values = (joined(field)[: len(tokens)].tolist() for field in ("top_ids", "top_logprobs"))
            output["top_logprobs"] = [list(map(list, zip(*top, strict=True))) for top in zip(ids, values, strict=True)]
        if self.options.word_logprobs:
            output["words"] = words.word_scores(encoded, self.model.tokenizer, logprobs, joined("group_logprobs"))
        return output | row.copied
