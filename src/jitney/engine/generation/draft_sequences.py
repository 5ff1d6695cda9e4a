"""A draft model's share of a batch: a second sequence for each job, which may lag behind its first."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Array, Int

from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.engine.generation.bursts import Running
from jitney.engine.generation.job import Job
from jitney.model.state import State
from jitney.spec import Progress


class DraftSequences:
    """`draft` is always the draft model's current runner. `limit` is the longest text that it can continue."""

    def __init__(self, engine: Engine, rows: int, limit: int) -> None:
        self._engine, self._rows, self._limit = engine, rows, limit
        self._held: dict[Job, tuple[Runner, CachedSequence]] = {}

    def sequence(self, draft: Runner, job: Job) -> CachedSequence:
        if job not in self._held or self._held[job][1].lost:
            reach = min(job.limit - 1, self._limit)
            # The budget's last token is always the target's own.
            plan = _plan(draft, job) if len(job.tokens) <= min(job.limit - 2, reach) else []
            self._held[job] = draft, draft.cache.open(plan, reach, mark=job.prompt.history, keep=self._rows)
        return self._held[job][1]

    def catch_up(self, draft: Runner, jobs: Collection[Job], progress: Progress) -> bool:
        """Prefills a chunk of what the draft model has missed, if it has missed any."""
        sequences: Running = {}
        for job in jobs:
            # As for the target, waiting for another row's prefill lets samples of one prompt share its pages.
            may_wait = job not in self._held and any(sequence.unfilled for sequence in sequences.values())
            if may_wait and draft.cache.awaits(_plan(draft, job)):
                break
            sequences[job] = self.sequence(draft, job)
        lengths = np.array(
            [len(sequence.tokens) for sequence in sequences.values()] + [0] * (self._rows - len(sequences))
        )
        for (job, sequence), behind in zip(sequences.items(), progress.behind(lengths), strict=False):  # type: ignore[arg-type]
            if behind:
                sequence.plan = _plan(draft, job)
        unfilled = [sequence for sequence in sequences.values() if sequence.unfilled]
        if not unfilled:
            return False
        fed, interval = draft.prefill(unfilled)
        for job in jobs:
            if job.generated:
                job.note_time(decode_s=interval.seconds)
            elif sequences.get(job) in fed:
                job.note_prefill(interval)
        if self._engine.trace:
            self._engine.trace.add("draft prefill", interval.start, interval.end, rows=len(fed))
        return True

    def state(self, draft: Runner, jobs: Collection[Job]) -> State:
        return draft.cache.state([self.sequence(draft, job) for job in jobs], self._rows)

    def commit(self, draft: Runner, jobs: Collection[Job], tokens: Int[Array, "B S"], lengths: Int[Array, "B"]) -> None:
        """Notes that a burst has brought the draft model up to `lengths`."""
        for row, job in enumerate(jobs):
            held = self.sequence(draft, job)
            draft.cache.extend(held, _within(tokens[row, len(held.tokens) : lengths[row]].tolist(), draft))

    def release(self, job: Job) -> None:
        if job in self._held:
            self._engine.release(*self._held.pop(job))


def _plan(draft: Runner, job: Job) -> list[int]:
    return _within(job.tokens[:-1], draft)


def _within(tokens: list[int], draft: Runner) -> list[int]:
    """The ids as `ModelDrafter` feeds them."""
    return np.minimum(np.array(tokens, np.int32), draft.network.vocab_size - 1).tolist()
