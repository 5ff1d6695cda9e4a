"""A model on a plan's windows: what `perplexity` and `compare` share, from the session to the receipt."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jitney import receipts
from jitney.engine.results import Route
from jitney.evaluation.plan import WindowPlan
from jitney.evaluation.protocols import Window
from jitney.evaluation.statistics import Figures, PerPassage, figures
from jitney.model.model import Model
from jitney.receipts import JsonObject
from jitney.scoring.run import OnProgress, Run, session_for
from jitney.session import Session


class Trial(Run):
    def __init__(self, model: Model | Session, plan: WindowPlan, **placement: Any) -> None:
        super().__init__(session_for(model, plan.protocol.context, placement))
        self._plan = plan
        # On xla, a prefix that an earlier call computed in another shape would change the last bits.
        self.session.forget_prefix()
        receipts.start_hashing(self.model)

    @property
    def route(self) -> Route:
        route = self.session.route
        return replace(route, notices=(*route.notices, *self._plan.corpus.notices))

    def outcome(self, logprobs: PerPassage) -> tuple[Figures, JsonObject]:
        """The figures, and the part of a receipt that is this model's."""
        self.check_device()
        found, digest = figures(logprobs, self._plan.words, self._plan.bytes), hashlib.sha256()
        for passage in logprobs:
            digest.update(np.asarray(passage, "<f4").tobytes())
        return found, {
            "model": receipts.model_record(self.session, format_1=self._plan.corpus.format_1),
            "environment": receipts.environment(self.session),
            "numbers": {"nll": found.nll, "logprobs": digest.hexdigest()},
        }


def by_passage(scored: Iterable[tuple[Window, np.ndarray]]) -> list[np.ndarray]:
    """Joins the values of each passage's windows."""
    passages = itertools.groupby(scored, lambda pair: pair[0].passage)
    return [np.concatenate([values for _, values in windows]) for _, windows in passages]


def counting(plan: WindowPlan, progress: OnProgress | None) -> Callable[[int], None]:
    """Turns each count of newly scored tokens into a call of `progress`."""
    done = 0

    def scored(count: int) -> None:
        nonlocal done
        done += count
        if progress and count:
            progress(done, plan.expected_tokens)

    return scored
