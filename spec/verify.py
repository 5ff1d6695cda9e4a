"""The two verifiers. Each keeps a prefix of the draft and adds one token, so that the result follows the target."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jitney.decode.logprobs import pick
from jitney.decode.sampling import PURPOSES
from jitney.model.errors import JitneyError
from jitney.model.ops.base import Live, Ops
from jitney.model.ops.xla import XlaOps
from jitney.spec.drafter import Draft

# The purposes of random numbers. A position's noise for one is independent of its noise for another.
_TARGET, _DRAFT, _TEST = range(3)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdict:
    """The first `num_accepted` drafts stand, and `next_token` follows them."""

    num_accepted: Int[Array, "*B"]
    next_token: Int[Array, "*B"]


def verify_draft(
    key: PRNGKeyArray,
    draft_tokens: Int[ArrayLike, "K"],
    draft_logits: Float[ArrayLike, "K V"] | None,
    target_logits: Float[ArrayLike, "K+1 V"],
) -> Verdict:
    """Speculative sampling (Leviathan et al. 2023; Chen et al. 2023) of one row. Consumes `key`.

    The logits have already passed the sampling stages. `draft_logits` is None for a deterministic drafter.
    """
    tokens, target = jnp.asarray(draft_tokens), jnp.asarray(target_logits, jnp.float32)
    if tokens.ndim != 1 or (tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer)):
        raise JitneyError(f"draft_tokens must be a list of ids, not {tokens.dtype} of shape {tokens.shape}")
    depth = len(tokens)
    if target.ndim != 2 or len(target) != depth + 1 or not target.size:
        raise JitneyError(f"{depth} drafts need target_logits of shape ({depth + 1}, V), not {target.shape}")
    proposal = None if draft_logits is None else jnp.asarray(draft_logits, jnp.float32)
    if proposal is not None and proposal.shape != target[1:].shape:
        raise JitneyError(f"draft_logits must have shape {target[1:].shape}, not {proposal.shape}")
    return _verify_row(key, tokens.astype(jnp.int32), proposal, target)


@jax.jit
def _verify_row(
    key: PRNGKeyArray, tokens: Int[Array, "K"], proposal: Float[Array, "K V"] | None, target: Float[Array, "K+1 V"]
) -> Verdict:
    depth = len(tokens)
    logprobs = jax.nn.log_softmax(proposal)[None] if proposal is not None and depth else None
    draft = Draft(tokens[None], jnp.array([depth]), logprobs)
    seeds, positions = jax.random.bits(key, (1, 2), jnp.uint32), jnp.arange(depth + 1)[None]
    live = jnp.ones((1, depth + 1), bool)
    verdict = _rejection(XlaOps(), draft, jax.nn.log_softmax(target)[None], seeds, positions, live)
    return Verdict(verdict.num_accepted[0], verdict.next_token[0])


def _rejection(
    ops: Ops,
    draft: Draft,
    target_logprobs: Float[Array, "B K+1 V"],
    seeds: UInt32[Array, "B 2"],
    positions: Int[Array, "B K+1"],
    live: Live,
) -> Verdict:
    if not draft.tokens.size:
        return _coupled(ops, draft, target_logprobs, seeds, positions, live)  # both are then one plain draw
    tested, vocabulary = live[:, 1:], target_logprobs.shape[-1]
    wanted = pick(target_logprobs[:, :-1], draft.tokens)[..., None]
    offered = jnp.zeros_like(wanted) if draft.logprobs is None else pick(draft.logprobs, draft.tokens)[..., None]
    # The papers' test u < min(1, target / draft), as a draw between the weights max(0, draft - target), to reject, and
    # min(draft, target), to accept. So it leaves XLA no arithmetic whose bits could depend on the batch. A token
    # that the draft could not have drawn has neither weight, and a tie rejects.
    odds = jnp.concatenate([ops.excess(offered, wanted, tested), jnp.minimum(offered, wanted)], axis=-1)
    passed = ops.draw(odds, seeds, positions[:, :-1] * PURPOSES + _TEST, tested) == 1
    accepted = _leading(passed & tested & (draft.tokens >= 0) & (draft.tokens < vocabulary))

    counters, target = _at(positions, accepted) * PURPOSES + _TARGET, _at(target_logprobs, accepted)
    token = ops.draw(target, seeds, counters, live[:, :1])
    if draft.logprobs is None:
        proposal = jnp.where(jnp.arange(vocabulary) == _at(draft.tokens, accepted)[..., None], 0.0, -jnp.inf)
    else:
        proposal = _at(draft.logprobs, accepted)
    rejected = (accepted < draft.counts)[:, None]
    token = jnp.where(rejected, _resample(ops, target, proposal, token, seeds, counters, rejected), token)
    return Verdict(accepted, token[:, 0])


def _resample(
    ops: Ops,
    target: Float[Array, "B 1 V"],
    proposal: Float[Array, "B 1 V"],
    otherwise: Int[Array, "B 1"],
    seeds: UInt32[Array, "B 2"],
    counters: Int[Array, "B 1"],
    live: Live,
) -> Int[Array, "B 1"]:
    """A sample of max(0, target - proposal), or `otherwise` if that has no mass. A Gumbel draw needs no normalizing."""
    residual = ops.excess(target, proposal, live)
    token = ops.draw(residual, seeds, counters, live)
    return jnp.where(pick(residual, token) > -jnp.inf, token, otherwise)


def _coupled(
    ops: Ops,
    draft: Draft,
    target_logprobs: Float[Array, "B K+1 V"],
    seeds: UInt32[Array, "B 2"],
    positions: Int[Array, "B K+1"],
    live: Live,
) -> Verdict:
    """Keeps the drafts that equal plain decoding's own draws (Daliri et al. 2024)."""
    own = ops.draw(target_logprobs, seeds, positions * PURPOSES + _TARGET, live)
    accepted = _leading((own[:, :-1] == draft.tokens) & live[:, 1:])
    return Verdict(accepted, _at(own, accepted)[:, 0])


def _leading(passed: Bool[Array, "B K"]) -> Int[Array, "B"]:
    depth = passed.shape[1]
    return jnp.where(passed, depth, jnp.arange(depth, dtype=jnp.int32)).min(1, initial=depth)


def _at(values: Array, index: Int[Array, "B"]) -> Array:
    """Each row's entry `index`, or its last one, keeping the axis."""
    return jnp.take_along_axis(values, index.reshape(-1, *[1] * (values.ndim - 1)), axis=1, mode="clip")


@dataclass(frozen=True)
class Verifier:
    judge: Callable[[Ops, Draft, Array, Array, Array, Live], Verdict]
    draft_purpose: int  # of the noise with which drafts are to be drawn


VERIFIERS = {"rejection": Verifier(_rejection, _DRAFT), "coupled": Verifier(_coupled, _TARGET)}


def verifier_named(name: str) -> Verifier:
    if not isinstance(name, str) or name not in VERIFIERS:
        raise JitneyError(f"verify is {name!r}; the choices are {', '.join(VERIFIERS)}")
    return VERIFIERS[name]
