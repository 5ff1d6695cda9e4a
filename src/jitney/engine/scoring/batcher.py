"""From spans to teacher-forced batches: which sequences share a forward, and what each row is fed."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jitney.decode.logprobs import Groups, TokenLogprobs
from jitney.decode.loop import prefill
from jitney.decode.scoring import teacher_force, teacher_force_logits
from jitney.engine.cache.manager import CachedSequence, CacheManager, common_prefix
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.engine.edits import EditSet
from jitney.engine.results import Span
from jitney.engine.scoring.budget import BatchLayout
from jitney.model.errors import ComputeError
from jitney.model.state import PAGE


class ScoredPiece(NamedTuple):
    """The next few scored tokens of one span."""

    span: int  # its index
    start: int  # of the first token, in the span
    found: TokenLogprobs
    logits: Float[np.ndarray, "T V"] | None


@dataclass(eq=False)
class _Open:
    """A span in the cache."""

    index: int
    tokens: list[int]
    first: int  # to be scored
    sequence: CachedSequence

    @property
    def left(self) -> int:
        """To be fed. The last token never is."""
        return len(self.tokens) - 1 - len(self.sequence.tokens)


@dataclass(frozen=True)
class _InFlight:
    """A batch that the device has been sent. Row `i` scores its positions from `skip[i]` to `counts[i]`."""

    spans: list[int]
    skip: Int[np.ndarray, "B"]
    counts: Int[np.ndarray, "B"]
    results: Any
    start: float


class Batcher:
    """Scores a list of spans, a batch at each `step`. The next batch is sent before the last one is read."""

    def __init__(
        self,
        engine: Engine,
        spans: Sequence[Span],
        batch_size: int | None,
        *,
        top: int,
        groups: Groups,
        logits: bool,
        edits: EditSet,
    ) -> None:
        self._engine, self._spans, self._batch_size = engine, spans, batch_size
        self._top, self._groups, self._logits, self._edits = top, groups, logits, edits
        # Of each unfinished span, the first token whose score has not been read.
        self._next = {index: span.first for index, span in enumerate(spans) if span.first < len(span.tokens)}
        self._runner: Runner | None = None
        self._open: list[_Open] = []
        self._in_flight: _InFlight | None = None
        self._read_at = 0.0
        self.compile_s = self.score_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._next)

    def step(self, runner: Runner) -> list[ScoredPiece]:
        """An action for `Engine.step`."""
        if runner is not self._runner or any(each.sequence.lost for each in self._open):
            self._start(runner)
        earlier, compiled = self._in_flight, runner.programs.compile_s
        self._admit(runner.cache)
        self._in_flight = self._send(runner) if self._open else None
        compiling = runner.programs.compile_s - compiled
        self.compile_s += compiling
        return self._read(runner, earlier, compiling) if earlier else []

    def close(self) -> None:
        """Gives back the sequences that are still open."""
        while self._runner and self._open:
            self._engine.release(self._runner, self._open.pop().sequence)

    def _start(self, runner: Runner) -> None:
        """At first, and whenever the cache was dropped. The device or the weights may then be others, so a span that
        is under way starts again, unless its logits have been handed out."""
        left = [index for index in _in_order(self._spans) if index in self._next]
        if not self._logits:
            self._next = {index: self._spans[index].first for index in left}
        # Logits are wanted for one pass at a time.
        lengths = [1] if self._logits else [len(self._spans[index].tokens) - 1 for index in left]
        self._layout, self._reach = BatchLayout.of(self._engine, lengths, self._batch_size), max(lengths)
        self._runner, self._open, self._in_flight = runner, [], None
        self._waiting, self._put_off = deque(left), set[int]()

    def _admit(self, cache: CacheManager) -> None:
        """Fills the batch. A span whose context another is about to compute is put off, and then shares its pages."""
        layout, waiting, put_off = self._layout, self._waiting, list[int]()
        ended = [at for at, each in enumerate(self._open) if not each.left]
        # They stay open for the spans that were put off, or their pages could be taken first.
        unclosed = [self._open[at].sequence for at in ended]
        rows = sum(-(-each.left // layout.chunk) for each in self._open)
        while waiting and len(self._open) - len(ended) + len(put_off) < layout.sequences:
            if layout.packed and rows * layout.chunk >= layout.most_tokens:
                break
            index = waiting.popleft()
            tokens, first = self._spans[index].tokens, self._next[index]
            # Sharing less than a page would cost a copy, and a wait for the device.
            context = tokens[: first - 1] if first > PAGE else []
            if context and cache.awaits(context, self._edits):
                put_off.append(index)
                continue
            while unclosed and index not in self._put_off:
                cache.close(unclosed.pop(0))
            self._engine.witness("score", tokens)
            # A packed batch takes the same room whichever sequences fill it, and there may be hundreds.
            sequence = cache.open(
                context,
                len(tokens) - 1,
                mark=len(context),
                keep=layout.sequences,
                edits=self._edits,
                reserves=not layout.packed,
            )
            new = _Open(index, tokens, first, sequence)
            rows += -(-new.left // layout.chunk)
            if ended:  # the others keep their rows, which on a mesh belong to a device
                self._open[ended.pop(0)] = new
            else:
                self._open.append(new)
        for sequence in unclosed:
            cache.close(sequence)
        self._open = [each for at, each in enumerate(self._open) if at not in ended]
        waiting.extendleft(reversed(put_off))
        self._put_off.update(put_off)

    def _send(self, runner: Runner) -> _InFlight:
        rows, chunk = self._layout.shape(len(self._open))
        tokens, (offsets, counts, skip) = np.zeros((rows, chunk + 1), np.int32), np.zeros((3, rows), np.int32)
        owners: list[_Open] = []
        fed: dict[_Open, list[int]] = {}
        for each in self._open:
            held, mark = len(each.sequence.tokens), each.sequence.mark
            room = chunk * (rows - len(owners) if self._layout.packed else 1)
            # A recurrent state can be saved only between forwards.
            end = min(held + room, mark if held < mark else len(each.tokens) - 1)
            fed[each] = each.tokens[held:end]
            for start in range(held, end, chunk):
                row, count = len(owners), min(chunk, end - start)
                tokens[row, : count + 1] = each.tokens[start : start + count + 1]
                offsets[row], counts[row] = start - held, count
                skip[row] = min(max(each.first - 1 - start, 0), count)
                owners.append(each)
        run = partial(runner.run, offsets=offsets, ahead=counts, reach=self._reach)
        batch = [each.sequence for each in owners], rows
        if (skip == counts).all():  # context needs no output head
            results, interval = run(prefill, *batch, tokens[:, :-1], counts)
            self._engine.batched_prefills += 1
        elif self._logits:
            results, interval = run(teacher_force_logits, *batch, tokens, counts, wait=False, top=self._top)
        else:
            head_chunk = max(1, runner.placement.pass_tokens // rows)
            sizes: dict[str, Any] = {"chunk": chunk, "head_chunk": head_chunk, "top": self._top}
            results, interval = run(teacher_force, *batch, tokens, counts, skip, self._groups, wait=False, **sizes)
        for each, ids in fed.items():
            runner.cache.extend(each.sequence, ids)
        return _InFlight([each.index for each in owners], skip, counts, results, interval.start)

    def _read(self, runner: Runner, batch: _InFlight, compiling: float) -> list[ScoredPiece]:
        results = runner.placement.read(batch.results)
        start, self._read_at = max(batch.start, self._read_at), time.perf_counter()
        end = max(start, self._read_at - compiling)
        self.score_s += end - start
        if self._engine.trace:
            self._engine.trace.add("prefill" if results is None else "score", start, end)
        if results is None:
            return []
        found, logits = results if self._logits else (results, None)
        if not np.isfinite(found.logprobs).all(where=np.arange(found.logprobs.shape[1]) < batch.counts[:, None]):
            raise ComputeError("the model's logits are NaN or infinite")
        pieces = []
        for row, index in enumerate(batch.spans):
            if count := int(batch.counts[row] - batch.skip[row]):
                own = jax.tree.map(itemgetter((row, slice(batch.skip[row], batch.counts[row]))), (found, logits))
                pieces.append(ScoredPiece(index, self._next[index], *own))
                self._next[index] += count
                if self._next[index] == len(self._spans[index].tokens):
                    del self._next[index]
        return pieces


def _in_order(spans: Sequence[Span]) -> list[int]:
    """Spans whose contexts start alike follow each other. The longest go first, so that the cache grows only once."""
    contexts = [span.tokens[: span.first - 1] for span in spans]
    families: list[list[int]] = []
    for index in sorted(range(len(spans)), key=contexts.__getitem__):
        if families and common_prefix(contexts[families[-1][-1]], contexts[index]) >= PAGE:
            families[-1].append(index)
        else:
            families.append([index])
    families.sort(key=lambda family: -max(len(spans[index].tokens) for index in family))
    return [index for family in families for index in family]
