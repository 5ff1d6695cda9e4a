"""Fuses the arithmetic that follows a matrix product into it, so that layers need not spell that.

`x + linear(y)` and `silu(linear(y)) * z` are each one call of `Ops.linear`. A product waits as a `Pending` until it is
added to something, or until `evaluated` asks for it. Fused or not, the result has the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from jaxtyping import Array, Float

from jitney.model.ops.base import Activation

_EPILOGUE = ("activation", "times", "plus")  # in the order in which they apply


@dataclass(frozen=True)
class Pending:
    """An operation that has not been issued, and the keywords of its epilogue that it can still take."""

    issue: Callable[..., Array]
    takes: tuple[str, ...] = _EPILOGUE

    @cached_property
    def value(self) -> Float[Array, "B T ..."]:
        return self.issue()

    def then(self, keyword: str, argument: object) -> "Pending":
        return Pending(partial(self.issue, **{keyword: argument}), self.takes[self.takes.index(keyword) + 1 :])

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Pending) and "times" in other.takes:
            return other.then("times", self.value)
        factor = other.value if isinstance(other, Pending) else other
        return self.then("times", factor) if "times" in self.takes else self.value * factor

    def __add__(self, other: "Value") -> Float[Array, "B T ..."]:
        return self.then("plus", evaluated(other)).value

    __rmul__, __radd__ = __mul__, __add__


Value = Pending | Float[Array, "B T ..."]


def evaluated(x: Value) -> Float[Array, "B T ..."]:
    return x.value if isinstance(x, Pending) else x


def activated(x: Value, activation: Activation, alone: Callable[[Array, Activation], Array]) -> Value:
    """`alone` applies an activation where it cannot be fused."""
    if isinstance(x, Pending) and "activation" in x.takes:
        return x.then("activation", activation)
    return alone(evaluated(x), activation)


def unfused(
    y: Array,
    alone: Callable[[Array, Activation], Array],
    *,
    activation: Activation = "identity",
    times: Array | float | None = None,
    plus: Array | None = None,
) -> Array:
    """The epilogue of a product that has been issued without it."""
    y = y if activation == "identity" else alone(y, activation)
    # The activation keeps XLA from fusing the product with a later sum, which it does in some programs only.
    y = y if times is None else alone(y * times, "identity")
    return y if plus is None else y + plus
