"""Whether a device gives the CPU's numbers, and the same bits every time."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
from devices.shapes import EVERY_TYPE, SHAPES, TINY, random_model, random_rows

import jitney

KINDS_OF_LAYER = ("gemma3", "qwen3moe", "qwen35")  # tiny models with windows, experts and a recurrent state
BATCH_SIZES = (1, 5, 64)
SHORT, NEW_TOKENS = 24, 8
TURN = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": True}

Distances = dict[str, float]  # the largest differences of a token's log-probability, in nats


def from_transformers(shape: str, where: dict[str, Any]) -> Distances:
    def distance(name: str) -> float:
        tokens = json.loads((TINY / name / "tokens.json").read_text())
        found = jitney.Session(jitney.load(TINY / name / "model.gguf"), **where).score(tokens).token_logprobs
        return _distance(found, np.load(TINY / name / "logprobs.npy")[np.arange(len(found)), tokens[1:]])

    return {"transformers": float(np.max([distance(name) for name in KINDS_OF_LAYER]))}


def from_the_cpu(shape: str, where: dict[str, Any]) -> Distances:
    model, prompt = _shallow_model(shape), _long_prompt(shape)
    expected = jitney.Session(model, device="cpu").score(prompt).token_logprobs
    return {
        precision: _distance(jitney.Session(model, precision=precision, **where).score(prompt).token_logprobs, expected)
        for precision in ("exact", "fast")
    }


def across_batches(shape: str, where: dict[str, Any]) -> Distances:
    """A row that is decoded among others, verified, or scored among others, against the same tokens scored alone."""
    model, prompt, others = _shallow_model(shape), _long_prompt(shape), random_rows(max(BATCH_SIZES), SHORT)[1:]
    session, speculating = (jitney.Session(model, precision="fast", draft=draft, **where) for draft in (None, "lookup"))
    # Whatever token comes first, lookup then has something to draft.
    looped = prompt[:4] * (len(prompt) // 4)
    turns = [(looped, speculating.generate(looped, logit_bias={prompt[0]: 100}, **TURN))]
    if not turns[0][1].speculation.drafted:
        raise RuntimeError("nothing was drafted, so nothing was verified")
    for rows in sorted(BATCH_SIZES, reverse=True):  # so that the cache has one size, and the prefills one program
        session.forget_prefix()
        turns.append((prompt, session.generate_many([prompt, *others][:rows], batch_size=rows, **TURN)[0]))
    spans = [jitney.Span(context + turn.tokens, len(context)) for context, turn in turns]
    session.forget_prefix()
    together = session.score_many([*spans, *others], batch_size=max(BATCH_SIZES))
    distances = []
    for span, (_, turn), scores in zip(spans, turns, together, strict=False):
        session.forget_prefix()
        alone = session.score(span).token_logprobs
        distances += [_distance(turn.token_logprobs, alone), _distance(scores.token_logprobs, alone)]
    return {"batches": float(np.max(distances))}


def digest(shape: str, where: dict[str, Any]) -> str:
    """Of a turn and its scores, which every process should repeat."""
    session, prompt = jitney.Session(_shallow_model(shape), precision="fast", **where), _long_prompt(shape)
    turn = session.generate(prompt, **TURN)
    scores = session.score(prompt + turn.tokens).token_logprobs
    return hashlib.sha256(np.concatenate([turn.token_logprobs, scores]).tobytes()).hexdigest()


def _shallow_model(shape: str) -> jitney.Model:
    """Two layers are quick on a CPU, and take the same kernels as all of them would."""
    config = SHAPES[shape]
    shallow = replace(config, layer_specs=config.layer_specs[:2], vocab_size=min(config.vocab_size, 2**15))
    return random_model(shallow, EVERY_TYPE)


def _long_prompt(shape: str) -> list[int]:
    """On a device it spans several of attention's blocks, and goes round the kernels' rings of buffers."""
    return random_rows(1, 140 if shape == "tiny" else 1100)[0]


def _distance(found: Any, expected: Any) -> float:
    return float(np.abs(np.asarray(found, np.float64) - expected).max())
