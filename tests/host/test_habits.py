"""What users bring from other tools works, or is refused for its true cause."""

import multiprocessing
import os
import pickle
import warnings

import numpy as np
import pytest

import jitney
from jitney import JitneyError, Settings
from jitney.model.text.piecewise import TooManyTokens
from support.backends import needs_native
from support.data import TINY
from support.sessions import ids, session_of, tiny
from support.text import SPM_FOLDER


def test_other_tools_values():
    settings = Settings.checked(top_k=-1, max_tokens=-1, logprobs=5)
    assert (settings.top_k, settings.max_tokens, settings.top_logprobs) == (0, None, 5)
    assert Settings.checked(logprobs=True).top_logprobs == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"max_new_tokens": 5}, "here it is max_tokens"),
        ("a", {"do_sample": True}, "temperature above 0"),
        (["a", "b"], {}, "generate_many"),
        (np.ones((1, 3), int), {}, "generate_many"),
    ],
)
def test_other_tools_calls(prompt, options, message):
    with pytest.raises(JitneyError, match=message):
        session_of().generate(prompt, **options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_is_told_to_spawn():
    session, context = session_of(), multiprocessing.get_context("fork")
    session.generate(ids(3), max_tokens=1)
    heard, told = context.Pipe(duplex=False)
    verbs = [session_of, session.forget_prefix, lambda: session.generate([5]), lambda: session.score([5, 6])]

    def child():
        for verb in verbs:
            try:
                told.send(repr(verb()))
            except JitneyError as error:
                told.send(str(error))

    with warnings.catch_warnings(action="ignore"):  # JAX's own
        (process := context.Process(target=child)).start()
    try:
        assert all(heard.poll(60) and 'get_context("spawn")' in heard.recv() for _ in verbs)
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("source", ["model.gguf", "hf"])
def test_a_model_survives_pickling_and_a_session_says_that_it_cannot(source):
    session = jitney.Session(jitney.load(TINY / "llama" / source), precision="exact")
    messages = [{"role": "user", "content": "Hi"}]
    turn = session.generate(messages, max_tokens=4, logprobs=True)
    assert session.model.taps
    model, again = pickle.loads(pickle.dumps((session.model, turn)))
    found = jitney.Session(model, precision="exact").generate(messages, max_tokens=4, logprobs=True)
    assert (found.text, found.token_logprobs) == (again.text, again.token_logprobs)
    with pytest.raises(JitneyError, match="pass its model"):
        pickle.dumps(session)


def test_tokenizers_and_errors_survive_pickling():
    tokenizer = jitney.load_tokenizer(SPM_FOLDER)
    assert pickle.loads(pickle.dumps(tokenizer)).encode("Hello é") == tokenizer.encode("Hello é")
    error = pickle.loads(pickle.dumps(TooManyTokens("40", 3)))
    assert (type(error), error.count, str(error)) == (TooManyTokens, "40", str(TooManyTokens("40", 3)))


@needs_native
def test_float32_weights_serve_in_a_packed_model():
    session, dense = session_of(), tiny("llama", "float32")
    weights = dense.weights | {"output": {"kernel": 2 * dense.weights["output"]["kernel"]}}
    before = session.forward(ids(9)).logits
    session.set_weights(weights)
    np.testing.assert_allclose(session.forward(ids(9)).logits, 2 * before, atol=1e-4)
    with pytest.raises(JitneyError, match=r"is float32\[64, 384\], but .* packed, for which float32\[384, 64\] may"):
        session.set_weights(weights | {"output": {"kernel": weights["output"]["kernel"].T}})
