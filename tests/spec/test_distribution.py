"""The joint distribution of three tokens from the compiled loop, against the target's, enumerated in NumPy."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jitney.decode.loop import prefill
from jitney.decode.rows import Rows
from jitney.decode.sampling import Sampling
from jitney.model.heads.head import HeadConfig, initial_weights
from jitney.model.ops.base import Truncation
from jitney.model.ops.library import library
from jitney.model.state import State
from jitney.spec import ModelDrafter, Progress, PromptLookup, SpecSettings, speculate, verify
from jitney.spec.head_drafter import HeadDrafter
from jitney.spec.suffix import SuffixLookup
from jitney.spec.watching import DRAFTER, WatchedNetwork
from support.backends import make_ops
from support.speculation import blurred, resized, tiny

V, ROWS, CAPACITY = 5, 3000, 32
PROMPT = [0, 1, 2, 0, 2, 3, 4, 1, 3, 0, 3, 2, 4, 4, 2, 1, 1, 0, 1]  # most pairs occur, so lookup usually has a draft
TEMPERATURE, TOP_K, TOP_P, PENALTY, LAST_N = 2.5, 4, 0.85, 1.8, 2
OPS = make_ops("native" if library() else "xla")


def target():
    return resized(tiny(), V)


def stages(logits, history):
    recent = list(set(history[-LAST_N:]))
    logits = logits.astype(np.float64)
    logits[recent] = np.where(logits[recent] > 0, logits[recent] / PENALTY, logits[recent] * PENALTY)
    order = np.argsort(-logits)[:TOP_K]
    shares = np.exp(logits[order] / TEMPERATURE)
    shares /= shares.sum()
    probabilities = np.zeros(V)
    probabilities[order] = shares * (np.cumsum(shares) - shares < TOP_P)
    return probabilities / probabilities.sum()


@cache
def exact_joint():
    model, pairs = target(), list(itertools.product(range(V), repeat=2))
    network, texts = model.network(), np.array([[*PROMPT, *pair] for pair in pairs], np.int32)

    def logits(weights):
        hidden, _ = network.forward(OPS, weights, texts, State.empty(network.state_spec, *texts.shape))
        return network.logits(OPS, weights, hidden)

    joint = np.zeros((V, V, V))
    for (a, b), text, found in zip(pairs, texts.tolist(), np.asarray(jax.jit(logits)(model.weights)), strict=True):
        joint[a, b] = stages(found[-3], text[:-2])[a] * stages(found[-2], text[:-1])[b] * stages(found[-1], text)
    return joint.ravel()


def prefilled(network, weights):
    """Every row reads the prompt's first page from one copy, and has its second page to itself."""
    column = partial(np.full, ROWS, dtype=np.int32)
    state = State.empty(network.state_spec, ROWS, CAPACITY)
    state = State(state.cache, state.table.at[:, 0].set(0), state.slots, state.lengths)
    first = State(state.cache, state.table[:1], state.slots[:1], state.lengths[:1])
    first = prefill(network, OPS, weights, first, np.array([PROMPT[:16]]), np.array([16]))
    state = State(first.cache, state.table, state.slots, column(16))
    return prefill(network, OPS, weights, state, np.tile(PROMPT[16:-1], (ROWS, 1)), column(len(PROMPT) - 17))


