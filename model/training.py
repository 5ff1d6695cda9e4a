"""The log-probabilities of whole sequences, as a function to differentiate."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import lax
from jaxtyping import Array, Bool, Float

from jitney.model.adapters.factors import without_factors
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights
from jitney.model.ops import library
from jitney.model.ops.base import Ops, Precision
from jitney.model.ops.differentiable import DifferentiableOps
from jitney.model.ops.native import NativeOps
from jitney.model.ops.xla import XlaOps
from jitney.model.outline import weight_shapes
from jitney.model.transformer import Tokens, Transformer
from jitney.model.weights.packed import Packed, is_packed
from jitney.model.weights.unread import Unread

HEAD_TOKENS = 128  # how many positions have their logits in memory at once
_BACKENDS = ("auto", "native", "xla")


def ops_for(backend: str, precision: Precision) -> Ops:
    """The back end on JAX's default device, chosen as a session chooses it."""
    if backend not in _BACKENDS:
        raise JitneyError(f"the back end is {backend!r}; the choices for logprobs are {', '.join(_BACKENDS)}")
    if precision not in get_args(Precision):
        raise JitneyError(f"the precision is {precision!r}; the choices are {', '.join(get_args(Precision))}")
    on_cpu = jax.default_backend() == "cpu"
    if backend == "native" and not on_cpu:
        raise JitneyError(f"the native back end runs only on the CPU, but JAX computes on the {jax.default_backend()}")
    if backend == "native" or (backend == "auto" and on_cpu and library.library()):
        return NativeOps(precision)
    return XlaOps(precision, accelerator=not on_cpu)


def check_weights(weights: Weights, config: Config) -> None:
    """Each weight must have the shape that the model declares, as an array or packed."""
    if not isinstance(weights, dict):
        raise JitneyError(f"weights must be a tree like model.weights, not {type(weights).__name__}")
    given, declared = flatten_dict(without_factors(weights)), flatten_dict(weight_shapes(config))
    for path in sorted(given.keys() | declared.keys()):
        name, leaf = "/".join(path), given.get(path)
        if path not in declared:
            raise JitneyError(f"the model has no weight {name}")
        if isinstance(leaf, Unread):
            raise JitneyError("a model that was loaded with lazy=True has its weights in the file: load it without")
        layers = [len(leaf.places)] if isinstance(leaf, Packed) and path[0] == "blocks" else []
        if (*layers, *getattr(leaf, "shape", ())) != declared[path].shape:
            raise JitneyError(f"the weight {name} must be an array of shape {declared[path].shape}")


@partial(jax.jit, static_argnames=("network", "ops", "remat"))
def sequence_logprobs(
    network: Network, ops: Ops, weights: Weights, tokens: Tokens, wanted: Bool[Array, "B T-1"], remat: bool = True
) -> Float[Array, "B T-1"]:
    """Of each token after the first, where it is `wanted`, and 0 elsewhere."""
    weights = jax.tree.map(_unless_packed, weights, is_leaf=is_packed)
    differentiable = DifferentiableOps(inner=ops, spec=network.state_spec)

    def module(weights: Weights) -> Any:
        model = Transformer(network.config, differentiable, network.long_rope, remat=remat, parent=None)
        return model.bind({"params": weights})

    def head(weights: Weights, hidden: Array, targets: Array, live: Array) -> Array:
        return differentiable.logprobs(module(weights).head(hidden, live), targets, live)

    live = lax.cummax(wanted.astype(jnp.int32), axis=1, reverse=True) > 0
    hidden = module(weights).forward(tokens[:, :-1], differentiable.start(*wanted.shape), live)[0]
    name = "output" if "output" in weights else "token_embd"
    is_fixed = all(isinstance(leaf, Packed) for leaf in weights[name].values())
    each = partial(_with_slopes, head) if is_fixed else jax.checkpoint(head)
    pieces = jax.tree.map(_in_pieces, (hidden, tokens[:, 1:], wanted))
    found = lax.map(lambda piece: each({name: weights[name]}, *piece), pieces)
    return found.ravel()[: wanted.size].reshape(wanted.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_slopes(head: Callable[..., Array], weights: Weights, hidden: Array, targets: Array, live: Array) -> Array:
    """A head that is not trained. Each result depends on one hidden vector, so its slope is all that a gradient needs.

    That is found while the logits are at hand, which saves computing them again.
    """
    return head(weights, hidden, targets, live)


def _value_and_slopes(head: Callable[..., Array], weights: Weights, hidden: Array, *rest: Array) -> tuple[Array, Array]:
    value, pull_back = jax.vjp(lambda hidden: head(weights, hidden, *rest), hidden)
    return value, pull_back(jnp.ones_like(value))[0]


_with_slopes.defvjp(_value_and_slopes, lambda head, slopes, gradient: (None, gradient[..., None] * slopes, None, None))


def _in_pieces(x: Array) -> Array:
    """`[B, T, ...]` becomes `[pieces, 1, at most HEAD_TOKENS, ...]`, padded with zeros."""
    flat = lax.collapse(x, 0, 2)
    pieces = -(-len(flat) // HEAD_TOKENS)
    padded = jnp.pad(flat, [(0, -len(flat) % pieces)] + [(0, 0)] * (flat.ndim - 1))
    return padded.reshape(pieces, 1, -1, *flat.shape[1:])


def _unless_packed(weight: Any) -> Any:
    return _frozen(weight) if isinstance(weight, Packed) else weight


@jax.custom_jvp
def _frozen(weight: Packed) -> Packed:
    return weight


@_frozen.defjvp
def _no_gradient(primals: Any, tangents: Any) -> Any:
    raise JitneyError('packed weights have no gradient: train an adapter, or load the model with dtype="float32"')
