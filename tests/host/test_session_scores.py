"""`Session.score`, the walk over logits, and training through `set_weights`."""

import jax
import numpy as np
import optax
import pytest
from scipy import special

import jitney
from jitney.decode.scoring import teacher_force
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State
from support.backends import BACKENDS
from support.sessions import compilations, ids, session_of, tiny


def test_scoring_takes_exactly_the_context():
    session = session_of(context=32)
    assert [len(session.score(ids(count)).token_logprobs) for count in (1, 2, 32)] == [0, 1, 31]
    for sequence, count in [([], 0), ("", 0), (ids(33), 33)]:
        with pytest.raises(jitney.JitneyError, match=f"has {count} tokens; with a context of 32"):
            session.score(sequence)


def test_bytes_are_not_taken_for_ids_nor_one_text_for_many():
    with pytest.raises(jitney.JitneyError, match="not bytes"):
        session_of().score(b"abc")
    with pytest.raises(jitney.JitneyError, match="not one text"):
        session_of().score_many("abc")


def test_every_token_of_text_is_scored():
    tokenizer = tiny().tokenizer
    scores = session_of().score("Hello there")
    assert scores.tokens == tokenizer.encode("Hello there", bos=False)
    assert scores.prefix_token == tokenizer.bos_id
    assert scores.logprob == session_of().score([tokenizer.bos_id, *scores.tokens]).logprob


def test_the_walk_hands_over_each_position_and_stops_when_told():
    session, tokens, seen = session_of(), ids(300), {}
    whole = session.score(tokens)

    def on_logits(index, logits):
        seen[index] = special.log_softmax(logits.astype(np.float64))[tokens[index]]
        return np.int32(index) < 150  # NumPy's False, as any test of the logits gives

    part = session.score(tokens, on_logits=on_logits)
    assert list(seen) == list(range(1, 151)) and part.tokens == tokens[1:151]
    np.testing.assert_allclose(list(seen.values()), whole.token_logprobs[:150], atol=1e-5)
    np.testing.assert_allclose(part.token_logprobs, whole.token_logprobs[:150], atol=1e-5)


@pytest.fixture(scope="module")
def trained():
    model, tokens = tiny(dtype="float32"), np.array([ids(24)])
    network, optimizer = model.network(), optax.sgd(0.1)

    def loss(weights):
        found, _ = teacher_force(network, XlaOps(), weights, State.empty(network.state_spec, 1, 24), tokens)
        return -found.logprobs.mean()

    updates, _ = optimizer.update(jax.jit(jax.grad(loss))(model.weights), optimizer.init(model.weights))
    return optax.apply_updates(model.weights, updates)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.exhaustive
def test_an_optax_step_changes_the_output_and_compiles_nothing(backend, trained):
    session = jitney.Session(tiny(dtype="float32"), precision="exact", backend=backend)
    turn, score = session.generate(ids(12), max_tokens=12), session.score(ids(24))
    with compilations() as compiled:
        session.set_weights(trained)
        after = session.generate(ids(12), max_tokens=12)
        assert after.reused == 0 and after.tokens != turn.tokens
        assert session.score(ids(24)).logprob > score.logprob + 1
    assert compiled == []


def test_a_different_tree_is_refused_by_name():
    model = tiny(dtype="float32")
    with pytest.raises(jitney.JitneyError, match=r"\['output_norm'\]\['scale'\] is float32\[3\], but .* float32\[64\]"):
        jitney.Session(model).set_weights(model.weights | {"output_norm": {"scale": np.ones(3, np.float32)}})


def test_a_text_far_past_the_context_is_refused_before_it_is_all_tokenized():
    with pytest.raises(jitney.JitneyError, match="has over 64 tokens; with a context of 32"):
        session_of(context=32).score("The ferry left. " * 10_000 + "\ud800")
