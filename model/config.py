"""A model's configuration: the same whichever kind of file it came from."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from jaxtyping import Array, Float, Int

from jitney.model.ops.fusion import Value
from jitney.model.rope import Rope
from jitney.model.state import State, StateSpec

if TYPE_CHECKING:
    from jitney.model.layers.step import Step

Hidden = Float[Array, "B T D"]


class Mixer(Protocol):
    """The part of a layer that looks at earlier tokens, such as attention. Hashable."""

    @property
    def kind(self) -> str:
        """Its name in a trace and in `jitney inspect`."""

    @property
    def rope(self) -> Rope | None: ...

    @property
    def state_spec(self) -> StateSpec:
        """What one such layer keeps. With 0 layers in it, the mixer reads what the last one like it has kept."""

    def __call__(self, step: "Step", x: Hidden, state: State) -> tuple[Value, State]: ...


@dataclass(frozen=True)
class LayerSpec:
    """One layer. It has two branches, the mixer and the feed-forward layer, each added to the residual stream."""

    mixer: Mixer
    feed_forward: Callable[["Step", Hidden], Value]
    norms_before: tuple[str | None, str | None] = ("attn_norm", "ffn_norm")  # their names, for the two branches
    norms_after: tuple[str | None, str | None] = (None, None)
    parallel: bool = False  # both branches read the layer's input
    residual_scale: float = 1.0  # on what each branch adds
    last: Callable[["Step", Hidden], Hidden] | None = None  # what follows the branches
    biases: frozenset[str] = frozenset()  # the matrices that have one
    stack: int = 0  # layers with the same number have weights of the same shapes, which are stacked


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    context_length: int
    width: int
    layer_specs: tuple[LayerSpec, ...] = field(hash=False)  # every call of a compiled program takes the hash
    epsilon: float
    tied: bool  # the embedding is the head too
    centred_norms: bool = False  # layer norms with biases, rather than RMS norms
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0 is off
    # From the tokens and their embeddings, a further input for each layer.
    layer_inputs: Callable[["Step", Int[Array, "B T"], Hidden], Float[Array, "B T layers _"]] | None = None

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        return tuple(spec.mixer.kind for spec in self.layer_specs)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(spec.mixer.rope for spec in self.layer_specs if spec.mixer.rope))

    @cached_property
    def stacks(self) -> dict[int, tuple[int, ...]]:
        """The layers in each stack of weights."""
        numbers = [spec.stack for spec in self.layer_specs]
        return {stack: tuple(n for n, own in enumerate(numbers) if own == stack) for stack in sorted(set(numbers))}

    @cached_property
    def state_spec(self) -> StateSpec:
        pools, arrays = Counter(), Counter()  # type: ignore[var-annotated]
        for kept in (spec.mixer.state_spec for spec in self.layer_specs):
            pools.update({replace(pool, layers=0): pool.layers for pool in kept.pools})
            arrays.update({(name, shape): layers for name, layers, shape in kept.recurrent})
        return StateSpec(
            tuple(replace(pool, layers=layers) for pool, layers in pools.items()),
            tuple((name, layers, shape) for (name, shape), layers in arrays.items()),
        )

    @cached_property
    def state_indices(self) -> tuple[int, ...]:
        """Where each layer's state is, among the layers that keep theirs in the same arrays."""
        counts: Counter[str] = Counter()
        indices = []
        for kept in (spec.mixer.state_spec for spec in self.layer_specs):
            name, layers = (kept.pools[0].name, kept.pools[0].layers) if kept.pools else kept.recurrent[0][:2]
            counts[name] += layers
            indices.append(counts[name] - 1)
        return tuple(indices)
