"""Drafts copied from wherever the text's end has occurred at the greatest length (after Oliaro et al. 2024)."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jitney.model.state import State
from jitney.spec.drafter import Draft, Drafter, Request
from jitney.spec.settings import LONGEST_MATCH, deepest_copy

REMEMBERED = 32768  # tokens of earlier turns
GAP = -1  # stands between turns, and where there is none yet


class SuffixLookup(Drafter):
    """Searches each row's own text and `earlier`. The longer the match, the deeper the draft.

    Rows whose match is shorter than `least_match` are left to `fallback`, if there is one.
    """

    earlier: Int[Array, "N"]
    least_match: Int[Array, ""]
    most: Int[Array, ""]  # copied tokens in a round
    fallback: Drafter | None = None
    paces_itself = True

    @property
    def taps(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.fallback.taps if self.fallback else ()

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        rows, own = len(request.lengths), request.tokens
        own = jnp.where(jnp.arange(own.shape[1]) < request.lengths[:, None], own, GAP)
        gaps = jnp.full((rows, LONGEST_MATCH), GAP)
        text = jnp.concatenate([gaps, jnp.broadcast_to(self.earlier, (rows, len(self.earlier))), gaps[:, :1], own], 1)
        size = text.shape[1] - LONGEST_MATCH

        # For each place where a continuation could start, how many of the tokens before it are the row's last ones.
        matching, matches = text[:, LONGEST_MATCH:] != GAP, jnp.zeros((rows, size), jnp.int32)
        for back in range(1, LONGEST_MATCH + 1):
            at = request.lengths[:, None] - back
            token = jnp.where(at >= 0, jnp.take_along_axis(own, at, axis=1, mode="clip"), GAP - 1)
            matching &= text[:, LONGEST_MATCH - back : LONGEST_MATCH - back + size] == token
            matches += matching
        match, start = jnp.divmod((matches * size + jnp.arange(size)).max(1), size)  # of equals, the latest

        places = LONGEST_MATCH + start[:, None] + jnp.arange(request.width)
        tokens = jnp.take_along_axis(text, places, axis=1, mode="fill", fill_value=GAP)
        depths = jnp.minimum(2 * match - 1, deepest_copy(match)).clip(0, self.most) * (match >= self.least_match)
        counts = jnp.minimum(jnp.cumprod(tokens != GAP, axis=1).sum(1), jnp.minimum(depths, request.room))  # type: ignore[arg-type]
        copied = Draft(tokens.clip(0), counts.astype(jnp.int32))
        if self.fallback is None:
            return copied, state
        left = replace(request, depths=request.depths * (counts == 0), room=request.room * (counts == 0))  # type: ignore[operator]
        asked, state = self.fallback.propose(left, state)
        most = left.room if self.fallback.paces_itself else left.depths
        return replace(asked, counts=asked.counts.clip(0, most), copied=counts > 0).unless(copied), state


class EarlierTurns:
    """The latest tokens of a session's finished turns, for `SuffixLookup.earlier`."""

    def __init__(self) -> None:
        self.tokens = np.full(REMEMBERED, GAP, np.int32)
        self._previous = np.zeros(0, np.int32)

    def add(self, turn: Sequence[int]) -> None:
        """What it shares with the turn before, such as a prompt or a chat's history, is not stored again."""
        tokens = np.array(turn, np.int32)
        both = min(len(tokens), len(self._previous))
        shared = int(np.cumprod(tokens[:both] == self._previous[:both]).sum())
        if shared < len(tokens):
            new = tokens[max(0, shared - LONGEST_MATCH) :]
            self.tokens = np.concatenate([self.tokens, [GAP], new], dtype=np.int32)[-REMEMBERED:]
        self._previous = tokens
