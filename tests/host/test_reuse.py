"""Prefix reuse and checkpoints: every result equals a cold session's."""

import json
import random
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

import jitney
from jitney.engine.cache.footprint import session_bytes
from jitney.engine.cache.pages import NO_PAGE, Pages
from jitney.engine.device.runner import Runner
from support import cli
from support.backends import needs_native
from support.data import tiny_folder
from support.sessions import cache_of, ids, session_of, tiny
from support.speculation import blurred

pytestmark = needs_native
SETTINGS = {"max_tokens": 9, "temperature": 1.0, "seed": 5, "logprobs": True, "ignore_eos": True}


def checked(session, prompt, **settings):
    """A turn, after comparing it bit for bit with a cold session's."""
    turn = session.generate(prompt, **SETTINGS | settings)
    cold = jitney.Session(session.model, precision="exact").generate(prompt, **SETTINGS | settings)
    assert (turn.text, turn.tokens, turn.token_logprobs) == (cold.text, cold.tokens, cold.token_logprobs)
    assert cold.reused == 0
    return turn


def fail_after_running(patch, calls):
    run, left = Runner.run, iter(range(calls, -1, -1))

    def failing(*arguments, **options):
        result = run(*arguments, **options)
        if not next(left):
            raise jax.errors.JaxRuntimeError("INTERNAL: injected")
        return result

    patch.setattr(Runner, "run", failing)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_turns(architecture, seed, monkeypatch):
    rng, session, prompt, reply, reused = random.Random(seed), session_of(architecture), ids(30), [], 0
    for _ in range(40):
        action = rng.choice(["extend", "extend", "edit", "repeat", "shorten", "cancel", "stop", "fail", "forget"])
        fresh, settings = ids(rng.randint(1, 20), rng.randrange(1000)), {}
        if action == "extend":
            prompt = (prompt + reply + fresh)[:200]
        elif action == "edit":
            at = rng.randrange(len(prompt))
            prompt = [*prompt[:at], fresh[0], *prompt[at + 1 :]]
        elif action == "shorten":
            prompt = prompt[: rng.randint(1, len(prompt))]
        elif action == "cancel":
            settings = {"on_token": lambda token: token.id % 3 != 0, "max_tokens": 40}
        elif action == "stop":
            settings = {"stop": list("aeiou"), "max_tokens": 40}
        elif action == "forget":
            session.forget_prefix()
        elif action == "fail":
            with monkeypatch.context() as patch, pytest.raises(jitney.ComputeError, match="injected"):
                fail_after_running(patch, rng.randrange(2))
                session.generate(prompt + fresh, **SETTINGS)
        turn = checked(session, prompt, **settings)
        assert turn.reused == 0 or action not in ("fail", "forget")
        reply, reused = turn.tokens, reused + turn.reused
    assert reused > 200
    session.forget_prefix()
    assert cache_of(session).pages.used == cache_of(session).window_pages.used == 0


@pytest.mark.parametrize(("architecture", "shorter"), [("llama", 28), ("gemma3", 28), ("qwen35", 0)])
def test_a_full_hit_and_a_shorter_prompt(architecture, shorter):
    session = session_of(architecture)
    assert [checked(session, ids(30)[:length]).reused for length in (30, 30, 29)] == [0, 29, shorter]


def test_a_sliding_window_still_holds_its_prefix():
    session = session_of("gemma3")
    checked(session, ids(60))
    assert checked(session, ids(60)[:10] + ids(5, 1)).reused == 10


def long_gemma(dtype=None):
    model = tiny("gemma3", dtype)
    return replace(model, config=replace(model.config, context_length=2048))


def sliding_session(**options):
    return jitney.Session(long_gemma(), precision="exact", **options)


