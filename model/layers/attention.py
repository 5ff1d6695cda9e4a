"""Causal attention with grouped queries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jitney.model.config import Config
from jitney.model.layers import slots
from jitney.model.layers.basic import Hidden, Linear, Norm, Step, join_heads, split_heads
from jitney.model.layers.slots import Slots
from jitney.model.ops.base import Place
from jitney.model.state import State


def attention_slots(config: Config, *, fused: bool = False, head_norms: bool = False) -> Slots:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    parts = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    table = slots.linear("attn_output", config.width, queries)
    for name, outputs in ({"attn_qkv": parts} if fused else parts).items():
        table |= slots.linear(name, outputs, config.width)
    if head_norms:
        table |= slots.norms(config, "attn_q_norm", "attn_k_norm", size=config.head_size)
    return table


def attention(step: Step, x: Hidden, state: State, *, head_norms: bool = False) -> tuple[Float[Array, "B T HC"], State]:
    """The heads' results, which the caller takes through `attn_output`."""
    config, ops = step.config, step.ops
    q, k, v = (split_heads(Linear(name=f"attn_{part}")(step, x), config.head_size) for part in "qkv")
    if head_norms:
        q, k = Norm(name="attn_q_norm")(step, q), Norm(name="attn_k_norm")(step, k)
    with jax.named_scope("attention"):
        if config.rope and step.rotation is not None:
            q, k = (ops.rotate(part, step.rotation, step.live, interleaved=config.rope.interleaved) for part in (q, k))
        place = Place("attention", jnp.asarray(step.index, jnp.int32))
        heads, state = ops.attend(q, k, v, state, place, step.live, scale=config.attention_scale, window=step.window)
    return join_heads(heads), state
