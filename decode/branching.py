"""A branch that leaves its arrays in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

T = TypeVar("T")


def when(condition: Bool[Array, ""], change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds. It is a loop of one turn or none, because a `cond` would copy `value`."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, value: change(value), value)
