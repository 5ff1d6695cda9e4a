"""One pass over a prompt that shows its insides, and the logit lens. Neither reads nor changes the prefix cache."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jitney.engine import edits as edit_sets
from jitney.engine.buckets import bucket
from jitney.engine.device.engine import Engine
from jitney.engine.device.placement import host_device
from jitney.engine.results import ForwardPass
from jitney.model import taps
from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights, with_edits
from jitney.model.ops.base import Ops, Precision
from jitney.model.state import State, live_mask

LEAST_TOKENS, MOST_PADDING = 32, 512


def forward(
    engine: Engine, precision: Precision, tokens: list[int], capture: str | Iterable[str], given: edit_sets.GivenEdits
) -> ForwardPass:
    count, edits = len(tokens), edit_sets.parsed(engine.model, given)
    names = taps.matching(capture, engine.model.taps) if capture else []
    traced = edit_sets.are_traced(edits)
    ids = np.pad(np.array([tokens], np.int32), ((0, 0), (0, _padding(count))))
    inputs = edits if traced else edit_sets.on_host(edits), ids, np.array([count], np.int32)
    logits, captured = _call(engine, precision, traced, _forward, *inputs, kinds=taps.kinds_of(names))
    engine.witness("forward", tokens)

    def activation(name: str) -> Array:
        value: Any = (captured[name] if traced else np.asarray(captured[name]))[0, :count]
        value = value[..., :count] if name.endswith(taps.PATTERN) else value
        # JAX's arrays, so that an edit can index one by its position. A copy lets go of the other layers.
        return value if traced else jax.device_put(np.array(value), host_device())

    return ForwardPass(tokens, logits[0, :count], {name: activation(name) for name in names})


def unembed(engine: Engine, precision: Precision, x: Float[ArrayLike, "... D"]) -> Float[np.ndarray, "... V"]:
    width, shape, traced = engine.model.config.width, np.shape(x), isinstance(x, jax.core.Tracer)
    if shape[-1:] != (width,):
        raise JitneyError(f"unembed takes values of the residual stream, of shape [..., {width}], not {list(shape)}")
    numpy: Any = jnp if traced else np
    rows = numpy.asarray(x, np.float32).reshape(1, -1, width)
    count = rows.shape[1]
    padded = numpy.pad(rows, ((0, 0), (0, _padding(count)), (0, 0)))
    logits = _call(engine, precision, traced, _unembed, padded, np.array([count], np.int32))
    return logits[0, :count].reshape(*shape[:-1], engine.network.vocab_size)


def _call(engine: Engine, precision: Precision, traced: bool, program: Any, *inputs: Any, **options: Any) -> Any:
    if not traced:
        return engine.step(precision, lambda runner: runner.call(program, *inputs, **options))
    with jax.core.eval_context():  # placing the weights and the guard are no part of the caller's function
        runner = engine.step(precision, lambda runner: runner)
    return program(runner.network, runner.ops, runner.weights, *inputs, **options)


def _padding(count: int) -> int:
    return min(bucket(count, LEAST_TOKENS) - count, -count % MOST_PADDING) if count else LEAST_TOKENS


@partial(jax.jit, static_argnames=("network", "ops", "kinds"))
def _forward(
    network: Network,
    ops: Ops,
    weights: Weights,
    edits: taps.Edits,
    tokens: Int[Array, "1 T"],
    counts: Int[Array, "1"],
    *,
    kinds: frozenset[str],
) -> tuple[Float[Array, "1 T V"], taps.Captured]:
    state = State.empty(network.state_spec, 1, tokens.shape[1], ops.cache_dtype)
    hidden, _, captured = network.capture(ops, with_edits(weights, edits), tokens, state, kinds, counts)
    return network.logits(ops, weights, hidden, live_mask(counts, tokens.shape[1])), captured


@partial(jax.jit, static_argnames=("network", "ops"))
def _unembed(
    network: Network, ops: Ops, weights: Weights, x: Float[Array, "1 T D"], counts: Int[Array, "1"]
) -> Float[Array, "1 T V"]:
    return network.unembed(ops, weights, x, live_mask(counts, x.shape[1]))
