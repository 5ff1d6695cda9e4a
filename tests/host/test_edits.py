"""`forward`, `unembed`, and `edits=` in every verb. tests/model checks the taps' values against transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special

import jitney
from jitney import JitneyError
from jitney.engine.device import placement
from jitney.engine.device.runner import Runner
from support.backends import needs_native
from support.data import TINY
from support.sessions import compilations, ids, session_of, tiny

pytestmark = needs_native
PROMPT = ids(20)
SAMPLED = {"max_tokens": 12, "temperature": 1.0, "seed": 1, "logprobs": True, "ignore_eos": True}
LAST = "blocks.1.hook_resid_post"


def push(vector, start, x, position):
    return x + vector * (position >= start)


def steering(seed, layer=0, start=3):
    vector = np.random.default_rng(seed).standard_normal(64).astype(np.float32)
    return {f"blocks.{layer}.hook_resid_post": Partial(push, vector, start)}


def test_forward_gives_the_stored_logprobs_and_the_lens_ends_at_them():
    tokens, session = np.array(json.loads((TINY / "llama" / "tokens.json").read_text())), session_of()
    run = session.forward(tokens, capture=["blocks.*.hook_resid_post", "blocks.1.attn.hook_pattern"])
    np.testing.assert_allclose(special.log_softmax(run.logits, -1), np.load(TINY / "llama" / "logprobs.npy"), atol=1e-4)
    shapes = {name: value.shape for name, value in run.activations.items()}
    assert shapes == {"blocks.0.hook_resid_post": (96, 64), LAST: (96, 64), "blocks.1.attn.hook_pattern": (96, 4, 96)}
    np.testing.assert_array_equal(session.unembed(run.activations[LAST]), run.logits)
    np.testing.assert_array_equal(session.unembed(np.asarray(run.activations[LAST])[5]), run.logits[5])
    with pytest.raises(JitneyError, match=r"shape \[\.\.\., 64\], not \[96, 384\]"):
        session.unembed(run.logits)


def test_a_capture_sees_the_edit_and_neither_arrays_nor_layers_nor_lengths_compile():
    session, name = session_of(), "blocks.0.hook_resid_post"
    plain, edited = (session.forward(PROMPT, capture=name, edits=steering(0, start=start)) for start in (99, 3))
    vector = steering(0)[name].args[0] * (np.arange(20) >= 3)[:, None]
    np.testing.assert_array_equal(edited.activations[name], np.asarray(plain.activations[name]) + vector)
    session.generate(PROMPT, edits=steering(0), **SAMPLED), session.score(PROMPT, edits=steering(0))
    with compilations() as compiled:
        for seed, layer in ((1, 0), (2, 1)):
            session.forward(PROMPT[seed:], capture=LAST, edits=steering(seed, layer, seed))
            session.generate(PROMPT, edits=steering(seed, layer, seed), **SAMPLED)
            session.score(PROMPT, edits=steering(seed, layer, seed))
    assert compiled == []


def test_every_verb_applies_an_edit_alike_and_no_prefix_crosses_edits():
    session = session_of()
    turns = [
        session.generate(PROMPT, edits=edits, **SAMPLED) for edits in (None, steering(0), steering(0), steering(1), {})
    ]
    assert [turn.reused for turn in turns] == [0, 0, 19, 0, 0] and len({tuple(turn.tokens) for turn in turns}) == 3
    turn, tokens = turns[1], PROMPT + turns[1].tokens
    session.score(tokens)
    assert session.score(jitney.Span(tokens, 20), edits=steering(0)).token_logprobs.tolist() == turn.token_logprobs
    logits = session.forward(tokens, edits=steering(0)).logits
    assert turn.token_logprobs == pytest.approx(special.log_softmax(logits, -1)[range(19, 31), turn.tokens], abs=1e-5)
    assert "".join(session.stream(PROMPT, edits=steering(0), **SAMPLED)) == turn.text
    (many,) = session.generate_many([PROMPT], edits=steering(0), **SAMPLED)
    assert many.tokens == session.generate(PROMPT, edits=steering(0), **SAMPLED | {"seed": many.seed}).tokens


def test_an_array_that_is_changed_in_place_is_another_edit():
    session, edits = session_of(), steering(0)
    stream = session.stream(PROMPT, edits=edits, **SAMPLED)
    next(iter(edits.values())).args[0][:] = next(iter(steering(1).values())).args[0]
    assert "".join(stream) == session_of().generate(PROMPT, edits=steering(0), **SAMPLED).text
    turn = session.generate(PROMPT, edits=edits, **SAMPLED)
    assert (turn.reused, turn.tokens) == (0, session_of().generate(PROMPT, edits=steering(1), **SAMPLED).tokens)


@pytest.mark.exhaustive
def test_turns_with_other_edits_share_a_batch_and_a_draft_without_mixing():
    each = [steering(0), steering(0), None, steering(1), steering(0, layer=1)]
    alone = [session_of().generate(PROMPT, edits=edits, **SAMPLED).token_logprobs for edits in each]
    with session_of(draft=tiny(), verify="coupled", spec="throughput_gate=0").batch(4) as batch:
        jobs = [batch.submit(PROMPT, edits=edits, **SAMPLED) for edits in each]
        while batch:
            batch.step()
    assert [job.turn.token_logprobs for job in jobs] == alone
    assert [bool(job.turn.speculation.rejected) for job in jobs] == [True, True, False, True, True]


@pytest.mark.exhaustive
def test_an_edited_turn_and_a_forward_move_to_the_cpu(monkeypatch):
    def failing(method):
        def call(runner, program, *arguments, **options):
            if not runner.placement.is_host and program.__name__ in ("decode", "_forward"):
                raise MemoryError
            return method(runner, program, *arguments, **options)

        return call

    expected = session_of().generate(PROMPT, edits=steering(0), **SAMPLED), session_of().forward(PROMPT).logits
    monkeypatch.setattr(placement, "preferred_device", lambda: jax.local_devices()[1])
    for name in ("run", "call"):
        monkeypatch.setattr(Runner, name, failing(getattr(Runner, name)))
    turn = session_of().generate(PROMPT, edits=steering(0), **SAMPLED)
    assert turn.token_logprobs == expected[0].token_logprobs and "moved to the CPU" in turn.route.notices[-1]
    np.testing.assert_array_equal(session_of().forward(PROMPT).logits, expected[1])


@pytest.mark.parametrize("bound", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["partial", "closure"])
def test_grad_goes_through_an_edit_on_xla(bound):
    def logit(session, vector):
        edit = Partial(push, vector, 3) if bound else lambda x, position: push(vector, 3, x, position)
        return session.forward(PROMPT, edits={"blocks.0.hook_resid_post": edit}).logits[-1, 7]

    session, direction = session_of(backend="xla"), np.random.default_rng(0).standard_normal(64).astype(np.float32)
    gradient = jax.grad(lambda vector: logit(session, vector))(jnp.zeros(64))
    slope = (logit(session_of(), 1e-3 * direction) - logit(session_of(), -1e-3 * direction)) / 2e-3
    assert gradient @ direction == pytest.approx(slope, rel=0.01) and abs(slope) > 0.1
    with pytest.raises(JitneyError, match=r"only session.forward can be differentiated"):
        jax.grad(lambda vector: session.score(PROMPT, edits={LAST: Partial(push, vector, 3)}).logprob)(jnp.zeros(64))


def test_mistakes_are_named_before_anything_runs():
    session = session_of(context=20)
    with pytest.raises(JitneyError, match=r"nearest are blocks.1.hook_resid_post"):
        session.generate([5], edits={"blocks.1.resid_post": push})
    with pytest.raises(JitneyError, match=r"has 21 tokens; with a context of 20 it must have from 1 to 20$"):
        session.forward(ids(21))
    for edit in (lambda x: x, lambda x, position: x if position else 0 * x):
        with pytest.raises(JitneyError, match=rf"edit of {LAST} must be an f\(x, position\)"):
            session.forward(PROMPT, edits={LAST: edit})
    assert session.forward(PROMPT).tokens == PROMPT


def test_generate_and_score_capture_what_their_own_logprobs_came_from():
    session, edits = session_of(draft="lookup", verify="coupled"), steering(0)
    turn = session.generate(PROMPT, capture=LAST, edits=edits, **SAMPLED)
    scores = session.score(PROMPT + turn.tokens, capture=[LAST], edits=edits)
    np.testing.assert_array_equal(turn.activations[LAST], scores.activations[LAST], strict=True)
    logprobs = special.log_softmax(session.unembed(turn.activations[LAST]), -1)[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose(logprobs[np.arange(12), turn.tokens], turn.token_logprobs, atol=1e-5)
    assert session.score(PROMPT).activations is None
    with pytest.raises(JitneyError, match="no tap 'resid'"):
        session.generate(PROMPT, capture="resid", on_token=pytest.fail)
