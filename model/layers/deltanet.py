"""Gated DeltaNet (Yang, Kautz and Hatamizadeh 2024): linear attention whose state is one matrix for each head."""

from dataclasses import dataclass
from typing import ClassVar

from flax.linen import initializers

from jitney.model.config import Hidden
from jitney.model.layers.step import Step, join_heads, split_heads
from jitney.model.ops.base import DeltaInputs, Place
from jitney.model.ops.fusion import Value, evaluated
from jitney.model.state import State, StateSpec


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the short convolution

    kind: ClassVar[str] = "deltanet"
    rope: ClassVar[None] = None

    @property
    def _heads(self) -> dict[str, tuple[int, int]]:
        keys = self.key_heads, self.key_size
        return {"q": keys, "k": keys, "v": (self.value_heads, self.value_size)}

    @property
    def state_spec(self) -> StateSpec:
        inputs = [(f"ssm_conv_{part}", 1, (self.taps - 1, n * size)) for part, (n, size) in self._heads.items()]
        return StateSpec((), (*inputs, (self.kind, 1, (self.value_heads, self.key_size, self.value_size))))

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Value, State]:
        ops, heads, convolved = step.ops, self.value_heads, []
        for part, (count, size) in self._heads.items():
            name, y = f"ssm_conv_{part}", step.linear(f"attn_{part}", x, count * size).value
            filters = step.weight(name, "filter", count * size, self.taps)
            y, state = ops.convolve(y, filters, state, Place(name, step.index), step.live)
            convolved.append(split_heads(y, size))
        q, k, v = convolved
        bias = step.weight("ssm_dt", "bias", heads)
        rate = step.weight("ssm_a", "scale", heads, init=initializers.constant(-1.0))
        decay = ops.decay(step.linear("ssm_alpha", x, heads).value, bias, rate, step.live)
        strength = evaluated(step.activate(step.linear("ssm_beta", x, heads), "sigmoid"))
        inputs = DeltaInputs(q, k, v, decay, strength)
        read, state = ops.delta_rule(inputs, state, Place(self.kind, step.index), step.live)
        gate = step.activate(step.linear("attn_gate", x, heads * self.value_size), "silu")
        return step.linear("ssm_out", gate * join_heads(step.norm("ssm_norm", read)), x.shape[-1]), state
