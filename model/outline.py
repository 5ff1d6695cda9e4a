"""The shapes of a model's weights and taps, read from the module itself."""

from functools import lru_cache, partial

import jax
import jax.numpy as jnp

from jitney.model import taps
from jitney.model.config import Config
from jitney.model.ops.shapes import ShapeOps
from jitney.model.stacks import Weights
from jitney.model.state import State
from jitney.model.transformer import Tokens, Transformer


@lru_cache(64)
def weight_shapes(config: Config) -> Weights:
    """The shapes of the weights that `init` gives. Nothing is computed, and one layer of each stack is traced."""

    def declare(model: Transformer, tokens: Tokens, state: State) -> None:
        step, x = model.embed(tokens, state, tokens == 0, (), ())
        model.head(step.norm("output_norm", model.layers(step, x, state, range(0))[0]), tokens == 0)

    init = partial(Transformer(config, ShapeOps(), parent=None).init, method=declare)
    return jax.eval_shape(lambda: init(jax.random.key(0), *_one_token(config)))["params"]


@lru_cache(64)
def tap_shapes(config: Config) -> taps.TapShapes:
    def capture_all(weights: Weights) -> taps.Captured:
        tokens, state = _one_token(config)
        module = Transformer(config, ShapeOps(), parent=None).bind({"params": weights})
        return module.forward(tokens, state, tokens == 0, capture=None)[2]

    return jax.eval_shape(capture_all, weight_shapes(config)).shapes()


def _one_token(config: Config) -> tuple[Tokens, State]:
    return jnp.zeros((1, 1), jnp.int32), State.empty(config.state_spec, 1, 1)
