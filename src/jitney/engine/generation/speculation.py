"""The host's side of the speculative loop: controllers, the gate and statistics."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jitney.decode.rows import Emitted
from jitney.decode.sampling import Processor
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.engine.generation.bursts import Bursts, Running
from jitney.engine.generation.draft_sequences import DraftSequences
from jitney.engine.generation.job import Job
from jitney.engine.generation.speculator import Speculator
from jitney.engine.results import Speculation
from jitney.spec import ModelDrafter, Progress, speculate
from jitney.spec.control import RATE_UNIT, Control
from jitney.spec.gate import Gate

TIMED_TEXT = "throughput_gate=1 lets timing decide when to draft, so the same seed may give another text"


class SpeculativeBursts(Bursts):
    """Each job has a controller, which the host keeps between bursts."""

    def __init__(self, engine: Engine, rows: int, processors: tuple[Processor, ...], speculator: Speculator) -> None:
        super().__init__(engine, rows, processors)
        self._speculator = speculator
        self._controls: dict[Job, Control] = defaultdict(lambda: Control.start(speculator.settings))
        self._drafts = DraftSequences(engine, rows, speculator.limit)

    def compile(self, runner: Runner, sequences: Running) -> None:
        if draft := self._draft_runner(runner):
            for job in sequences:
                draft.compile_prefill(self._drafts.sequence(draft, job))
        inputs, options = self._arguments(runner, sequences, self._progress(runner, sequences))
        runner.compile(speculate, list(sequences.values()), self._rows, *inputs, **options)
        if self._gate(runner, sequences):
            super().compile(runner, sequences)

    def run(self, runner: Runner, sequences: Running) -> Emitted | None:
        gate, progress = self._gate(runner, sequences), self._progress(runner, sequences)
        if gate and not all(job.generated for job in sequences):
            gate.begin_turn()
        drafting, draft = gate is None or gate.drafting, self._draft_runner(runner)
        if drafting and draft and self._drafts.catch_up(draft, sequences, progress):
            return None
        # The gate does not time catching up. It grows with the plain stretch before it, so counting it against the
        # probe that follows would keep drafting off for good.
        start, compile_s = self._speculator.clock(), runner.programs.compile_s
        if drafting:
            burst, control = self._speculate(runner, sequences, progress)
        else:
            burst = self._decode(runner, sequences)
            control = progress.control.idled(burst.counts)
        if gate:
            rounds, proposals = control.rounds - progress.control.rounds, control.proposals - progress.control.proposals
            counts = int(rounds.max()), int(burst.counts.sum()), int(proposals.max())
            gate.record(self._speculator.clock() - start, *counts, compiled=runner.programs.compile_s > compile_s)
        for row, job in enumerate(sequences):
            self._controls[job] = jax.tree.map(itemgetter(row), control)
        self._give_notices(control, progress.rows.lengths + burst.counts)
        return burst

    def release(self, job: Job) -> None:
        job.speculation = _statistics(self._controls[job])
        del self._controls[job]
        self._drafts.release(job)

    def _gate(self, runner: Runner, sequences: Running) -> Gate | None:
        """None where every burst is to draft."""
        speculator = self._speculator
        as_plain = speculator.verify == "coupled" or all(job.settings.is_greedy for job in sequences)
        harmless, wanted = as_plain and runner.ops.shape_invariant, speculator.settings.throughput_gate
        if wanted and not harmless:
            self._engine.notify(TIMED_TEXT)
        acts = harmless if wanted is None else wanted
        return speculator.gates[runner.placement.name, len(sequences)] if acts else None

    def _progress(self, runner: Runner, sequences: Running) -> Progress:
        controls = [self._controls[job] for job in sequences]
        control = jax.tree.map(lambda *rows: np.array(rows), *controls, *controls[:1] * (self._rows - len(controls)))
        speculator = self._speculator
        return Progress(self._rows_of(runner, sequences), control, speculator.rules, np.int32(speculator.limit))  # type: ignore[arg-type]

    def _draft_runner(self, runner: Runner) -> Runner | None:
        return runner.draft if self._speculator.drafter is None else None

    def _arguments(
        self, runner: Runner, sequences: Running, progress: Progress
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        speculator, draft_state = self._speculator, None
        drafter = speculator.drafter
        if draft := self._draft_runner(runner):
            drafter = ModelDrafter(draft.network, draft.weights)
            draft_state = self._drafts.state(draft, sequences)
        options = self._options(sequences) | {"width": speculator.settings.max_draft, "verify": speculator.verify}
        return (draft_state, drafter, progress, self._steps(runner, speculate, sequences)), options

    def _speculate(self, runner: Runner, sequences: Running, before: Progress) -> tuple[Emitted, Control]:
        inputs, options = self._arguments(runner, sequences, before)
        (after, burst, draft_lengths), interval = runner.run(
            speculate, list(sequences.values()), self._rows, *inputs, **options
        )
        rounds, drafted, accepted = (
            getattr(after.control, name) - getattr(before.control, name) for name in ("rounds", "drafted", "accepted")
        )
        details = {"drafted": int(drafted.sum()), "accepted": int(accepted.sum())}
        self._commit(runner, speculate, sequences, after.rows, burst, interval, int(rounds.max()), **details)
        if draft := self._draft_runner(runner):
            self._drafts.commit(draft, sequences, after.rows.tokens, draft_lengths)
        return burst, after.control

    def _give_notices(self, control: Control, lengths: Int[Array, "B"]) -> None:
        speculator, settings = self._speculator, self._speculator.settings
        if control.stopped.any():
            self._engine.notify(
                f"speculation stopped for a turn: over its last {settings.stats_window} drafts the acceptance rate "
                f"was under {settings.min_acceptance_rate:g}"
            )
        if lengths.max() > speculator.limit + 1:
            self._engine.notify(f"the draft's context is {speculator.limit} tokens; longer texts go on without drafts")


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
