"""The host's side of the decode loop: jobs become rows, and a burst's record becomes tokens."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jitney.decode.loop import decode
from jitney.decode.processors import Processors, starting_states
from jitney.decode.rows import BURST, Emitted, Rows
from jitney.engine.buckets import bucket
from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Interval, Runner
from jitney.engine.generation.job import Job
from jitney.engine.generation.rows import rows_of
from jitney.engine.results import Alternatives
from jitney.model.errors import ComputeError
from jitney.model.state import PAGE
from jitney.spec.gate import SAMPLE_ROUNDS

BURST_S = 0.05  # short enough that streaming feels live
# The host's 2 ms between bursts is 4% of that, so where nobody is waiting they may be this many times as long. They
# grow to no more steps than the throughput gate's sample, since its probes and holds would stretch with them.
UNWATCHED = 4
UNTIMED_STEPS = 8

Running = dict[Job, CachedSequence]  # the running jobs, in the order of their rows


class Bursts:
    """Runs a batch's jobs as the `rows` rows of compiled programs, and notes what became of them."""

    def __init__(self, engine: Engine, rows: int, processors: Processors) -> None:
        self._engine, self.rows, self._processors = engine, rows, processors

    def compile(self, runner: Runner, running: Running) -> None:
        inputs = self.rows_of(runner, running), np.int32(1)
        runner.compile(decode, list(running.values()), self.rows, *inputs, **self.options(running))

    def prefill(self, runner: Runner, running: Running, event: str) -> None:
        """Feeds the first few jobs a chunk each. `event` is its name in the trace."""
        before = sum(sequence.unfilled for sequence in running.values())
        fed, interval = runner.prefill(list(running.values()))
        for job in (job for job, sequence in running.items() if sequence in fed):
            job.note_prefill(interval)
        if self._engine.trace:
            tokens = before - sum(sequence.unfilled for sequence in running.values())
            self._engine.trace.add(event, interval.start, interval.end, rows=len(fed), tokens=tokens)

    def decode(self, runner: Runner, running: Running) -> Emitted:
        inputs = self.rows_of(runner, running), self.steps(runner, decode, running)
        (rows, burst), interval = runner.run(
            decode, list(running.values()), self.rows, *inputs, **self.options(running)
        )
        self.commit(runner, decode, running, rows, burst, interval)
        return burst

    def rows_of(self, runner: Runner, running: Running) -> Rows:
        for job in running:
            if job.processor_states is None:
                job.processor_states = starting_states(self._processors, job.prompt.tokens)
        capacity = runner.cache.width(list(running.values())) * PAGE + 1
        return rows_of(list(running), self.rows, capacity, runner.placement.is_host)

    def steps(self, runner: Runner, loop: Any, running: Running) -> np.int32:
        # A turn's first token comes by itself, as soon as it can.
        if not all(job.generated for job in running):
            return np.int32(1)
        # Rows join between bursts, which decides the shapes. Where shapes change bits, the clock must have no say.
        if self.rows > 1 and not runner.ops.shape_invariant:
            return np.int32(UNTIMED_STEPS)
        steps = BURST_S / self._engine.step_s.get((loop, len(running)), np.inf)  # one step, until one is timed
        if self.rows == 1 and not any(job.watched for job in running):
            steps = max(steps, min(UNWATCHED * steps, SAMPLE_ROUNDS))
        return np.int32(min(max(1, round(steps)), BURST))

    def options(self, running: Running) -> dict[str, Any]:
        return {"processors": self._processors, "top": top_of(list(running), self._engine.network.vocab_size)}

    def commit(
        self,
        runner: Runner,
        loop: Any,
        running: Running,
        rows: Rows,
        burst: Emitted,
        interval: Interval,
        **details: int,
    ) -> None:
        check_finite(burst)
        steps = int(burst.passes.max())
        for row, (job, sequence) in enumerate(running.items()):
            runner.cache.extend(sequence, rows.tokens[row, len(sequence.tokens) : rows.lengths[row] - 1].tolist())
            job.note_time(decode_s=interval.seconds)
            if held := rows.sampling.processor_states:
                job.processor_states = jax.tree.map(itemgetter(row), held.states)
        self._engine.step_s[loop, len(running)] = interval.seconds / steps
        if self._engine.trace:
            details |= {"rows": len(running), "tokens": int(burst.counts.sum()), "passes": steps}
            self._engine.trace.add("decode", interval.start, interval.end, **details)


def top_of(jobs: Sequence[Job], vocabulary: int) -> int:
    """How many alternatives the loop records: few distinct values, since each is a program."""
    most = max(job.settings.top_logprobs for job in jobs)
    return min(bucket(most, 32), vocabulary) if most else 0


def check_finite(burst: Emitted) -> None:
    emitted = np.arange(burst.tokens.shape[1]) < burst.counts[:, None]
    if np.isnan(burst.scores.logprobs[emitted]).any():
        raise ComputeError("the model's logits are NaN or infinite")


def tokens_of(burst: Emitted, row: int, top: int) -> Iterator[tuple[int, float, float, Alternatives]]:
    found = burst.scores
    for at in range(burst.counts[row]):
        pairs = zip(found.top_ids[row, at, :top].tolist(), found.top_logprobs[row, at, :top].tolist(), strict=True)
        logprobs = float(found.logprobs[row, at]), float(burst.sampling_logprobs[row, at])
        yield int(burst.tokens[row, at]), *logprobs, tuple(pairs)
