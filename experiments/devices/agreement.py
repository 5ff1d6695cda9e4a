"""Whether a device gives the CPU's numbers, and the same bits every time."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
from devices.shapes import SHAPES, TINY, random_model, random_rows

import jitney

KINDS_OF_LAYER = ("gemma3", "qwen3moe", "qwen35")  # tiny models with windows, experts and a recurrent state
BATCH_SIZES = (1, 5, 64)
PROMPT, NEW_TOKENS = 24, 8
TURN = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": True}


def shallow_model(shape: str) -> jitney.Model:
    """Two layers are quick on a CPU, and take the same kernels as all of them would."""
    config = SHAPES[shape]
    return random_model(
        replace(config, layer_specs=config.layer_specs[:2], vocab_size=min(config.vocab_size, 2**15)), "Q4_K_M"
    )


def agreement(shape: str, where: dict[str, Any]) -> dict[str, Any]:
    """The largest differences of a token's log-probability, in nats, and the `digest`."""
    model, (tokens,) = shallow_model(shape), random_rows(1, PROMPT + NEW_TOKENS)
    expected, found = jitney.Session(model, device="cpu").score(tokens).token_logprobs, {}
    exact, fast = (jitney.Session(model, precision=precision, **where) for precision in ("exact", "fast"))
    for precision, session in (("exact", exact), ("fast", fast)):
        found[precision] = _distance(session.score(tokens).token_logprobs, expected)
    found["transformers"] = max(_from_transformers(name, where) for name in KINDS_OF_LAYER)
    found["batches"] = _across_batches(fast, jitney.Session(model, precision="fast", draft="lookup", **where))
    return found | {"digest": _digest(fast)}


def digest(shape: str, where: dict[str, Any]) -> str:
    """Of a turn and its scores, which every process should repeat."""
    return _digest(jitney.Session(shallow_model(shape), precision="fast", **where))


def _digest(session: jitney.Session) -> str:
    (prompt,) = random_rows(1, PROMPT)
    session.forget_prefix()
    turn = session.generate(prompt, **TURN)
    scores = session.score(prompt + turn.tokens).token_logprobs
    return hashlib.sha256(np.concatenate([turn.token_logprobs, scores]).tobytes()).hexdigest()


def _from_transformers(name: str, where: dict[str, Any]) -> float:
    tokens = json.loads((TINY / name / "tokens.json").read_text())
    found = jitney.Session(jitney.load(TINY / name / "model.gguf"), **where).score(tokens).token_logprobs
    return _distance(found, np.load(TINY / name / "logprobs.npy")[np.arange(len(found)), tokens[1:]])


def _across_batches(session: jitney.Session, speculating: jitney.Session) -> float:
    """A row that is decoded among others, verified, or scored among others, against the same tokens scored alone."""
    prompts = random_rows(max(BATCH_SIZES), PROMPT)
    # Whatever token comes first, lookup then has something to draft.
    turns = [(prompts[0][:4] * 6, speculating.generate(prompts[0][:4] * 6, logit_bias={prompts[0][0]: 100}, **TURN))]
    if not turns[0][1].speculation.drafted:
        raise RuntimeError("nothing was drafted, so nothing was verified")
    for rows in BATCH_SIZES:
        session.forget_prefix()
        turns.append((prompts[0], session.generate_many(prompts[:rows], batch_size=rows, **TURN)[0]))
    spans = [jitney.Span(prompt + turn.tokens, len(prompt)) for prompt, turn in turns]
    session.forget_prefix()
    together = session.score_many([*spans, *prompts], batch_size=len(prompts))
    distances = []
    for span, (_, turn), scores in zip(spans, turns, together, strict=False):
        session.forget_prefix()
        alone = session.score(span).token_logprobs
        distances += [_distance(turn.token_logprobs, alone), _distance(scores.token_logprobs, alone)]
    return max(distances)


def _distance(found: Any, expected: Any) -> float:
    return float(np.abs(np.asarray(found, np.float64) - expected).max())
