"""The forward of a draft head: Qwen3.5's next-token head (MTP), or EAGLE-3 (Li et al. 2025).

At position t a head reads *features* of the target at t and the token at t + 1, and predicts the token at t + 2. To
draft deeper it reads its own output as the features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.model import tree
from jitney.model.config import Config, Hidden
from jitney.model.files.checkpoint import Tensor
from jitney.model.layers.attention import Attention
from jitney.model.layers.step import Step
from jitney.model.ops.base import Live
from jitney.model.ops.fusion import Value
from jitney.model.ops.shapes import ShapeOps
from jitney.model.stacks import Weights
from jitney.model.state import State, StateSpec
from jitney.model.transformer import Tokens, Transformer

ENDS = ("token_embd", "output")  # a head that lacks one of them uses the target's


@dataclass(frozen=True)
class HeadAttention(Attention):
    """Attention with a pool of its own, which keeps every position. In EAGLE-3 it reads `step.layer_input`."""

    @property
    def kind(self) -> str:
        return "head_attention"

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((replace(super().state_spec.pools[0], window=0),))

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Value, State]:
        return super().__call__(step, x if step.layer_input is None else step.layer_input, state)


@dataclass(frozen=True)
class HeadConfig:
    layer: Config  # of a model with the head's one layer, and the target's vocabulary
    taps: tuple[str, ...]  # of the target
    target_width: int
    outputs: int  # the size of its own vocabulary
    eagle: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # a norm for each tap
    norm_before_residual: bool = False  # the stream starts from the normed features
    norm_output: bool = False  # deeper drafts read the output after its norm

    @staticmethod
    def layer_of(config: Config, eagle: bool) -> Config:
        """The last attention layer of `config`, as a head's."""
        spec = next(spec for spec in reversed(config.layer_specs) if isinstance(spec.mixer, Attention))
        norms = (None if eagle else spec.norms_before[0], spec.norms_before[1])
        own = replace(spec, mixer=HeadAttention(**vars(spec.mixer)), norms_before=norms, stack=0)
        return replace(config, layer_specs=(own,))


class DraftHead(Transformer):
    design: HeadConfig = field(kw_only=True)

    def __call__(  # type: ignore[override]
        self, hidden: Sequence[Hidden], tokens: Tokens, state: State
    ) -> tuple[Float[Array, "B T U"], Hidden, State]:
        live = jnp.ones(tokens.shape, bool)
        return self.predict(self.features(hidden, live), tokens, state, live)

    def features(self, hidden: Sequence[Hidden], live: Live) -> Hidden:
        """From the values of the target's taps."""
        design, step = self.design, Step(self.config, self.ops, self.scope, live)
        if design.fc_norm:
            hidden = [step.norm(f"fc_norm_{number}", x) for number, x in enumerate(hidden)]
        x = jnp.concatenate(hidden, -1)
        x = step.norm("input_norm", x) if design.norm_before_fc else x
        return step.linear("fc", x, self.config.width).value if design.eagle else x

    def predict(
        self, features: Hidden, tokens: Tokens, state: State, live: Live
    ) -> tuple[Float[Array, "B T U"], Hidden, State]:
        """The logits over its own vocabulary, the features for a deeper draft, and the state."""
        design = self.design
        step, embedded = self.embed(tokens, state, live, (), ())
        normed = step.norm("hnorm", features)
        both = jnp.concatenate([step.norm("enorm", embedded), normed], -1)
        if design.eagle:
            step, x = replace(step, layer_input=both[:, :, None]), normed if design.norm_before_residual else features
        else:
            x = step.linear("eh_proj", both, self.config.width).value
        y, state, _ = self.layers(step, x, state, range(1))
        hidden = step.norm("output_norm", y)
        logits = step.linear("output", hidden, design.outputs).value
        return logits, hidden if design.norm_output else y, state.advanced(live.sum(1, dtype=jnp.int32))


@dataclass(frozen=True)
class LoadedHead:
    design: HeadConfig
    weights: Weights
    ids: Int[np.ndarray, "U"] | None = None  # the target's id for each of its outputs, unless they are the same
    notices: tuple[str, ...] = ()


def initial_weights(design: HeadConfig, key: Array) -> Weights:
    module = DraftHead(design.layer, ShapeOps(), design=design, parent=None)
    hidden = [jnp.zeros((1, 1, design.target_width))] * len(design.taps)
    return module.init(key, hidden, jnp.zeros((1, 1), jnp.int32), State.empty(design.layer.state_spec, 1, 1))["params"]


def matched(design: HeadConfig, tensors: Mapping[str, Tensor], source: str) -> list[tree.TreeEntry]:
    """Refuses a tensor that is missing, misshapen or left over."""
    shapes = jax.eval_shape(partial(initial_weights, design), jax.random.key(0))
    own = {name: leaves for name, leaves in shapes.items() if name not in ENDS or f"{name}.weight" in tensors}
    return tree.match(design.layer, tensors, source, own)


def read_weights(design: HeadConfig, tensors: Mapping[str, Tensor], source: str) -> Weights:
    return tree.build(matched(design, tensors, source), tensors, dense=False)
