"""Times a model's layers for a trace. A compiled forward has no seams to time, so the layers run again, one by one."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.engine.device.runner import Runner
from jitney.engine.trace import Trace
from jitney.model.config import LayerSpec
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Ops
from jitney.model.state import State


@partial(jax.jit, static_argnames=("network", "ops"), donate_argnames="state")
def _embed(
    network: Network, ops: Ops, weights: Weights, state: State, tokens: Int[Array, "B T"]
) -> tuple[Float[Array, "B T D"], State]:
    return network.embed(ops, weights, tokens, state), state


@partial(jax.jit, static_argnames=("network", "ops", "spec"), donate_argnames="state")
def _layer(
    network: Network, ops: Ops, weights: Weights, state: State, tokens: Array, x: Array, number: Array, spec: LayerSpec
) -> tuple[Float[Array, "B T D"], State]:
    return network.layer(ops, weights, tokens, x, state, number, spec)


def time_layers(runner: Runner, trace: Trace, prompt: list[int]) -> None:
    """Times each layer on the prompt's first chunk, and on the one token after it, in a sequence of its own."""
    chunk = prompt[:-1][: runner.placement.pass_tokens]
    # `keep` spares the prefixes that the session holds.
    sequence = runner.cache.open([], len(chunk) + 1, keep=runner.cache.sequences + 1)
    for phase, tokens in (("prefill", chunk), ("decode", [prompt[len(chunk)]])):
        if not tokens:
            continue
        ids = np.array([tokens], np.int32)
        x, _ = runner.run(_embed, [sequence], 1, ids, ahead=len(tokens))
        for number, spec in enumerate(runner.network.config.layer_specs):
            x, took = runner.run(_layer, [sequence], 1, ids, x, np.int32(number), spec=spec)
            trace.add(f"layer {number}", took.start, took.end, kind=spec.mixer.kind, phase=phase, tokens=len(tokens))
        runner.cache.extend(sequence, tokens)
    runner.cache.close(sequence, reusable=False)  # so that tracing changes nothing that a later turn reuses
