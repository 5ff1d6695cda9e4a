"""The host's side of speculation: each job's controller, a draft model's sequences, and the gates."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jitney.decode.rows import Emitted
from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.engine.generation.bursts import Bursts, Running
from jitney.engine.generation.draft_source import DraftSource, GivenDraft
from jitney.engine.generation.job import Job
from jitney.engine.results import Speculation
from jitney.spec import Progress, SpecSettings, speculate
from jitney.spec.control import RATE_UNIT, Control, Rules
from jitney.spec.gate import Gate
from jitney.spec.loop import ring_for
from jitney.spec.verify import verifier_named

TIMED_TEXT = "throughput_gate=1 lets timing decide when to draft, so the same seed may give another text"


class Speculator:
    """One for a session, whose batches hand it their bursts. The gates read the time from `clock`."""

    def __init__(self, engine: Engine, draft: GivenDraft, verify: str, settings: SpecSettings) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._engine, self._settings, self._rules = engine, settings, Rules.of(settings)
        self._gates: dict[tuple[str, int], Gate] = defaultdict(lambda: Gate(settings))  # by device and active rows
        self._controls: dict[Job, Control] = defaultdict(lambda: Control.start(settings))
        self._sequences: dict[Job, tuple[Runner, CachedSequence]] = {}  # a draft model's, which may lag behind
        self._source = DraftSource(engine, draft, settings)
        self._limit = self._source.limit
        # Copying from earlier turns must not make a seed's text depend on them.
        self._verify = "coupled" if self._source.copies else verify
        engine.ring = ring_for(self._source.width)

    def compile(self, bursts: Bursts, runner: Runner, running: Running) -> None:
        if runner.draft:
            runner.draft.compile_prefill(self._sequence(runner.draft, next(iter(running)), bursts.rows))
        inputs, options = self._arguments(bursts, runner, running, self._progress(bursts, runner, running))
        runner.compile(speculate, list(running.values()), bursts.rows, *inputs, **options)
        if self._gate(runner, running):
            bursts.compile(runner, running)

    def run(self, bursts: Bursts, runner: Runner, running: Running) -> tuple[Running, Emitted | None]:
        """One burst, and the jobs that it served. Those whose draft model must first catch up get a chunk of that."""
        gate, progress = self._gate(runner, running), self._progress(bursts, runner, running)
        if gate and not all(job.generated for job in running):
            gate.begin_turn()
        drafting = gate is None or gate.drafting
        if drafting and runner.draft and (lagging := self._lagging(runner.draft, running, progress)):
            bursts.prefill(runner.draft, lagging, "draft prefill")
            others = {job: running[job] for job in running if job.generated and job not in lagging}
            if not any(job.streamed for job in others):
                return {}, None
            return self.run(bursts, runner, others)
        # The gate does not time catching up. It grows with the plain stretch before it, so counting it against the
        # probe that follows would keep drafting off for good.
        start, compile_s = self.clock(), runner.programs.compile_s
        if drafting:
            burst, control = self._speculate(bursts, runner, running, progress)
        else:
            burst = bursts.decode(runner, running)
            control = progress.control.idled(burst.passes)
        if gate:
            proposals = control.proposals - progress.control.proposals
            counts = int(burst.passes.max()), int(burst.counts.sum()), int(proposals.max())
            gate.record(self.clock() - start, *counts, compiled=runner.programs.compile_s > compile_s)
        for row, job in enumerate(running):
            self._controls[job] = jax.tree.map(itemgetter(row), control)
        if control.stopped.any():
            self._engine.notify(
                f"speculation stopped for a turn: over its last {self._settings.stats_window} drafts the acceptance "
                f"rate was under {self._settings.min_acceptance_rate:g}"
            )
        if (progress.rows.lengths + burst.counts).max() > self._limit + 1:
            self._engine.notify(f"the draft's context is {self._limit} tokens; longer texts go on without drafts")
        return running, burst

    def release(self, job: Job) -> None:
        """Hears that a job has ended, before its turn is put together."""
        job.speculation = _statistics(self._controls[job])
        del self._controls[job]
        self._source.remember(job.tokens)
        if job in self._sequences:
            self._engine.release(*self._sequences.pop(job))

    def forget(self) -> None:
        self._source.forget()

    def _gate(self, runner: Runner, running: Running) -> Gate | None:
        """None where every burst is to draft."""
        as_plain = self._verify == "coupled" or all(job.settings.is_greedy for job in running)
        harmless, wanted = as_plain and runner.ops.shape_invariant, self._settings.throughput_gate
        if wanted and not harmless:
            self._engine.notify(TIMED_TEXT)
        # One row's copies cost little, and what they yield changes with the text sooner than a gate can learn it.
        free = self._source.only_copies and len(running) == 1
        acts = harmless and not free if wanted is None else wanted
        return self._gates[runner.placement.name, len(running)] if acts else None

    def _progress(self, bursts: Bursts, runner: Runner, running: Running) -> Progress:
        controls = [self._controls[job] for job in running]
        control = jax.tree.map(lambda *rows: np.array(rows), *controls, *controls[:1] * (bursts.rows - len(controls)))
        return Progress(bursts.rows_of(runner, running), control, self._rules, np.int32(self._limit))  # type: ignore[arg-type]

    def _arguments(
        self, bursts: Bursts, runner: Runner, running: Running, progress: Progress
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        drafter, draft_state = self._source.drafter(runner), None
        if draft := runner.draft:
            draft_state = draft.cache.state([self._sequence(draft, job, bursts.rows) for job in running], bursts.rows)
        options = bursts.options(running) | {"width": self._source.width, "verify": self._verify}
        return (draft_state, drafter, progress, bursts.steps(runner, speculate, running)), options

    def _speculate(self, bursts: Bursts, runner: Runner, running: Running, before: Progress) -> tuple[Emitted, Control]:
        inputs, options = self._arguments(bursts, runner, running, before)
        results, interval = runner.run(speculate, list(running.values()), bursts.rows, *inputs, **options)
        after, burst, draft_lengths = results
        drafted, accepted = (
            after.control.drafted - before.control.drafted,
            after.control.accepted - before.control.accepted,
        )
        details = {"drafted": int(drafted.sum()), "accepted": int(accepted.sum())}
        bursts.commit(runner, speculate, running, after.rows, burst, interval, **details)
        if draft := runner.draft:
            for row, job in enumerate(running):
                _, sequence = self._sequences[job]
                fed = after.rows.tokens[row, len(sequence.tokens) : draft_lengths[row]]
                draft.cache.extend(sequence, _draft_ids(draft, fed))
        return burst, after.control

    def _sequence(self, draft: Runner, job: Job, rows: int) -> CachedSequence:
        if job not in self._sequences or self._sequences[job][1].lost:
            reach = min(job.limit - 1, self._limit)
            # The budget's last token is always the target's own.
            plan = _draft_ids(draft, job.tokens[:-1]) if len(job.tokens) <= min(job.limit - 2, reach) else []
            self._sequences[job] = draft, draft.cache.open(plan, reach, mark=job.prompt.history, keep=rows)
        return self._sequences[job][1]

    def _lagging(self, draft: Runner, running: Running, progress: Progress) -> Running:
        """The draft model's sequences that must be prefilled before it can propose."""
        rows, opened = len(progress.rows.lengths), Running()
        for job in running:
            # As for the target, waiting for another row's prefill lets samples of one prompt share its pages.
            may_wait = job not in self._sequences and any(sequence.unfilled for sequence in opened.values())
            if may_wait and draft.cache.awaits(_draft_ids(draft, job.tokens[:-1])):
                break
            opened[job] = self._sequence(draft, job, rows)
        lengths: Any = np.resize([len(sequence.tokens) for sequence in opened.values()], rows)
        for (job, sequence), behind in zip(opened.items(), progress.behind(lengths), strict=False):
            if behind:
                sequence.plan = _draft_ids(draft, job.tokens[:-1])
        return {job: sequence for job, sequence in opened.items() if sequence.unfilled}


def speculator_of(
    engine: Engine, draft: GivenDraft | None, verify: str, spec: str | Mapping[str, Any] | None
) -> Speculator | None:
    verifier_named(verify)
    settings, warnings = SpecSettings.parse(spec)
    for warning in warnings:
        engine.notify(warning)
    if draft is None and spec:
        engine.notify("the spec settings have no effect without a draft")
    return None if draft is None else Speculator(engine, draft, verify, settings)


def _draft_ids(draft: Runner, tokens: Sequence[int]) -> list[int]:
    """The ids as `ModelDrafter` feeds them."""
    return np.minimum(np.array(tokens, np.int32), draft.network.vocab_size - 1).tolist()


def _statistics(control: Control) -> Speculation:
    drafted, accepted = int(control.drafted), int(control.accepted)
    recent = min(int(control.proposals), len(control.rates))
    return Speculation(
        rounds=int(control.rounds),
        drafting_rounds=int(control.proposals),
        drafted=drafted,
        accepted=accepted,
        rejected=drafted - accepted,
        acceptance_rate=accepted / drafted if drafted else 1.0,
        recent_acceptance_rate=int(control.rates.sum()) / (recent * RATE_UNIT) if recent else 1.0,
        stopped=bool(control.stopped),
    )
