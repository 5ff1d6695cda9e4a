"""The host's side of teacher-forced scoring: batches, shared contexts and the walk over logits."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jitney.decode.logprobs import TokenLogprobs
from jitney.decode.scoring import teacher_force, teacher_force_logits
from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device.engine import Engine
from jitney.engine.device.programs import bucket
from jitney.engine.device.runner import Interval, Runner
from jitney.engine.results import Scores, Span
from jitney.engine.scoring.batching import automatic_batch_size, batches
from jitney.engine.scoring.spans import checked_span
from jitney.model.errors import ComputeError
from jitney.model.ops.base import Precision

T = TypeVar("T")

# A block is what is sorted, and what a kill can lose. These are its most rows and tokens for each row of a batch.
BLOCK_ROWS, BLOCK_TOKENS = 32, 1024
SCAN_CHUNKS = 4  # in one call, while that many are left; the last may be short
MOST_LOGITS = 2**26  # on one device, in one chunk of a batch
STRAGGLERS = 4  # once only one row in this many is left, long ones finish alone rather than among padding


@dataclass(frozen=True)
class _Row:
    span: Span
    sequence: CachedSequence
    parts: list[TokenLogprobs]

    @property
    def left(self) -> int:
        return len(self.span.tokens) - 1 - len(self.sequence.tokens)


@dataclass
class Scorer:
    """Scores spans for one call of a verb, and totals the time."""

    engine: Engine
    precision: Precision
    top: int = 0
    compile_s: float = field(default=0.0, init=False)
    score_s: float = field(default=0.0, init=False)

    def blocks(
        self, rows: Iterable[T], spans_of: Callable[[T], Sequence[Span]], batch_size: int | None = None, done: int = 0
    ) -> Iterator[list[tuple[T, list[Scores]]]]:
        """Scores a stream of rows, in order. Blocks start small, so that results and mistakes show early.

        Where one ends depends only on its rows and on how many were `done` before, so a resumed job forms the same.
        """
        unit, block, tokens = batch_size or automatic_batch_size(self.engine, 1), list[T](), 0
        for row in rows:
            block.append(row)
            tokens += sum(len(span.tokens) for span in spans_of(row))
            if len(block) >= unit and (len(block) >= min(done, unit * BLOCK_ROWS) or tokens >= unit * BLOCK_TOKENS):
                yield self._block(block, spans_of, batch_size)
                block, tokens, done = [], 0, done + len(block)
        if block:
            yield self._block(block, spans_of, batch_size)

    def _block(
        self, rows: list[T], spans_of: Callable[[T], Sequence[Span]], batch_size: int | None
    ) -> list[tuple[T, list[Scores]]]:
        if not self.engine.placement.ops(self.precision).shape_invariant:
            self.engine.forget()  # a resumed job starts with an empty cache, and a reused prefix would change the bits
        found = iter(self.score([span for row in rows for span in spans_of(row)], batch_size))
        return [(row, [next(found) for _ in spans_of(row)]) for row in rows]

    def score(self, spans: Sequence[Span], batch_size: int | None = None) -> list[Scores]:
        found: dict[int, Scores] = {}
        for chosen, rows in batches(self.engine, spans, batch_size):
            found.update(zip(chosen, self._batch([spans[index] for index in chosen], rows), strict=True))
        return [found[index] for index in range(len(spans))]

    def _batch(self, spans: Sequence[Span], rows: int) -> list[Scores]:
        """Scores the spans, `rows` at a time: as one ends, the next takes its place. Context that neighbours share, or
        that the cache holds, is computed once.

        A span may be one token longer than the context, as lm-eval's windows are: the last token is never fed.
        """
        spans = [checked_span(self.engine, span, self.engine.context + 1) for span in spans]

        def run(runner: Runner) -> list[Scores]:
            compiled, width = runner.programs.compile_s, batch_shape(runner, rows)[0]
            waiting, parts = deque(range(len(spans))), [list[TokenLogprobs]() for _ in spans]
            active: list[_Row] = []
            while waiting or active:
                while waiting and len(active) < width:
                    index = waiting.popleft()
                    active.append(_Row(spans[index], self._open(runner, spans[index], active, width), parts[index]))
                self._advance(runner, active, width, bool(waiting))
                for row in active:
                    if not row.left:
                        runner.cache.close(row.sequence)
                active = [row for row in active if row.left]
            self.compile_s += runner.programs.compile_s - compiled
            return [_joined(span, found, self.top) for span, found in zip(spans, parts, strict=True)]

        return self.engine.step(self.precision, run)

    def walk(self, span: Span) -> Generator[tuple[TokenLogprobs, Float[np.ndarray, "T V"]], None, None]:
        """Yields the scored positions a chunk at a time, with their logits."""
        span = checked_span(self.engine, span, self.engine.context + 1)
        held: tuple[Runner, CachedSequence] | None = None
        done = span.first - 1

        def run(runner: Runner) -> tuple[TokenLogprobs, np.ndarray]:
            nonlocal held
            compiled = runner.programs.compile_s
            if held is None or held[1].lost:
                held = runner, runner.cache.open(span.tokens[:done], len(span.tokens) - 1)
                self.engine.witness("score", span.tokens)
            sequence, width = held[1], batch_shape(runner, 1)[1]
            self._prefill(runner, [sequence])
            tokens, counts = _next_tokens([span], [sequence], 1, width)
            (found, logits), interval = runner.run(teacher_force_logits, [sequence], 1, tokens, counts, top=self.top)
            runner.cache.extend(sequence, span.tokens[done : done + counts[0]])
            self._note("score", interval)
            self.compile_s += runner.programs.compile_s - compiled
            return _checked(found, 0, 0, counts[0]), logits[0, : counts[0]]

        try:
            while done < len(span.tokens) - 1:
                found, logits = self.engine.step(self.precision, run)
                done += len(logits)
                yield found, logits
        finally:
            if held:
                self.engine.release(*held)

    def until_stopped(self, span: Span, on_logits: Callable[[int, Float[np.ndarray, "V"]], object]) -> Scores:
        parts: list[TokenLogprobs] = []
        indices = itertools.count(span.first)
        with closing(self.walk(span)) as chunks:
            for found, logits in chunks:
                stop = next((at for at, row in enumerate(logits) if on_logits(next(indices), row) is False), None)
                parts.append(found if stop is None else jax.tree.map(itemgetter(slice(stop + 1)), found))
                if stop is not None:
                    break
        return _joined(span, parts, self.top)

    def _open(self, runner: Runner, span: Span, active: Sequence[_Row], width: int) -> CachedSequence:
        context = span.tokens[: span.first - 1]
        if runner.cache.awaits(context):
            self._prefill(runner, [row.sequence for row in active])
        self.engine.witness("score", span.tokens)
        return runner.cache.open(context, len(span.tokens) - 1, mark=len(context), keep=width)

    def _advance(self, runner: Runner, active: Sequence[_Row], width: int, more_to_come: bool) -> None:
        long = runner.placement.pass_tokens
        # A long context goes through prefill, which has no output head and does not wait for the other rows.
        self._prefill(runner, [row.sequence for row in active if row.sequence.unfilled >= long])
        lefts = [row.left for row in active]
        if not more_to_come and len(active) * STRAGGLERS <= width and max(lefts) >= long:
            self._scan(runner, [active[lefts.index(max(lefts))]], 1, max(lefts))
        elif max(lefts):
            self._scan(runner, active, width, min(lefts) if more_to_come else max(lefts))

    def _prefill(self, runner: Runner, sequences: Sequence[CachedSequence]) -> None:
        while unfilled := [sequence for sequence in sequences if sequence.unfilled]:
            self._note("prefill", runner.prefill(unfilled)[1])
            self.engine.batched_prefills += 1

    def _scan(self, runner: Runner, active: Sequence[_Row], rows: int, wanted: int) -> None:
        chunk, sequences = batch_shape(runner, rows)[1], [row.sequence for row in active]
        length = chunk * (SCAN_CHUNKS if wanted > (SCAN_CHUNKS - 1) * chunk else 1)
        tokens, counts = _next_tokens([row.span for row in active], sequences, rows, length)
        skip = np.zeros(rows, np.int32)
        skip[: len(sequences)] = [sequence.unfilled for sequence in sequences]
        found, interval = runner.run(teacher_force, sequences, rows, tokens, counts, skip, chunk=chunk, top=self.top)
        self._note("score", interval)
        for at, row in enumerate(active):
            runner.cache.extend(row.sequence, tokens[at, : counts[at]].tolist())
            if skip[at] < counts[at]:
                row.parts.append(_checked(found, at, skip[at], counts[at]))

    def _note(self, name: str, interval: Interval) -> None:
        self.score_s += interval.seconds
        if self.engine.trace:
            self.engine.trace.add(name, interval.start, interval.end)


def batch_shape(runner: Runner, rows: int) -> tuple[int, int]:
    """How many of `rows` rows go through one forward, and how many tokens of each."""
    most = max(1, runner.placement.replicas * MOST_LOGITS // runner.network.vocab_size)
    rows = min(rows, bucket(most + 1) // 2)
    return rows, max(1, min(runner.placement.pass_tokens * min(rows, 2), most) // rows)


def _joined(span: Span, parts: Sequence[TokenLogprobs], top: int) -> Scores:
    """Joins the parts, which may end before the span does."""
    if not parts:
        nothing = np.zeros((0, top), np.float32)
        return Scores([], nothing.sum(1), np.zeros(0, np.int32), nothing.astype(np.int32), nothing)
    logprobs, *rest = (np.concatenate(pieces) for pieces in zip(*map(jax.tree.leaves, parts), strict=True))
    return Scores(span.tokens[span.first : span.first + len(logprobs)], logprobs, *rest)


def _next_tokens(
    spans: Sequence[Span], sequences: Sequence[CachedSequence], rows: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    tokens, counts = np.zeros((rows, width + 1), np.int32), np.zeros(rows, np.int32)
    for row, (span, sequence) in enumerate(zip(spans, sequences, strict=True)):
        piece = span.tokens[len(sequence.tokens) : len(sequence.tokens) + width + 1]
        tokens[row, : len(piece)], counts[row] = piece, len(piece) - 1
    return tokens, counts


def _checked(found: TokenLogprobs, row: int, start: int, end: int) -> TokenLogprobs:
    part = jax.tree.map(lambda x: x[row, start:end], found)
    if not np.isfinite(part.logprobs).all():
        raise ComputeError("the model's logits are NaN or infinite")
    return part
