"""The feed-forward layer, plain or gated (Shazeer 2020)."""

from dataclasses import dataclass

from jitney.model.config import Hidden
from jitney.model.layers.step import Step
from jitney.model.ops.base import Activation
from jitney.model.ops.fusion import Value


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: Activation
    gated: bool = True

    def __call__(self, step: Step, x: Hidden) -> Value:
        first = step.linear("ffn_gate" if self.gated else "ffn_up", x, self.width)
        inner = step.activate(step.tap("mlp.hook_pre", first), self.activation)
        if self.gated:
            inner = inner * step.linear("ffn_up", x, self.width)
        return step.linear("ffn_down", step.tap("mlp.hook_post", inner), x.shape[-1])
