"""Teacher-forced scoring, for every verb: a stream of rows, a list of spans, or one span with its logits."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jitney.decode.logprobs import Groups, TokenLogprobs
from jitney.engine.device.engine import Engine
from jitney.engine.edits import NO_EDITS, EditSet
from jitney.engine.results import Scores, Span
from jitney.engine.scoring.batcher import Batcher, ScoredPiece
from jitney.engine.scoring.budget import fitting_rows, token_budget
from jitney.engine.scoring.spans import checked_span
from jitney.engine.settings import says_stop
from jitney.model.ops.base import Precision

T = TypeVar("T")

# A block is what is sorted by length, and what a kill can lose. It ends at so many batches, by rows or by tokens.
BLOCK_ROWS, BLOCK_BUDGETS = 32, 64


@dataclass
class Scorer:
    """Scores spans for one call of a verb, and totals the time.

    A span may be one token longer than the context, as lm-eval's windows are: the last token is never fed.
    """

    engine: Engine
    precision: Precision
    top: int = 0
    groups: Groups = None  # for `Scores.group_logprobs`
    edits: EditSet = NO_EDITS
    compile_s: float = field(default=0.0, init=False)
    score_s: float = field(default=0.0, init=False)

    def blocks(
        self,
        rows: Iterable[T],
        spans_of: Callable[[T], Sequence[Span]],
        batch_size: int | None = None,
        done: int = 0,
        progress: Callable[[int], object] | None = None,
    ) -> Iterator[list[tuple[T, list[Scores]]]]:
        """Scores a stream of rows, in order. The next block is read, and so tokenized, while the device runs this one.

        Blocks start small, so that results and mistakes show early. Where one ends depends only on its rows and on how
        many were `done` before, so a resumed job forms the same. `progress(n)` hears of `n` more scored tokens.
        """
        budget, least_rows = token_budget(self.engine), batch_size or fitting_rows(self.engine, 1)
        reader = _BlockReader(iter(rows), spans_of, least_rows, BLOCK_BUDGETS * budget, done)

        def after_batch(scored: int) -> None:
            reader.read(2 * budget)
            if progress:
                progress(scored)

        while block := reader.take():
            if not self.engine.placement.ops(self.precision).shape_invariant:
                self.engine.forget()  # a resumed job starts with an empty cache, and a reused prefix changes the bits
            found = iter(self.score([span for _, spans in block for span in spans], batch_size, after_batch))
            yield [(row, [next(found) for _ in spans]) for row, spans in block]

    def score(
        self, spans: Sequence[Span], batch_size: int | None = None, after_batch: Callable[[int], object] | None = None
    ) -> list[Scores]:
        """At most `batch_size` at a time. Context that spans share, or that the cache holds, is computed once."""
        spans, parts = self._checked(spans), [list[TokenLogprobs]() for _ in spans]
        with closing(self._batches(spans, batch_size, logits=False)) as batches:
            for pieces in batches:
                for piece in pieces:
                    if piece.start == spans[piece.span].first:  # for the first time, or again
                        parts[piece.span].clear()
                    parts[piece.span].append(piece.found)
                if after_batch:
                    after_batch(sum(len(piece.found.logprobs) for piece in pieces))
        return [_joined(span, found, self.top) for span, found in zip(spans, parts, strict=True)]

    def walk(self, span: Span) -> Generator[tuple[TokenLogprobs, Float[np.ndarray, "T V"]], None, None]:
        """Yields the scored positions a chunk at a time, with their logits."""
        with closing(self._batches(self._checked([span]), 1, logits=True)) as batches:
            for piece in itertools.chain.from_iterable(batches):
                assert piece.logits is not None
                yield piece.found, piece.logits

    def until_stopped(self, span: Span, on_logits: Callable[[int, Float[np.ndarray, "V"]], object]) -> Scores:
        parts: list[TokenLogprobs] = []
        indices = itertools.count(span.first)
        with closing(self.walk(span)) as chunks:
            for found, logits in chunks:
                stop = next((at for at, row in enumerate(logits) if says_stop(on_logits(next(indices), row))), None)
                parts.append(found if stop is None else jax.tree.map(itemgetter(slice(stop + 1)), found))
                if stop is not None:
                    break
        return _joined(span, parts, self.top)

    def _checked(self, spans: Sequence[Span]) -> list[Span]:
        return [checked_span(self.engine, span, self.engine.context + 1) for span in spans]

    def _batches(
        self, spans: Sequence[Span], batch_size: int | None, logits: bool
    ) -> Generator[list[ScoredPiece], None, None]:
        """The engine is free between batches, so what runs meanwhile may use the session too."""
        batcher = Batcher(
            self.engine, spans, batch_size, top=self.top, groups=self.groups, logits=logits, edits=self.edits
        )
        try:
            while batcher:
                yield self.engine.step(self.precision, batcher.step)
        finally:
            batcher.close()
            self.compile_s, self.score_s = self.compile_s + batcher.compile_s, self.score_s + batcher.score_s


@dataclass
class _BlockReader(Generic[T]):
    """Gathers the next block of rows, a little at a time."""

    rows: Iterator[T]
    spans_of: Callable[[T], Sequence[Span]]
    least_rows: int
    most_tokens: int
    done: int
    block: list[tuple[T, Sequence[Span]]] = field(default_factory=list)
    tokens: int = 0
    error: Exception | None = None  # of the input, which waits until the blocks before it have been delivered

    def read(self, tokens: int) -> None:
        """About so many more tokens, if the block has room."""
        most_rows = min(max(self.done, self.least_rows), BLOCK_ROWS * self.least_rows)
        until = min(self.tokens + tokens, self.most_tokens)
        try:
            while not self.error and len(self.block) < most_rows and self.tokens < until:
                spans = self.spans_of(row := next(self.rows))
                self.block.append((row, spans))
                self.tokens += sum(len(span.tokens) for span in spans)
        except Exception as error:
            self.error = error

    def take(self) -> list[tuple[T, Sequence[Span]]]:
        self.read(self.most_tokens)
        if self.error and not isinstance(self.error, StopIteration):
            raise self.error
        block, self.block, self.tokens = self.block, [], 0
        self.done += len(block)
        return block


def _joined(span: Span, parts: Sequence[TokenLogprobs], top: int) -> Scores:
    """Joins the parts, which may end before the span does."""
    if not parts:
        nothing = np.zeros((0, top), np.float32)
        return Scores([], nothing.sum(1), np.zeros(0, np.int32), nothing.astype(np.int32), nothing)
    found: Any = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
    tokens = span.tokens[span.first : span.first + len(found.logprobs)]
    prefix = span.tokens[0] if span.first == 1 else None
    return Scores(tokens, found.logprobs, found.best, found.top_ids, found.top_logprobs, found.group_logprobs, prefix)
