"""The modules that hold weights, and what every layer is told."""

from dataclasses import dataclass, replace
from typing import Any

from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from jitney.model.config import Config, LayerKind
from jitney.model.ops.base import Live, Ops
from jitney.model.state import State

Hidden = Float[Array, "B T D"]


@dataclass(frozen=True)
class Step:
    """One forward, as a layer sees it."""

    config: Config
    ops: Ops
    live: Live
    index: Int[Array, ""] | int = 0  # among the layers that keep the same kind of state
    window: Int[Array, ""] | int = 0
    rotation: Float[Array, "B T 2 R"] | None = None
    output_wanted: Bool[Array, ""] | bool = True  # false in the last layer of a prefill, which only its state outlives

    def past_state(self) -> "Step":
        """The step for what a layer computes after it has written its state."""
        return self if self.output_wanted is True else replace(self, live=self.live & self.output_wanted)


class Weighted(nn.Module):
    def weight(self, name: str) -> Any:
        """None if absent. `param` would reject a packed shape; the loader has checked names and shapes."""
        return self.get_variable("params", name)


class Linear(Weighted):
    def __call__(self, step: Step, x: Float[Array, "B T ... K"], **epilogue: Any) -> Float[Array, "B T ... N"]:
        """`epilogue` is `Ops.linear`'s `activation`, `times`, `plus` and `experts`."""
        return step.ops.linear(x, self.weight("kernel"), step.live, bias=self.weight("bias"), **epilogue)


class Norm(Weighted):
    def __call__(self, step: Step, x: Float[Array, "B T ... C"]) -> Float[Array, "B T ... C"]:
        config, scale, bias = step.config, self.weight("scale"), self.weight("bias")
        return step.ops.norm(x, scale, step.live, epsilon=config.epsilon, bias=bias, centre=config.centred_norms)


class Block(nn.Module):
    """One layer. Its children are named as GGUF names their tensors.

    Attention and the like are functions that add children to the block that calls them, which keeps those names flat.
    """

    kind: LayerKind

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Hidden, State]:
        raise NotImplementedError


def split_heads(x: Float[Array, "B T HC"], size: int) -> Float[Array, "B T H C"]:
    return x.reshape(*x.shape[:2], -1, size)


def join_heads(x: Float[Array, "B T H C"]) -> Float[Array, "B T HC"]:
    return x.reshape(*x.shape[:2], -1)
