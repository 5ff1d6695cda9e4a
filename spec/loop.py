"""The speculative loop: draft, verify and roll back, in one `while_loop`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jitney.decode.branching import when
from jitney.decode.loop import predict
from jitney.decode.processors import Processors
from jitney.decode.room import Checked, check_room
from jitney.decode.rows import BURST, Emitted, Rows, extend
from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Ops
from jitney.model.state import State, live_mask
from jitney.spec.control import Control, Rules
from jitney.spec.drafter import Draft, Drafter, Request
from jitney.spec.model_drafter import STRIDE
from jitney.spec.rollback import rollback
from jitney.spec.settings import SpecSettings
from jitney.spec.verify import verifier_named
from jitney.spec.watching import WatchedNetwork, lagging


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Progress:
    """What a turn's bursts hand on to each other, besides the states."""

    rows: Rows
    control: Control
    rules: Rules
    draft_limit: Int[Array, ""]  # the longest text that the drafter can continue

    @staticmethod
    def start(rows: Rows, settings: SpecSettings, draft_limit: int = 2**30) -> "Progress":
        control = Control.start(settings, rows.lengths.shape)
        return Progress(rows, control, Rules.of(settings), jnp.int32(draft_limit))

    @property
    def room(self) -> Int[Array, "B"]:
        """How many drafts each row could use now. The budget's last token is always the target's own."""
        rows = self.rows
        room = (rows.limits - 1).clip(None, self.draft_limit + 1) - rows.lengths
        return room.clip(0) * ~(self.control.stopped | rows.done)

    @property
    def depths(self) -> Int[Array, "B"]:
        """As many of those as its controller wants."""
        return self.room.clip(0, self.control.depth) * self.control.drafting

    def behind(self, draft_lengths: Int[Array, "B"]) -> Bool[Array, "B"]:
        """The rows that want drafts from a model that has missed more of them than one step feeds."""
        return (self.depths > 0) & (self.rows.lengths - draft_lengths > STRIDE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Speculating:
    state: State
    draft_state: State | None
    progress: Progress
    burst: Emitted
    rounds: Int[Array, ""]


def ring_for(width: int) -> int:
    """The entries that a recurrent state needs so that a round of `width` drafts can be rolled back."""
    return width + 2


def _check(
    network: Any,
    ops: Any,
    weights: Any,
    state: State,
    draft_state: State | None,
    drafter: Any,
    progress: Progress,
    rounds: Int[Array, ""],
    *,
    width: int,
    **_: Any,
) -> None:
    check_room(state, progress.rows, rounds * (width + 1))


@partial(Checked, _check)
@partial(
    jax.jit,
    static_argnames=("network", "ops", "width", "verify", "processors", "top"),
    donate_argnames=("state", "draft_state"),
)
def speculate(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    draft_state: State | None,
    drafter: Drafter,
    progress: Progress,
    rounds: Int[Array, ""],
    *,
    width: int,
    verify: str = "rejection",
    processors: Processors = (),
    top: int = 0,
) -> tuple[tuple[Progress, Emitted, Int[Array, "B"] | None], State, State | None]:
    """Runs `rounds` rounds of up to `width` drafts. Donates both states, and also returns the draft's lengths.

    It ends sooner when every row is done, when another round might overfill the burst's record, or when a row wakes
    from a rest: the caller can then bring the draft model up to date by prefill, which is quicker than its own steps.
    Outside `jit`, rows that could outgrow their tokens or their pages are an error.
    """
    if not 0 <= width < BURST:
        raise JitneyError(f"width is {width}; a round has at most {BURST - 1} drafts")
    for held in (state, draft_state):
        if held is not None and any(ring.shape[2] < ring_for(width) for ring in held.cache.recurrent.values()):
            raise JitneyError(f"rolling back {width} drafts takes a recurrent state with ring={ring_for(width)}")
    verifier, watched = verifier_named(verify), network if isinstance(network, WatchedNetwork) else None
    if drafter.taps and not watched:
        raise JitneyError("a drafter with taps needs a session, which shows it the target's hidden states")

    def unfinished(carry: _Speculating) -> Bool[Array, ""]:
        going = (carry.rounds < rounds) & ~carry.progress.rows.done.all() & (carry.burst.counts.max() + width < BURST)
        if carry.draft_state is None:
            return going
        return going & ((carry.rounds == 0) | ~carry.progress.behind(carry.draft_state.lengths).any())

    def step(carry: _Speculating) -> _Speculating:
        rows, room, noise = carry.progress.rows, carry.progress.room.clip(0, width), verifier.draft_purpose
        forced = Draft(*rows.forced(width)) if rows.sampling.constraints else None
        if forced:
            room *= forced.counts == 0
        if watched:  # a text of one token has no hidden state yet
            room *= carry.state.lengths > 0
        depths, settings = jnp.minimum(carry.progress.depths, room), (rows.sampling, processors, noise)
        request = Request(rows.tokens, rows.lengths, depths, width, network.vocab_size, ops, *settings, room)
        request = replace(request, target=weights, least_logprob=carry.progress.rules.least_logprob)
        with jax.named_scope("draft"):
            draft, carry = propose(request, carry)
        proposed = draft.counts
        if forced:  # what a grammar forces is sure to be accepted
            draft = draft.unless(forced)
        if ops.skips_padding and (watched or carry.draft_state is not None):
            return judge(draft, proposed, carry)
        # A round without a draft gets a pass of its own, one token wide. Even padding that is skipped costs 4% of a
        # step, which matters to a drafter like lookup, whose rounds are mostly empty.
        some = draft.counts.any()
        carry = when(some, partial(judge, draft, proposed), carry)
        return when(~some, partial(judge, Draft(draft.tokens[:, :0], draft.counts), proposed), carry)

    def propose(request: Request, carry: _Speculating) -> tuple[Draft, _Speculating]:
        if not watched:
            draft, draft_state = _proposal(drafter, request, carry.draft_state)
            return draft, replace(carry, draft_state=draft_state)
        behind = lagging(carry.state)
        hidden = {tap: x[:, 0] for tap, x in watched.read(ops, behind, request.depths[:, None] > 0).items()}
        draft, own = _proposal(drafter, replace(request, hidden=hidden), behind)
        return draft, replace(carry, state=replace(carry.state, cache=(own or behind).cache))

    def judge(draft: Draft, proposed: Int[Array, "B"], carry: _Speculating) -> _Speculating:
        """`proposed` counts the drafter's own tokens, which alone its controller hears of."""
        progress, rows = carry.progress, carry.progress.rows
        target, state = predict(network, ops, weights, carry.state, rows, draft.tokens, draft.counts, processors)
        with jax.named_scope("verify"):
            verdict = verifier.judge(ops, draft, target.logprobs, rows.sampling.seeds, target.positions, target.live)

        accepted, drafts = verdict.num_accepted, jnp.pad(draft.tokens, ((0, 0), (0, 1)))
        tokens = jnp.where(live_mask(accepted, drafts.shape[1]), drafts, verdict.next_token[:, None])
        longer, burst = extend(rows, carry.burst, target.emit(ops, tokens, accepted + 1, top), processors)

        # Drafts after a stop token count neither way.
        emitted = longer.lengths - rows.lengths
        drafted = jnp.minimum(proposed, jnp.where(emitted <= accepted, emitted, draft.counts))
        kept = jnp.minimum(accepted, emitted)
        control = progress.control.updated(progress.rules, ~rows.done, drafted, kept, draft.copied)
        state, draft_state = rollback(state, carry.state.lengths + emitted), carry.draft_state
        if draft_state is not None:
            draft_state = rollback(draft_state, jnp.minimum(draft_state.lengths, state.lengths))
        return _Speculating(
            state, draft_state, replace(progress, rows=longer, control=control), burst, carry.rounds + 1
        )

    start = _Speculating(state, draft_state, progress, Emitted.empty(len(state.lengths), top), jnp.int32(0))
    end = jax.lax.while_loop(unfinished, step, start)
    draft_lengths = None if end.draft_state is None else end.draft_state.lengths
    return (end.progress, end.burst, draft_lengths), end.state, end.draft_state


def _proposal(drafter: Drafter, request: Request, state: State | None) -> tuple[Draft, State | None]:
    returned = drafter.propose(request, state)
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise JitneyError(f"a drafter returns a Draft and the state, not a {type(returned).__name__}")
    draft, state = returned
    shape = (len(request.lengths), request.width, request.vocabulary)
    for name, wanted in (("tokens", shape[:2]), ("counts", shape[:1]), ("logprobs", shape)):
        found = getattr(draft, name)
        if found is not None and jnp.shape(found) != wanted:
            raise JitneyError(f"a drafter returned {name} of shape {jnp.shape(found)}, not {wanted}")
    tokens, counts = (jnp.asarray(x, jnp.int32) for x in (draft.tokens, draft.counts))
    counts = counts.clip(0, request.room if drafter.paces_itself else request.depths)
    return Draft(tokens, counts, draft.logprobs, getattr(draft, "copied", None)), state