def drafter_of(name):
    """A draft model's state, and the drafter."""
    if name in ("lookup", "suffix"):
        return None, PromptLookup() if name == "lookup" else SuffixLookup(np.array([-1, 1, 0, 3, 3]), 1, 2)
    if name == "copying":  # with a head: a draft model that falls behind would end the loop early
        return None, SuffixLookup(np.array([-1]), 2, 2, drafter_of("mtp")[1])
    if name in ("mtp", "eagle3"):
        config, eagle = target().config, name == "eagle3"
        taps = ("blocks.0.hook_resid_pre", "blocks.1.hook_resid_pre") if eagle else ("ln_final.hook_normalized",)
        design = HeadConfig(HeadConfig.layer_of(config, eagle), taps, config.width, V - eagle, eagle)
        weights = jax.jit(initial_weights, static_argnums=0)(design, jax.random.key(0))
        return None, HeadDrafter(design, weights, np.array([0, 1, 3, 4]) if eagle else None)
    draft, ids = blurred(target(), 0.5), None
    weights = draft.weights
    if name == "trimmed":
        ids = np.array([0, 2, 3, 4])
        weights = weights | {"output": {"kernel": weights["output"]["kernel"][ids]}}
    return prefilled(draft.network(), draft.weights), ModelDrafter(draft.network(), weights, ids)


def sample(drafter, verifier, processors=(), **settings):
    model, tokens = target(), np.zeros((ROWS, CAPACITY), np.int32)
    tokens[:, : len(PROMPT)] = PROMPT
    whole, real = partial(np.full, ROWS, dtype=np.int32), partial(np.full, ROWS, dtype=np.float32)
    truncation = Truncation(real(TEMPERATURE), whole(TOP_K), real(TOP_P), real(0))
    seeds = np.random.default_rng(0).integers(0, 2**32, (ROWS, 2), np.uint32)
    sampling = Sampling(truncation, real(PENALTY), whole(LAST_N), seeds)
    rows = Rows(tokens, whole(len(PROMPT)), whole(len(PROMPT) + 4), whole(-1)[:, None], whole(0) > 0, sampling)
    network, weights, (draft_state, proposer) = model.network(), model.weights, drafter_of(drafter)
    if proposer.taps:
        head = getattr(proposer, "fallback", proposer)
        network, weights = WatchedNetwork.of(network, head), weights | {DRAFTER: head}
    progress = Progress.start(rows, SpecSettings(max_draft=2, **settings))
    inputs = prefilled(network, weights), draft_state, proposer, progress, 3
    options = {"width": 2, "verify": verifier, "processors": processors}
    (progress, burst, _), *_ = speculate(network, OPS, weights, *inputs, **options)
    assert 0.1 < progress.control.accepted.sum() / progress.control.drafted.sum() < 0.9
    assert progress.control.drafted.mean() > 1
    return np.bincount(np.ravel_multi_index(np.asarray(burst.tokens[:, :3]).T, (V, V, V)), minlength=V**3)


def p_value(counts):
    expected = exact_joint() * ROWS
    assert not counts[expected == 0].any()
    assert expected[expected > 0].min() > 5 and 20 < np.count_nonzero(expected) < TOP_K**3
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize("verifier", ["rejection", "coupled"])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_three_tokens_follow_the_target(drafter, verifier):
    assert p_value(sample(drafter, verifier)) > 0.01


def test_so_do_they_when_confidence_ends_some_chains():
    counts = sample("model", "rejection", min_confidence=0.6)
    assert p_value(counts) > 0.01 and (counts != sample("model", "rejection")).any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("drafter", ["suffix", "copying", "trimmed", "mtp", "eagle3"])
def test_so_do_they_with_every_other_drafter(drafter):
    assert p_value(sample(drafter, "rejection")) > 0.01


def argmax_of_residual(ops, target, proposal, otherwise, seeds, counters, live):
    return jnp.argmax(ops.excess(target, proposal, live), axis=-1)


def sample_of_target(ops, target, proposal, otherwise, seeds, counters, live):
    return otherwise


@pytest.mark.parametrize(("drafter", "fault"), [("lookup", argmax_of_residual), ("model", sample_of_target)])
def test_the_fit_detects_a_wrong_residual(drafter, fault, monkeypatch):
    monkeypatch.setattr(verify, "_resample", fault)
    # A processor of its own keeps the faulty program apart from the others in JAX's cache.
    assert p_value(sample(drafter, "rejection", (lambda logits, tokens, length: logits,))) < 1e-9
