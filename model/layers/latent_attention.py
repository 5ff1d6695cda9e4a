"""Multi-head latent attention (DeepSeek-AI 2024), in the form that never expands the cache.

A position keeps one latent vector and one rotated key, which all heads share. The matrix that would turn the latent
vector into a head's key is applied to the query instead, and the one that would give its value to the head's result.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

from jitney.model.config import Hidden
from jitney.model.layers.step import Step, join_heads, split_heads
from jitney.model.ops.base import Place
from jitney.model.ops.fusion import Value
from jitney.model.rope import Rope
from jitney.model.state import PoolSpec, State, StateSpec
from jitney.model.taps import Pattern

_EPSILON = 1e-6  # of the two inner norms, whatever the model's own


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    head_size: int  # of queries and keys, whose last `rope.size` values are rotated
    value_size: int
    latent_size: int
    query_rank: int  # of the queries' projection; 0 is full
    scale: float
    rope: Rope
    interleaved: bool  # the pairs that are rotated are neighbours

    kind: ClassVar[str] = "latent_attention"

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((PoolSpec(self.kind, 1, 1, self.latent_size + self.rope.size, 0),))

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Value, State]:
        ops, latent, place = step.ops, self.latent_size, Place(self.kind, step.index)
        each_head = jnp.broadcast_to(jnp.arange(self.heads, dtype=jnp.int32), (*x.shape[:2], self.heads))
        q_plain, q_rope = jnp.split(
            step.tap("attn.hook_q", self._queries(step, x)), [self.head_size - self.rope.size], axis=-1
        )
        both = step.linear("attn_kv_a_mqa", x, latent + self.rope.size).value[:, :, None]
        q_rope, k_rope = (
            ops.rotate(part, step.rotations[self.rope], step.live, interleaved=self.interleaved)
            for part in (q_rope, both[..., latent:])
        )
        q = jnp.concatenate([step.linear("attn_k_b", q_plain, self.heads, latent, experts=each_head).value, q_rope], -1)
        k = jnp.concatenate([step.norm("attn_kv_a_norm", both[..., :latent], _EPSILON), k_rope], -1)
        mixed, state = ops.attend(q, k, None, state, place, step.live, scale=self.scale, value_size=latent)
        step.tap.later("attn.hook_pattern", lambda: Pattern(q, ops.cached_keys(state, place), None, self.scale))
        z = step.linear("attn_v_b", mixed, self.heads, self.value_size, experts=each_head).value
        return step.linear("attn_output", join_heads(step.tap("attn.hook_z", z)), x.shape[-1]), state

    def _queries(self, step: Step, x: Hidden) -> Hidden:
        if self.query_rank:
            x = step.norm("attn_q_a_norm", step.linear("attn_q_a", x, self.query_rank), _EPSILON)
        name = "attn_q_b" if self.query_rank else "attn_q"
        return split_heads(step.linear(name, x, self.heads * self.head_size), self.head_size)
