"""The `xla` back end as a GPU gets it, with each layer's matrices apart and the layers spelled out, run on the CPU."""

import json
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jitney.decode.scoring import teacher_force
from jitney.engine.device import placement
from jitney.model.state import State
from jitney.model.weights.apart import Apart
from support.data import TINY_MODELS, tiny_folder
from support.pallas import sampled_unless_all
from support.programs import quick_jit
from support.sessions import tiny


class StandIn(placement.Placement):
    def _send(self, arrays):
        return arrays


@pytest.mark.parametrize("name", sampled_unless_all(TINY_MODELS, "gemma3", "qwen3moe"))
def test_tiny_models_match_transformers(name, monkeypatch):
    monkeypatch.setattr(placement, "LEAST_APART", 0)
    gpu, network = StandIn(SimpleNamespace(platform="gpu"), "xla", 1), tiny(name).network()
    weights = gpu.put(tiny(name).weights)
    leaves = jax.tree.leaves(weights, lambda node: isinstance(node, Apart))
    assert any(isinstance(leaf, Apart) for leaf in leaves) == (len(network.config.stacks) < network.config.layers)

    tokens = np.array([json.loads((tiny_folder(name) / "tokens.json").read_text())[:25]], np.int32)
    score = quick_jit(partial(teacher_force, network, gpu.ops("exact"), chunk=12))
    found, _ = score(weights, State.empty(network.state_spec, 1, 32), tokens)
    expected = np.load(tiny_folder(name) / "logprobs.npy")[np.arange(24), tokens[0, 1:]]
    np.testing.assert_allclose(found.logprobs[0], expected, rtol=0, atol=1e-4)
