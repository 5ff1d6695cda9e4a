"""The usual layer: attention, then a feed-forward layer, each after a norm and added to the residual stream."""

from collections.abc import Callable

from flax import linen as nn

from jitney.model.config import Config
from jitney.model.layers import slots
from jitney.model.layers.attention import attention, attention_slots
from jitney.model.layers.basic import Block, Hidden, Linear, Norm, Step
from jitney.model.layers.feed_forward import gated
from jitney.model.layers.slots import Slots
from jitney.model.state import State


def decoder_slots(config: Config, *, fused: bool = False, head_norms: bool = False) -> Slots:
    """All but the feed-forward layer's."""
    return slots.norms(config, "attn_norm", "ffn_norm") | attention_slots(config, fused=fused, head_norms=head_norms)


class Decoder(Block):
    feed_forward: Callable[[Step, Hidden, Hidden], Hidden] = gated
    head_norms: bool = False

    @nn.compact
    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Hidden, State]:
        heads, state = attention(step, Norm(name="attn_norm")(step, x), state, head_norms=self.head_norms)
        step = step.past_state()
        x = Linear(name="attn_output")(step, heads, plus=x)
        return self.feed_forward(step, Norm(name="ffn_norm")(step, x), x), state
