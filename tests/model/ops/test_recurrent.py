from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jitney.model.ops.base import DeltaInputs, Place
from jitney.model.state import State, StateSpec, live_mask
from support.backends import IMPLEMENTATIONS, make_ops, needs_native

# Sizes that leave a remainder after every vector width.
CHANNELS, TAPS, KEY_HEADS, HEADS, KEY, VALUE = 275, 4, 2, 6, 19, 83
SPEC = StateSpec((), (("conv", 2, (TAPS - 1, CHANNELS)), ("delta", 2, (HEADS, KEY, VALUE))))
TOKENS = 80
RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.normal(size=(CHANNELS, TAPS)).astype(np.float32)
SEQUENCE = jax.tree.map(
    np.float32,
    (
        RANDOM.normal(size=(TOKENS, CHANNELS)),
        DeltaInputs(
            *RANDOM.normal(size=(2, TOKENS, KEY_HEADS, KEY)),
            RANDOM.normal(size=(TOKENS, HEADS, VALUE)),
            -np.exp(RANDOM.normal(-2, 3, size=(TOKENS, HEADS))),  # from no decay to total loss
            RANDOM.uniform(size=(TOKENS, HEADS)),
        ),
    ),
)


def expected():
    x, inputs = jax.tree.map(np.float64, SEQUENCE)
    mixed = np.stack([np.convolve(x[:, c], FILTERS[c, ::-1])[:TOKENS] for c in range(CHANNELS)], axis=1)
    read = np.zeros_like(inputs.values)
    for head in range(HEADS):
        memory = np.zeros((KEY, VALUE))
        for t in range(TOKENS):
            query, key = (v[t, head % KEY_HEADS] for v in inputs[:2])
            query, key = query / np.sqrt(query @ query + 1e-6), key / np.sqrt(key @ key + 1e-6)
            memory *= np.exp(inputs.decay[t, head])
            memory += inputs.strength[t, head] * np.outer(key, inputs.values[t, head] - key @ memory)
            read[t, head] = query @ memory / np.sqrt(KEY)
    return mixed / (1 + np.exp(-mixed)), read


EXPECTED = expected()


@partial(jax.jit, static_argnums=0)
def step(ops, inputs, state, counts, layer=1):
    live = live_mask(counts, inputs[0].shape[1])
    mixed, state = ops.convolve(inputs[0], FILTERS, state, Place("conv", layer), live)
    read, state = ops.delta_rule(inputs[1], state, Place("delta", layer), live)
    return (mixed, read), state.advanced(counts)


def stale(ring):
    """Two rows in slot 1, the first of them idle, over memory that holds only NaN."""
    state = State.empty(SPEC, 2, 16, ring=ring)
    junk = {name: np.full(array.shape, np.nan, np.float32) for name, array in state.cache.recurrent.items()}
    return replace(state, cache=replace(state.cache, recurrent=junk), slots=np.array([1, 1], np.int32))


def feed(ops, state, start, count, width):
    """Feeds the second row, padded with other tokens, and checks what it gives."""
    inputs = jax.tree.map(lambda x: np.stack([x[:width], np.roll(x, -start, 0)[:width]]), SEQUENCE)
    state = replace(state, lengths=np.array([3, start], np.int32))
    outputs, state = step(ops, inputs, state, np.array([0, count], np.int32))
    for found, wanted in zip(outputs, EXPECTED, strict=True):
        np.testing.assert_allclose(np.asarray(found)[1, :count], wanted[start : start + count], rtol=0, atol=1e-5)
    return state


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_long_forwards_carry_state_and_leave_the_rest_alone(implementation):
    ops, state, start = make_ops(implementation), stale(ring=1), 0
    for count in (2, 0, 1, 69, 8):
        state, start = feed(ops, state, start, count, width=70), start + count
    for array in map(np.asarray, state.cache.recurrent.values()):
        assert np.isfinite(array[1, 1]).all()
        assert np.isnan(array[0]).all() and np.isnan(array[1, 0]).all()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_short_forwards_can_be_undone(implementation):
    ops, state = make_ops(implementation), stale(ring=5)
    for start, count in ((0, 4), (0, 2), (1, 4), (5, 4), (5, 0), (5, 3), (7, 4), (10, 1)):
        state = feed(ops, state, start, count, width=4)


@needs_native
@pytest.mark.parametrize(
    ("slots", "lengths", "layer", "message"),
    [
        ([0, 2], [0, 0], 0, "slot is out of range"),
        ([-1, 0], [0, 0], 0, "slot is out of range"),
        ([1, 1], [0, 0], 0, "same slot"),
        ([0, 1], [0, -1], 0, "length is negative"),
        ([0, 1], [0, 0], 2, "layer is out of range"),
    ],
)
def test_native_checks_its_indices(slots, lengths, layer, message):
    state = replace(stale(ring=1), slots=jnp.array(slots), lengths=jnp.array(lengths))
    inputs = jax.tree.map(lambda x: np.stack([x[:2], x[:2]]), SEQUENCE)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(step(make_ops("native"), inputs, state, np.array([2, 2], np.int32), layer))


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_a_convolution_without_an_activation(name):
    x, state, live = SEQUENCE[0][None, :5], State.empty(SPEC, 1, 16), np.ones((1, 5), bool)
    convolve = partial(make_ops(name).convolve, ring=Place("conv", 0), live=live, activation="identity")
    plain = np.stack([np.convolve(x[0, :, c], FILTERS[c, ::-1])[:5] for c in range(CHANNELS)], axis=1)
    np.testing.assert_allclose(jax.jit(convolve)(x, FILTERS, state)[0][0], plain, atol=2e-6)