def test_sliding_layers_hold_only_their_windows_and_keep_their_bits():
    """The reference is one pass over a state in which every layer keeps every page."""
    session, prompt, held = sliding_session(), ids(900), []
    turn = session.generate(
        prompt, **SETTINGS | {"max_tokens": 120}, on_token=lambda _: held.append(cache_of(session).window_pages.used)
    )
    cache, spec, tokens = cache_of(session), session.model.network().state_spec, prompt + turn.tokens
    assert (cache.pages.capacity, cache.window_pages.capacity) == (64, 32) and max(held) <= 20
    assert sum(array.nbytes for array in jax.tree.leaves(cache.arrays)) == session_bytes(spec, 1020, 4)
    logits = session.forward(tokens).logits
    assert turn.token_logprobs == pytest.approx(
        special.log_softmax(logits, -1)[range(899, 1019), turn.tokens], abs=1e-5
    )
    scored = []
    sliding_session().score(tokens, on_logits=lambda _, row: scored.append(row))
    np.testing.assert_array_equal(scored, logits[:-1])
    assert sliding_session().score(tokens).token_logprobs[-120:].tolist() == turn.token_logprobs
    assert checked(session, prompt[:-20]).reused == 879  # from the window at the prompt's end, which had stayed


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen35", {}),
        pytest.param("gemma3", {"max_position_embeddings": 2500, "sliding_window": 300}, marks=pytest.mark.exhaustive),
    ],
)
def test_inspect_reports_what_a_session_allocates(architecture, changes, tmp_path):
    folder = shutil.copytree(tiny_folder(architecture) / "hf", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    session = jitney.Session(jitney.load(folder), precision="exact")
    whole, allocated = ids(session.context - 4), []
    for length in (len(whole) // 3, 2 * len(whole) // 3, len(whole)):
        session.generate(whole[:length], max_tokens=4, ignore_eos=True)
        cache = cache_of(session)
        arrays = cache.arrays, [sequence.checkpoints for sequence in cache._closed]
        allocated.append(sum(array.nbytes for array in jax.tree.leaves(arrays)))
    assert max(allocated) == cli.jitney("inspect", folder, "--json").json["memory"]["cache_exact"]


def test_a_prefix_whose_window_has_gone_is_computed_once_more_and_then_stays():
    session = sliding_session()
    assert [checked(session, ids(300) + ids(200, seed)).reused for seed in (1, 2, 3, 4)] == [0, 0, 300, 300]


@pytest.mark.exhaustive
def test_windows_slide_under_speculation_and_in_a_batch():
    prompts, options = [ids(300) + ids(40 * n, n) for n in range(5)], SETTINGS | {"max_tokens": 100, "batch_size": 4}
    drafting = sliding_session(draft=blurred(long_gemma("float32")), verify="coupled", spec="throughput_gate=0")
    for turns in zip(*(s.generate_many(prompts, n=2, **options) for s in (sliding_session(), drafting)), strict=True):
        assert turns[0].token_logprobs == turns[1].token_logprobs and turns[1].speculation.rejected
    alone = sliding_session().generate(prompts[-1], **SETTINGS | {"max_tokens": 100, "seed": turns[0].seed})
    assert alone.token_logprobs == turns[0].token_logprobs and turns[0].reused == len(prompts[-1]) - 1


def test_an_edited_reply_resumes_where_the_history_ended():
    session, question = session_of("qwen35"), [{"role": "user", "content": "Which way to the station?"}]
    history = session.model.tokenizer.encode_chat(question).history
    checked(session, question)
    edited = [*question, {"role": "assistant", "content": "Left."}, {"role": "user", "content": "Far?"}]
    assert [checked(session, messages).reused for messages in (question, edited)] == [history, history]


def test_a_checkpoint_over_rewritten_positions_is_dropped():
    session, other = session_of("qwen35"), [7, *ids(30)[1:]]
    assert [checked(session, prompt).reused for prompt in (ids(30), other, ids(30))] == [0, 0, 0]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_growing_conversation_prefills_only_its_new_tokens(architecture):
    session, prompt = session_of(architecture), []
    for index in range(10):
        turn = checked(session, prompt + ids(12, index))
        assert turn.reused == max(0, len(prompt) - 1)
        prompt += ids(12, index) + turn.tokens


def test_the_pool_grows_under_a_held_prefix():
    session = session_of()
    checked(session, ids(500))
    assert checked(session, ids(500) + ids(30, 1)).reused == 500
    assert cache_of(session).pages.capacity == 64


def test_running_out_of_pages_changes_nothing():
    pages = Pages()
    pages.grow(3)
    table = np.full(4, NO_PAGE)
    pages.fill(table[:2])
    with pytest.raises(jitney.ComputeError, match="2 are needed and 1 are free"):
        pages.fill(table)
    pages.fill(table[:3])
    assert table.tolist() == [0, 1, 2, NO_PAGE]
