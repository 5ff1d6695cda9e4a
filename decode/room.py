"""Refuses a loop whose rows would outgrow their arrays. Compiled code cannot raise, so this runs before it."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jitney.decode.rows import BURST, Rows
from jitney.model.errors import JitneyError
from jitney.model.state import PAGE, State


def check_room(state: State, rows: Rows, most: Int[Array, ""] | int) -> None:
    """`most` is how many tokens the loop may give a row. Under a transformation there are no numbers to check."""
    if any(isinstance(x, jax.core.Tracer) for x in (rows.lengths, rows.limits, rows.done, most)):
        return
    reach = np.minimum(rows.limits, np.asarray(rows.lengths) + min(int(most), BURST))
    longest, positions = np.where(rows.done, 0, reach).max(initial=0), state.table.shape[1] * PAGE
    if longest > min(rows.tokens.shape[1], positions + 1):  # a row's last token takes no position
        raise JitneyError(
            f"a row may reach {longest} tokens, but rows.tokens holds {rows.tokens.shape[1]} and the state has pages "
            f"for {positions} positions: lower rows.limits, or make more room"
        )


class Checked:
    """A jitted function whose calls go through `check` first, while their state is not yet donated."""

    def __init__(self, check: Callable[..., None], program: Any) -> None:
        update_wrapper(self, program, updated=())
        self._check, self._program = check, program
        self.lower, self.trace = program.lower, program.trace  # `jax.export` looks for these without `__getattr__`

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._check(*arguments, **keywords)
        return self._program(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)
