"""What a session's verbs share: the weights on a device, the lock, the guard and the fallback to the CPU."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import jax

from jitney import witness
from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device import guard
from jitney.engine.device.placement import NO_KERNELS, Placement, fallback_backend, place
from jitney.engine.device.runner import Runner
from jitney.engine.results import Route
from jitney.engine.trace import Trace
from jitney.model.adapters.factors import with_factors
from jitney.model.errors import ComputeError, JitneyError
from jitney.model.forks import refuse_if_forked
from jitney.model.model import Model
from jitney.model.network import Weights
from jitney.model.ops import library
from jitney.model.ops.base import Precision
from jitney.spec.drafter import Drafter
from jitney.spec.watching import DRAFTER, WatchedNetwork
from jitney.witness import Kind

T = TypeVar("T")
_ids = itertools.count(1)
_log = logging.getLogger("jitney")


class Engine:
    """Verbs reach the device only through `step`. They hold no lock between steps, so threads take turns."""

    def __init__(
        self, model: Model, context: int, placement: Placement, backend: str, may_fall_back: bool, trace: Trace | None
    ) -> None:
        """`backend` is the one that the user asked for, which a fallback keeps to if it can."""
        self.id = next(_ids)
        self.model, self.context, self.placement, self.trace = model, context, placement, trace
        self.network = model.network(context)
        self.load_s = model.load_s
        self.batched_prefills = 0
        self.step_s: dict[tuple[Any, int], float] = {}  # the latest time of a step, by its loop and number of rows
        self.ring = 1  # the entries of a recurrent state, of which speculation needs more
        self.draft: Model | None = None
        self._watcher: Drafter | None = None
        self.notices = list(model.notices)
        self._backend, self._may_fall_back = backend, may_fall_back
        self.weights = model.weights
        self._runners: dict[Precision, Runner] = {}
        self._judged: set[Precision] = set()
        self._lock = threading.RLock()
        self._busy = False
        self._abandoned: list[Callable[[], None]] = []
        self._note_missing_kernels()

    def add_draft(self, draft: Model) -> None:
        """Gives each runner a `draft`. It is not guarded, since no draft can change the target's distribution."""
        self.draft = draft
        self.load_s += draft.load_s if draft is not self.model else 0
        self.notices += [f"the draft: {notice}" for notice in draft.notices]

    def add_watcher(self, drafter: Drafter) -> None:
        """Makes a drafter that reads taps part of every forward."""
        self.network, self._watcher = WatchedNetwork.of(self.network, drafter), drafter

    def route(self, precision: Precision) -> Route:
        return Route(self.placement.name, self.placement.backend, precision, tuple(self.notices))

    def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            _log.warning(notice)

    def witness(self, kind: Kind, tokens: Sequence[int]) -> None:
        architecture = self.model.config.architecture
        witness.record(witness.Entry(architecture, kind, self.id, self.placement.name, witness.digest(tokens)))

    def step(self, precision: Precision, action: Callable[[Runner], T]) -> T:
        """Runs `action`, and again after a fallback. It must open new sequences for those that it finds lost."""
        with self._locked():
            if self._busy:
                raise JitneyError("a session cannot be used from inside one of its own logits processors or edits")
            self._busy = True
            try:
                return self._until_served(precision, action)
            finally:
                self._busy = False

    def release(self, runner: Runner, sequence: CachedSequence, *, reusable: bool = True) -> None:
        """Closes a sequence at the next step. The garbage collector may call this at any time, through a generator."""
        self._abandoned.append(partial(runner.cache.close, sequence, reusable=reusable))

    def forget(self) -> None:
        with self._locked():
            self._drop_caches_on_failure(self._close_abandoned)
            for runner in self._every_runner():
                runner.cache.forget()

    def set_weights(self, weights: Weights) -> None:
        with self._locked():
            # A fallback cannot read them from a device that has failed.
            self.weights = jax.device_get(weights) if self._may_fall_back else weights
            self._drop_runners()

    def set_factors(self, factors: Weights) -> None:
        """Replaces an adapter's factors. The other weights stay where they are."""
        with self._locked():
            self.weights = with_factors(self.weights, factors)
            placed = self.placement.put(factors) if self._runners else {}
            for runner in self._every_runner():
                runner.cache.clear()
            for runner in self._runners.values():
                runner.weights = with_factors(runner.weights, placed)

    def _locked(self) -> AbstractContextManager[Any]:
        refuse_if_forked()
        return self._lock

    def _until_served(self, precision: Precision, action: Callable[[Runner], T]) -> T:
        def attempt() -> T:
            self._close_abandoned()
            return action(self._runner(precision))

        while True:
            try:
                return self._drop_caches_on_failure(attempt)
            except Exception as error:
                if not _is_device_failure(error):
                    raise
                reason = f"{self.placement.name} failed: {str(error).strip() or type(error).__name__}"
                if self.placement.is_host or not self._may_fall_back:
                    raise ComputeError(reason) from error
            self._drop_runners()
            self._backend = fallback_backend(self._backend)
            self.placement = place("cpu", self._backend, self.placement.threads)
            self.notify(f"{reason}; the session has moved to the CPU")
            self._note_missing_kernels()

    def _drop_caches_on_failure(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except BaseException:
            for runner in self._every_runner():
                runner.cache.clear()
            raise

    def _close_abandoned(self) -> None:
        while self._abandoned:
            self._abandoned.pop(0)()

    def _every_runner(self) -> list[Runner]:
        return [each for runner in self._runners.values() for each in (runner, runner.draft) if each]

    def _drop_runners(self) -> None:
        for runner in self._every_runner():
            runner.cache.clear()
            runner.weights = {}  # a paused turn may still refer to the runner
        self._runners, self.step_s = {}, {}

    def _runner(self, precision: Precision) -> Runner:
        if precision not in self._runners:
            start = time.perf_counter()
            other = next(iter(self._runners.values()), None)  # the precisions share their weights
            weights = other.weights if other else self.placement.put(self.weights)
            if self._watcher and not other:
                weights = weights | {DRAFTER: self._watcher.placed(self.placement.put)}
            runner = Runner(self.network, weights, self.placement, precision, self.ring)
            self._guard(runner)
            if self.draft:
                network = self.draft.network()
                weights = other.draft.weights if other and other.draft else self.placement.put(self.draft.weights)
                runner.draft = Runner(network, weights, self.placement, precision, self.ring, runner.programs)
            self._runners[precision] = runner
            self.load_s += time.perf_counter() - start
        return self._runners[precision]

    def _guard(self, runner: Runner) -> None:
        if self.placement.is_host or runner.ops.precision in self._judged:
            return
        probe = self.model.tokenizer.encode(guard.PROBE)[: min(guard.PROBE_TOKENS, self.context)]
        guard.judge(
            runner, guard.on_the_cpu(self.model.network(self.context), self.weights, self.placement.threads), probe
        )
        self._judged.add(runner.ops.precision)

    def _note_missing_kernels(self) -> None:
        if self.placement.is_host and self._backend == "auto" and library.library() is None:
            self.notify(NO_KERNELS)


def _is_device_failure(error: Exception) -> bool:
    # Some of XLA's statuses arrive as a plain ValueError.
    status = type(error) is ValueError and re.match(r"[A-Z_]{7,}: ", str(error))
    return bool(status) or isinstance(error, jax.errors.JaxRuntimeError | MemoryError | ComputeError)
