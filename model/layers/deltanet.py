"""Gated DeltaNet (Yang, Kautz and Hatamizadeh 2024): linear attention whose state is one matrix for each head."""

import jax
from jaxtyping import Array, Float

from jitney.model.config import Config, DeltaNet
from jitney.model.layers import slots
from jitney.model.layers.basic import Hidden, Linear, Norm, Step, Weighted, join_heads, split_heads
from jitney.model.layers.slots import Slot, Slots
from jitney.model.ops.base import DeltaInputs, Place
from jitney.model.state import State


def _channels(net: DeltaNet) -> dict[str, int]:
    keys = net.key_heads * net.key_size
    return {"q": keys, "k": keys, "v": net.value_heads * net.value_size}


def deltanet_slots(config: Config) -> Slots:
    net, width = config.deltanet, config.width
    assert net
    channels = _channels(net)
    filters = {f"ssm_conv_{part}": rows for part, rows in channels.items()}
    return (
        slots.linear("attn_qkv", {f"attn_{part}": rows for part, rows in channels.items()}, width, bias=False)
        | {"ssm_conv1d.weight": Slot("filter", (sum(filters.values()), net.taps), filters)}
        | slots.linear("ssm_alpha", net.value_heads, width, bias=False)
        | slots.linear("ssm_beta", net.value_heads, width, bias=False)
        | slots.single("ssm_dt.bias", "bias", net.value_heads)
        | slots.single("ssm_a", "scale", net.value_heads)
        | slots.norms(config, "ssm_norm", size=net.value_size)
        | slots.linear("attn_gate", channels["v"], width, bias=False)
        | slots.linear("ssm_out", width, channels["v"], bias=False)
    )


def deltanet_arrays(net: DeltaNet) -> dict[str, tuple[int, ...]]:
    """The shapes of what one layer remembers for one row."""
    inputs = {f"ssm_conv_{part}": (net.taps - 1, rows) for part, rows in _channels(net).items()}
    return {**inputs, "deltanet": (net.value_heads, net.key_size, net.value_size)}


class Convolution(Weighted):
    def __call__(self, step: Step, x: Float[Array, "B T C"], state: State) -> tuple[Float[Array, "B T C"], State]:
        return step.ops.convolve(x, self.weight("filter"), state, Place(str(self.name), step.index), step.live)


def deltanet(step: Step, x: Hidden, state: State, plus: Hidden) -> tuple[Hidden, State]:
    net = step.config.deltanet
    assert net
    heads = []
    for part, size in zip("qkv", (net.key_size, net.key_size, net.value_size), strict=True):
        mixed, state = Convolution(name=f"ssm_conv_{part}")(step, Linear(name=f"attn_{part}")(step, x), state)
        heads.append(split_heads(mixed, size))
    q, k, v = heads
    alpha, beta = Linear(name="ssm_alpha")(step, x), Linear(name="ssm_beta")(step, x, activation="sigmoid")
    bias, rate = Weighted(name="ssm_dt").weight("bias"), Weighted(name="ssm_a").weight("scale")
    with jax.named_scope("delta_rule"):
        decay, ring = step.ops.decay(alpha, bias, rate, step.live), Place("deltanet", step.index)
        read, state = step.ops.delta_rule(DeltaInputs(q, k, v, decay, beta), state, ring, step.live)
    normed = join_heads(Norm(name="ssm_norm")(step, read))
    gated = Linear(name="attn_gate")(step, x, activation="silu", times=normed)
    return Linear(name="ssm_out")(step, gated, plus=plus), state
