"""Runs a model's layers as scans over their stacked weights, so that a program does not grow with the model's depth.

Neighbouring layers with the same `LayerSpec` form a run, which is one scan. Runs that repeat, such as five sliding
layers and a global one, are scanned over in their turn.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jitney.model.config import Config, LayerSpec
from jitney.model.weights.apart import Apart
from jitney.model.weights.packed import Packed

Weights = dict[str, Any]
Carry = TypeVar("Carry")
# From a layer's spec, number and weights, and the carry, to the next carry and what the layer found.
RunLayer = Callable[[LayerSpec, Int[Array, ""], Weights, Carry], tuple[Carry, Any]]


def stack_path(config: Config, stack: int) -> tuple[str, ...]:
    """Where a stack is in the weight tree."""
    return ("blocks",) if len(config.stacks) == 1 else ("blocks", str(stack))


def initial_stacks(key: Array, config: Config, init_layer: Callable[[LayerSpec, Array], Weights]) -> Weights:
    keys = jax.random.split(key, config.layers)
    stacks = {
        str(stack): lax.map(partial(init_layer, config.layer_specs[layers[0]]), keys[np.array(layers)])
        for stack, layers in config.stacks.items()
    }
    return stacks if len(stacks) > 1 else next(iter(stacks.values()))


def scan_layers(
    run_layer: RunLayer[Carry], carry: Carry, config: Config, blocks: Weights, layers: range
) -> tuple[Carry, dict[tuple[int, ...], Any]]:
    """Runs `layers` in order. With the carry comes, for each group of layers, what they found, stacked."""
    if any(isinstance(leaf, Apart) for leaf in jax.tree.leaves(blocks, is_leaf=_is_packed)):
        return _one_by_one(run_layer, carry, config, blocks, layers)

    def scan_run(spec: LayerSpec, carry: Carry, run: tuple[Array, Weights]) -> tuple[Carry, Any]:
        def one(carry: Carry, own: tuple[Array, Weights]) -> tuple[Carry, Any]:
            return run_layer(spec, own[0], layer_weights(config, blocks, spec, *own), carry)

        return _scan(one, carry, run)

    found: dict[tuple[int, ...], Any] = {}
    for period in _periods(config.layer_specs, layers):
        specs = [config.layer_specs[numbers[0, 0]] for numbers in period]

        def scan_period(carry: Carry, runs: list, specs: list[LayerSpec] = specs) -> tuple[Carry, list]:
            results = []
            for spec, run in zip(specs, runs, strict=True):
                carry, result = scan_run(spec, carry, run)
                results.append(result)
            return carry, results

        runs = [(numbers, _arrays(config, blocks, spec, numbers)) for spec, numbers in zip(specs, period, strict=True)]
        carry, results = _scan(scan_period, carry, runs)
        for numbers, result in zip(period, results, strict=True):
            found[tuple(numbers.ravel().tolist())] = jax.tree.map(lambda x: lax.collapse(x, 0, 2), result)
    return carry, found


def layer_weights(
    config: Config, blocks: Weights, spec: LayerSpec, number: Int[Array, ""] | int, arrays: Weights | None = None
) -> Weights:
    """One layer's weights. A packed stack is only addressed, since slicing would copy it; `arrays` are the others."""
    stacks, indices = _stacks(config, blocks, spec), _indices(config)
    index = int(indices[number]) if isinstance(number, int) else jnp.asarray(indices)[number]
    if arrays is None:
        arrays = jax.tree.map(
            lambda stack: None if _is_packed(stack) else jnp.asarray(stack)[index], stacks, is_leaf=_is_packed
        )
    return jax.tree.map(
        lambda stack, array: stack.at(index) if _is_packed(stack) else array, stacks, arrays, is_leaf=_is_packed
    )


def _one_by_one(
    run_layer: RunLayer[Carry], carry: Carry, config: Config, blocks: Weights, layers: range
) -> tuple[Carry, dict[tuple[int, ...], Any]]:
    """`scan_layers` without a loop, for weights that are `Apart`. Alike layers are still traced only once."""
    run, found = jax.jit(run_layer, static_argnums=0), dict[tuple[int, ...], Any]()
    for number in layers:
        spec = config.layer_specs[number]
        carry, result = run(spec, np.int32(number), layer_weights(config, blocks, spec, number), carry)
        found[number,] = jax.tree.map(lambda x: x[None], result)
    return carry, found


def _periods(specs: Sequence[LayerSpec], layers: range) -> Iterator[list[Int[np.ndarray, "repeats length"]]]:
    """Cuts the layers into stretches that repeat a few runs. A stretch is the numbers of the layers in each run."""
    runs = [list(numbers) for _, numbers in groupby(layers, specs.__getitem__)]
    alike: dict[tuple[LayerSpec, int], int] = {}
    kinds = [alike.setdefault((specs[run[0]], len(run)), len(alike)) for run in runs]
    while runs:

        def repeats(size: int, kinds: list[int] = kinds) -> int:
            return next((i for i, kind in enumerate(kinds) if kind != kinds[i % size]), len(kinds)) // size

        size = max(range(1, len(runs) + 1), key=lambda size: (repeats(size) - 1) * size)
        end = size * repeats(size)
        yield [np.array(runs[place:end:size], np.int32) for place in range(size)]
        runs, kinds = runs[end:], kinds[end:]


def _scan(function: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, xs: Any) -> tuple[Carry, Any]:
    """`lax.scan`, without a loop for a single round."""
    if len(jax.tree.leaves(xs)[0]) > 1:
        return lax.scan(function, carry, xs)
    carry, found = function(carry, jax.tree.map(lambda x: x[0], xs))
    return carry, jax.tree.map(lambda x: x[None], found)


def _arrays(config: Config, blocks: Weights, spec: LayerSpec, numbers: Int[np.ndarray, "repeats length"]) -> Weights:
    """The plain arrays of some layers. As a scan's `xs` they get their gradient a layer at a time."""
    indices = _indices(config)[numbers].ravel()
    together = indices[-1] - indices[0] + 1 == len(indices)
    chosen = slice(indices[0], indices[-1] + 1) if together else indices

    def take(stack: Any) -> Array | None:
        return None if _is_packed(stack) else stack[chosen].reshape(*numbers.shape, *stack.shape[1:])

    return jax.tree.map(take, _stacks(config, blocks, spec), is_leaf=_is_packed)


def _stacks(config: Config, blocks: Weights, spec: LayerSpec) -> Weights:
    return blocks if len(config.stacks) == 1 else blocks[str(spec.stack)]


def _indices(config: Config) -> Int[np.ndarray, "layers"]:
    """Each layer's place in its stack."""
    indices = np.zeros(config.layers, np.int32)
    for layers in config.stacks.values():
        indices[list(layers)] = range(len(layers))
    return indices


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed | Apart)
