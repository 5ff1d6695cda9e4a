"""Drafts sampled from a head that reads the target's hidden states."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jitney.model.heads.head import DraftHead, HeadConfig
from jitney.model.network import Weights
from jitney.model.ops.base import Ops
from jitney.model.state import PoolSpec, State
from jitney.spec.chain import draft_chain
from jitney.spec.drafter import Draft, Drafter, Observation, Request


class HeadDrafter(Drafter):
    design: HeadConfig = struct.field(pytree_node=False)
    weights: Weights
    ids: Int[Array, "U"] | None = None  # the target's id for each of its outputs

    @property
    def taps(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.design.taps

    @property
    def pools(self) -> tuple[PoolSpec, ...]:  # type: ignore[override]
        return self.design.layer.state_spec.pools

    def placed(self, put: Callable[[Weights], Weights]) -> "HeadDrafter":
        return self.replace(weights=put(self.weights))

    def observe(self, seen: Observation, state: State) -> State:
        head = self._head(seen.ops, seen.target)
        features = head.features([seen.hidden[tap] for tap in self.taps], seen.live)
        return head.predict(features, seen.following, state, seen.live)[2]

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        head = self._head(request.ops, request.target)

        def advance(
            carry: tuple[Array, State], history: Int[Array, "B S"], lengths: Int[Array, "B"], wanted: Bool[Array, "B"]
        ) -> tuple[tuple[Array, State], Float[Array, "B U"], Bool[Array, "B"]]:
            last = jnp.take_along_axis(history, lengths[:, None] - 1, axis=1, mode="clip")
            logits, features, state = head.predict(carry[0], last, carry[1], wanted[:, None])
            return (features, state), logits[:, 0], wanted

        first = head.features([request.hidden[tap][:, None] for tap in self.taps], request.depths[:, None] > 0)
        draft, (_, state) = draft_chain(request, advance, (first, state), self.ids)  # type: ignore[arg-type]
        return draft, state

    def _head(self, ops: Ops, target: Weights) -> Any:
        borrowed = {"token_embd": target["token_embd"], "output": target.get("output", target["token_embd"])}
        module = DraftHead(self.design.layer, ops, design=self.design, parent=None)
        return module.bind({"params": borrowed | self.weights})
