"""What the rows' grammars allow next. Grammars are parsed on the host, which the loops ask through callbacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Int, UInt32

from jitney.model.ops.base import Live

MOST_FORCED = 15  # with the token before them, one pass takes 16
RECENT = MOST_FORCED + 1  # a row gains no more in one pass, so these tell the host all that it has not seen

# A grammar's handle, a row's length, and the RECENT tokens before that length.
Queries = Int[np.ndarray, "N 2+RECENT"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Constraints:
    """`allowed` answers with a bit for each token, and `forced` with the tokens that must follow, padded with -1."""

    handles: Int[Array, "B"]  # 0 for a row without a grammar
    allowed: Callable[[Queries, int], UInt32[np.ndarray, "N words"]] = field(metadata={"static": True})
    forced: Callable[[Queries, int], Int[np.ndarray, "N K"]] = field(metadata={"static": True})
    # Whether the loop runs in the host's own memory. A callback that needs no copies takes an eighth of the time.
    on_host: bool = field(metadata={"static": True})

    def mask(
        self, history: Int[Array, "B S"], lengths: Int[Array, "B T"], live: Live, vocabulary: int
    ) -> Bool[Array, "B T V"]:
        """Which tokens may follow `history[:length]`."""
        words = self._ask(self.allowed, history, lengths, live, -(-vocabulary // 32), jnp.uint32)
        bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return bits.reshape(*lengths.shape, -1)[..., :vocabulary] == 1

    def forced_tokens(
        self, history: Int[Array, "B S"], lengths: Int[Array, "B"], live: Bool[Array, "B"], width: int
    ) -> Int[Array, "B K"]:
        return self._ask(self.forced, history, lengths[:, None], live[:, None], width, jnp.int32)[:, 0]

    def _ask(
        self, host: Callable[..., np.ndarray], history: Array, lengths: Array, live: Live, size: int, dtype: type
    ) -> Array:
        places = (lengths[..., None] + jnp.arange(-RECENT, 0)).clip(0)
        recent = jnp.take_along_axis(history[:, None], places, axis=2, mode="clip")
        handles = jnp.where(live, self.handles[:, None], 0)
        # One argument, since each costs a transfer.
        queries = jnp.concatenate([handles[..., None], lengths[..., None], recent], -1).reshape(lengths.size, -1)
        answers = jax.ShapeDtypeStruct((lengths.size, size), dtype)

        def answer(queries: Any) -> np.ndarray:
            return host(np.asarray(queries), size)

        def answer_in_place(_: Any, out: Any, queries: Any) -> None:
            np.asarray(out)[...] = answer(queries)

        call = (
            buffer_callback(answer_in_place, answers) if self.on_host else partial(jax.pure_callback, answer, answers)
        )
        return call(queries).reshape(*lengths.shape, size)
