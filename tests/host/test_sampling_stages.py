"""Logit bias, the presence and frequency penalties, and processors that keep state."""

from dataclasses import asdict

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jitney
from jitney import JitneyError, Settings
from support.backends import BACKENDS, needs_native
from support.sessions import compilations, ids, session_of, tiny

PROMPT = ids(20)
SAMPLED = {"max_tokens": 40, "temperature": 1.0, "seed": 3, "logprobs": True, "ignore_eos": True}
BIAS = {PROMPT[-1]: 9.0, 17: 8.5, 40: -np.inf}
STAGES = {"logit_bias": BIAS, "repeat_penalty": 1.2, "presence_penalty": 0.7, "frequency_penalty": 0.3}


@pytest.mark.parametrize("backend", BACKENDS)
def test_bias_and_penalties_follow_their_formula_and_are_data(backend):
    session, found = session_of(backend=backend), []
    session.generate(PROMPT, **SAMPLED)
    with compilations() as compiled:
        turn = session.generate(PROMPT, **SAMPLED, **STAGES)
    assert compiled == [] and turn.tokens.count(17) > 2
    tokens = PROMPT + turn.tokens
    session.score(jitney.Span(tokens, len(PROMPT)), on_logits=lambda _, logits: found.append(logits))
    for at, logits in enumerate(np.array(found, np.float64)):
        logits[list(BIAS)] += list(BIAS.values())
        seen = list(set(tokens[: len(PROMPT) + at]))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.2, logits[seen] * 1.2)
        counts = np.bincount(np.array(turn.tokens[:at], int), minlength=len(logits))
        logits -= 0.7 * (counts > 0) + 0.3 * counts
        assert turn.sampling_logprobs[at] == pytest.approx(special.log_softmax(logits)[turn.tokens[at]], abs=1e-4)


@needs_native
def test_they_have_the_same_bits_in_a_batch_and_under_speculation():
    alone = session_of().generate(PROMPT, **SAMPLED, **STAGES)
    with session_of().batch(4) as batch:
        free, job = batch.submit(PROMPT, **SAMPLED), batch.submit(PROMPT, **SAMPLED, **STAGES)
        while batch:
            batch.step()
    drafted = session_of(draft="lookup", verify="coupled", spec="throughput_gate=0").generate(
        PROMPT, **SAMPLED, **STAGES
    )
    assert drafted.speculation.accepted and drafted.speculation.rejected
    for turn in (job.turn, drafted):
        assert (turn.tokens, turn.sampling_logprobs) == (alone.tokens, alone.sampling_logprobs)
    assert free.turn.sampling_logprobs == session_of().generate(PROMPT, **SAMPLED).sampling_logprobs


def test_settings_survive_a_round_trip_and_minus_one_is_a_fresh_seed():
    settings = Settings.checked(logit_bias={"7": 1}, json_schema={"type": "null"}, temperature=1, seed=-1)
    assert Settings.checked(**asdict(settings)) == settings and settings.logit_bias == ((7, 1.0),)
    assert len({settings, *(Settings.checked(temperature=1, seed=-1) for _ in range(3))}) == 4 and settings.seed >= 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logit_bias": {384: 1}}, "id in logit_bias is 384"),
        ({"logit_bias": {"the": 1}}, "id in logit_bias is 'the'"),
        ({"logit_bias": {7: np.nan}}, "logit_bias of token 7"),
        ({"logit_bias": {7: 1, "7": 2}}, "token 7 twice"),
        ({"logit_bias": [1.0, 2.0]}, "maps token ids"),
        ({"presence_penalty": "1"}, "presence_penalty"),
        ({"processors": lambda ids, scores: scores}, r"must be an f\(logits, tokens, length\)"),
    ],
)
def test_bad_values_are_named(settings, message):
    with pytest.raises(JitneyError, match=message):
        session_of().generate(PROMPT, **settings)


class CountFromTheStart(jitney.StatefulProcessor):
    def __call__(self, logits, tokens, length, prompt_length):
        return logits.at[100 + length - prompt_length].add(1e3 * (length - prompt_length < 3))


class RunningSum(jitney.StatefulProcessor):
    """Allows the unused tokens whose ids agree with a running sum modulo 3, and one that the other has raised."""

    def start(self, prompt):
        return {"sum": prompt.sum(), "used": np.zeros(384, bool)}

    def update(self, state, token):
        return {"sum": state["sum"] + token + 1, "used": state["used"].at[token].set(True)}

    def __call__(self, logits, tokens, length, state):
        wrong = (jnp.arange(384) % 3 != state["sum"] % 3) | state["used"]
        return jnp.where(wrong & (logits < 500), -jnp.inf, logits)


PROCESSORS = [CountFromTheStart(), RunningSum()]


@needs_native
@pytest.mark.parametrize("draft", [None, pytest.param("qwen3", marks=pytest.mark.exhaustive)])
def test_processors_learn_where_the_prompt_ends_and_keep_state(draft):
    session = session_of(draft=draft and tiny(draft), spec=draft and "throughput_gate=0,min_yield=0")
    prompts = [ids(length, length) for length in (1, 9, 30)]
    turns = session.generate_many(prompts, batch_size=2, processors=PROCESSORS, **SAMPLED | {"max_tokens": 90})
    for prompt, turn in zip(prompts, turns, strict=True):
        assert turn.tokens[:3] == [100, 101, 102] and len(set(turn.tokens)) == 90
        sums = sum(prompt) + np.cumsum(np.array(turn.tokens) + 1)
        assert (np.array(turn.tokens[3:]) % 3 == sums[2:-1] % 3).all()
        assert not draft or (turn.speculation.accepted and turn.speculation.rejected)
