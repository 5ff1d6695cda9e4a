"""One contract for every architecture. A new tiny model joins it."""

import json

import jax
import numpy as np
import pytest

import jitney
from jitney.decode.loop import decode, prefill
from jitney.decode.scoring import teacher_force
from jitney.engine.generation.rows import rows_of
from jitney.model.architectures import ARCHITECTURES
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State
from jitney.spec import Draft, Drafter
from support.backends import needs_native
from support.data import TINY_MODELS, every_model, tiny_folder
from support.sessions import ids, session_of, tiny

SETTINGS = {"max_tokens": 24, "temperature": 1.0, "seed": 7, "logprobs": True, "ignore_eos": True}


class Scripted(Drafter):
    script: jax.Array

    def propose(self, request, state):
        return Draft(self.script[request.lengths[:, None] + np.arange(request.width)], request.depths), state


def test_every_architecture_has_a_tiny_model():
    assert {tiny(name).config.architecture for name in TINY_MODELS} == ARCHITECTURES.keys()


@needs_native
@pytest.mark.parametrize("architecture", every_model("llama", "gemma3", "qwen35", "qwen3moe"))
def test_every_way_of_decoding_gives_the_same_bits(architecture):
    tokens = json.loads((tiny_folder(architecture) / "tokens.json").read_text())
    reference = np.load(tiny_folder(architecture) / "logprobs.npy")[np.arange(95), tokens[1:]]

    # Longer than a prefill chunk.
    prompt, session = tokens + tokens[:60], session_of(architecture)
    cached = session.generate(prompt, **SETTINGS)
    whole = session_of(architecture).score(prompt + cached.tokens)
    np.testing.assert_allclose(whole.token_logprobs[:95], reference, atol=1e-4)
    assert cached.token_logprobs == whole.token_logprobs[-24:].tolist()

    reused = session.generate(prompt, **SETTINGS)
    with session_of(architecture).batch(4) as batch:
        jobs = [batch.submit(row, **SETTINGS) for row in (ids(9), prompt, ids(70, 1))]
        while batch:
            batch.step()
    assert reused.reused == len(prompt) - 1

    script = np.array(prompt + cached.tokens + [0] * 20, np.int32)
    script[::4] = 0
    speculating = session_of(architecture, draft=Scripted(script), verify="coupled", spec="throughput_gate=0")
    speculated = speculating.generate(prompt, **SETTINGS)
    assert speculated.speculation.accepted and speculated.speculation.rejected
    for turn in (reused, jobs[1].turn, speculated):
        assert (turn.tokens, turn.token_logprobs) == (cached.tokens, cached.token_logprobs)


@pytest.mark.parametrize("architecture", every_model("llama"))
def test_the_programs_lower_for_accelerators(architecture):
    model = tiny(architecture)
    network, ops = model.network(), XlaOps("fast", accelerator=True)
    state = jax.eval_shape(lambda: State.empty(network.state_spec, 2, 64, ops.cache_dtype))
    tokens, counts = np.zeros((2, 17), np.int32), np.ones(2, np.int32)
    rows = rows_of([jitney.Session(model).batch().submit([5])], 2, 64)
    for program, inputs in [(prefill, (tokens, counts)), (decode, (rows, np.int32(1))), (teacher_force, (tokens,))]:
        exported = jax.export.export(program, platforms=["cuda", "tpu"])(network, ops, model.weights, state, *inputs)
        text = exported.mlir_module()
        assert "stablehlo.dot_general" in text and "jitney_" not in text
