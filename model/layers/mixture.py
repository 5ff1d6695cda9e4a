"""A mixture of experts: gated feed-forward layers, of which each token goes through a few."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.config import Hidden
from jitney.model.layers.step import Step
from jitney.model.ops.base import Activation
from jitney.model.ops.fusion import Pending, Value, evaluated

Routing = tuple[Int[Array, "B T chosen"], Float[Array, "B T chosen"]]  # the experts, and their shares


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    width: int  # of one expert
    activation: Activation
    normalized: bool = True  # the chosen experts' shares are scaled to sum to 1
    shared_width: int = 0  # of one more expert, which every token goes through
    shared_gate: bool = False  # a sigmoid of the input scales that one

    def __call__(self, step: Step, x: Hidden) -> Value:
        routed = self.mix(step, x, self.route(step, x))
        return routed + self.shared(step, x) if self.shared_width else routed

    def route(self, step: Step, x: Hidden) -> Routing:
        scores = step.linear("ffn_gate_inp", x, self.experts).value
        return step.ops.route(scores, step.live, chosen=self.chosen, normalize=self.normalized)

    def mix(self, step: Step, x: Hidden, routing: Routing) -> Pending:
        experts, shares = routing
        gate, up = (step.linear(f"ffn_{p}_exps", x, self.experts, self.width, experts=experts) for p in ("gate", "up"))
        outputs = step.linear("ffn_down_exps", self.gated(step, gate, up), self.experts, x.shape[-1], experts=experts)
        return Pending(partial(step.ops.mix, outputs.value, shares, live=step.live, plus=jnp.zeros_like(x)), ("plus",))

    def gated(self, step: Step, gate: Pending, up: Pending) -> Value:
        return step.activate(gate, self.activation) * up

    def shared(self, step: Step, x: Hidden) -> Value:
        gate, up = (step.linear(f"ffn_{part}_shexp", x, self.shared_width) for part in ("gate", "up"))
        y = step.linear("ffn_down_shexp", self.gated(step, gate, up), x.shape[-1])
        if self.shared_gate:
            return y * evaluated(step.activate(step.linear("ffn_gate_inp_shexp", x, 1), "sigmoid"))
        return y
