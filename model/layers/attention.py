"""Causal attention with grouped queries."""

from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Array, Float

from jitney.model.config import Hidden
from jitney.model.layers.step import Step, join_heads, split_heads
from jitney.model.ops.base import Place
from jitney.model.ops.fusion import Value
from jitney.model.rope import Rope
from jitney.model.state import PoolSpec, State, StateSpec
from jitney.model.taps import Pattern

Heads = Float[Array, "B T heads C"]


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    interleaved: bool = False  # queries and keys are stored with each pair of rotated channels side by side
    window: int = 0  # how many positions a query sees; 0 is all
    cap: float = 0.0  # the soft limit of a score; 0 is none
    sinks: bool = False  # each head has a learned score for attending to nothing
    norms: Literal["each head", "all heads"] | None = None  # of queries and keys
    gated: bool = False  # a sigmoid of the input scales the heads' results

    @property
    def kind(self) -> str:
        return "sliding_attention" if self.window else "attention"

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((PoolSpec(self.kind, 1, self.kv_heads, self.head_size, self.head_size, self.window),))

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Value, State]:
        q = self.positioned(step, "q", self.project(step, "q", x, self.heads))
        k, v = self.keys_and_values(step, x)
        sinks = step.weight("attn_sinks", "scale", self.heads) if self.sinks else None
        place = Place(self.kind, step.index)
        options: dict[str, Any] = {"scale": self.scale, "window": self.window, "cap": self.cap}
        z, state = step.ops.attend(q, k, v, state, place, step.live, sinks=sinks, **options)
        step.tap.later("attn.hook_pattern", lambda: Pattern(q, step.ops.cached_keys(state, place), sinks, **options))
        if self.gated:
            gate = step.activate(step.linear("attn_gate", x, self.heads * self.head_size), "sigmoid")
            z = split_heads(gate * join_heads(z), self.head_size)
        return step.linear("attn_output", join_heads(step.tap("attn.hook_z", z)), step.config.width), state

    def keys_and_values(self, step: Step, x: Hidden) -> tuple[Heads | None, Heads | None]:
        k, v = (self.project(step, part, x, self.kv_heads) for part in "kv")
        return self.positioned(step, "k", k), v

    def project(self, step: Step, part: str, x: Hidden, heads: int) -> Heads:
        y = split_heads(step.linear(f"attn_{part}", x, heads * self.head_size), self.head_size)
        return step.tap(f"attn.hook_{part}", y, interleaved=self.interleaved and part != "v")

    def positioned(self, step: Step, part: str, x: Heads) -> Heads:
        """Queries or keys, normed and rotated."""
        if self.norms:
            normed = step.norm(f"attn_{part}_norm", x if self.norms == "each head" else join_heads(x))
            x = normed.reshape(x.shape)
        if self.rope is None:
            return x
        return step.ops.rotate(x, step.rotations[self.rope], step.live, interleaved=self.interleaved)
