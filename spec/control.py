"""Each row's controller: how deep to draft, when to rest, and when to give up.

It lives in the loop's carry. Its averages are fixed-point integers, because XLA may round floats differently from one
batch size to the next, and a different depth gives rejection sampling a different text.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jitney.spec.settings import MOST_DRAFT, SpecSettings

RATE_UNIT = math.lcm(*range(1, MOST_DRAFT + 1))  # every round's acceptance rate is a whole number of these
_MEAN_UNIT = 5**10


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    """The settings as data, so that changing them compiles nothing."""

    max_draft: Int[Array, ""]
    adaptive: Bool[Array, ""]
    yield_rounds: Int[Array, ""]
    least_yield: Int[Array, ""]  # accepted tokens in `yield_rounds` rounds
    first_rest: Int[Array, ""]
    longest_rest: Int[Array, ""]
    least_rates: Int[Array, ""]  # the sum of a full window
    least_logprob: Float[Array, ""]  # that a drafter gives its drafts so far, if it is to go on

    @staticmethod
    def of(s: SpecSettings) -> "Rules":
        def whole(value: float, count: int = 1) -> Any:
            return np.int32(math.ceil(Fraction(str(value)) * count))

        return Rules(
            max_draft=whole(s.max_draft),
            adaptive=whole(int(s.adaptive)) > 0,
            yield_rounds=whole(s.yield_rounds),
            least_yield=whole(s.min_yield, s.yield_rounds),
            first_rest=whole(min(s.gate_reprobe, s.gate_reprobe_max)),
            longest_rest=whole(s.gate_reprobe_max),
            least_rates=whole(s.min_acceptance_rate, s.stats_window * RATE_UNIT),
            least_logprob=np.float32(math.log(s.min_confidence) if s.min_confidence else -math.inf),  # type: ignore[arg-type]
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Control:
    """A round is one pass of the target. A proposal is a round that had a draft."""

    rounds: Int[Array, "*B"]
    proposals: Int[Array, "*B"]
    drafted: Int[Array, "*B"]
    accepted: Int[Array, "*B"]
    judged: Int[Array, "*B"]  # the proposals that were not copied, which alone decide depth and rests
    depth: Int[Array, "*B"]
    mean: Int[Array, "*B"]  # the moving average of accepted tokens
    yielded: Int[Array, "*B"]  # accepted tokens since the last review
    rest: Int[Array, "*B"]  # rounds left without drafting
    next_rest: Int[Array, "*B"]
    rates: Int[Array, "*B window"]  # of the latest proposals, as a ring
    stopped: Bool[Array, "*B"]

    @staticmethod
    def start(settings: SpecSettings, shape: tuple[int, ...] = ()) -> "Control":
        def each(value: Any, *extra: int) -> Any:
            return np.full((*shape, *extra), value, np.int32)

        return Control(
            **{name: each(0) for name in ("rounds", "proposals", "drafted", "accepted", "mean", "yielded", "rest")},
            judged=each(0),
            depth=each(settings.max_draft),
            next_rest=each(Rules.of(settings).first_rest),
            rates=each(0, settings.stats_window),
            stopped=each(0) > 0,
        )

    @property
    def drafting(self) -> Bool[Array, "*B"]:
        return (self.rest == 0) & ~self.stopped

    def idled(self, rounds: Int[Array, "*B"]) -> "Control":
        """After rounds without a draft."""
        return replace(self, rounds=self.rounds + rounds, rest=(self.rest - rounds).clip(0))

    def updated(
        self,
        rules: Rules,
        live: Bool[Array, "B"],
        drafted: Int[Array, "B"],
        accepted: Int[Array, "B"],
        copied: Bool[Array, "B"] | None = None,
    ) -> "Control":
        """After one round of the `live` rows."""
        control, proposed = self.idled(live.astype(jnp.int32)), live & (drafted > 0)
        control = _where(proposed, control._counted(rules, drafted, accepted), control)
        return _where(proposed if copied is None else proposed & ~copied, control._judged(rules, accepted), control)

    def _counted(self, rules: Rules, drafted: Int[Array, "B"], accepted: Int[Array, "B"]) -> "Control":
        proposals, window = self.proposals + 1, self.rates.shape[1]
        rate = accepted * (RATE_UNIT // jnp.maximum(drafted, 1))
        rates = jnp.where(jnp.arange(window) == self.proposals[:, None] % window, rate[:, None], self.rates)
        return replace(
            self,
            proposals=proposals,
            drafted=self.drafted + drafted,
            accepted=self.accepted + accepted,
            rates=rates,
            stopped=(proposals >= window) & (rates.sum(1) < rules.least_rates),
        )

    def _judged(self, rules: Rules, accepted: Int[Array, "B"]) -> "Control":
        judged, yielded = self.judged + 1, self.yielded + accepted
        # Rounding up keeps an average that approaches a whole number from above from ever reaching it.
        mean = jnp.where(judged == 1, accepted * _MEAN_UNIT, _ceil(4 * self.mean + accepted * _MEAN_UNIT, 5))
        review = judged % rules.yield_rounds == 0
        poor = review & (yielded < rules.least_yield)
        longer = jnp.minimum(2 * self.next_rest, rules.longest_rest)
        return replace(
            self,
            judged=judged,
            depth=jnp.where(rules.adaptive, jnp.minimum(_ceil(mean, _MEAN_UNIT) + 1, rules.max_draft), self.depth),
            mean=mean,
            yielded=jnp.where(review, 0, yielded),
            rest=jnp.where(poor, self.next_rest, 0),
            next_rest=jnp.where(poor, longer, jnp.where(review, rules.first_rest, self.next_rest)),
        )


def _where(rows: Bool[Array, "B"], new: Control, old: Control) -> Control:
    return jax.tree.map(lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def _ceil(numerator: Int[Array, "B"], denominator: int) -> Int[Array, "B"]:
    return (numerator + denominator - 1) // denominator
