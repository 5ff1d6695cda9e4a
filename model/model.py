"""A loaded model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jitney.model import room, saving, training
from jitney.model.adapters.adapter import Adapter, factors_for
from jitney.model.adapters.factors import with_factors
from jitney.model.adapters.files import AdapterSource
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.hub_cache import Origin
from jitney.model.forks import refuse_if_forked
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Precision
from jitney.model.outline import tap_shapes
from jitney.model.taps import TapShapes
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Model:
    """`weights` is a nested dict with GGUF's names, in host memory. `weights["blocks"]` is stacked over the layers.

    Matrices, and nothing else, are under the key "kernel". An adapter's factors are among the weights too.
    """

    config: Config
    weights: Weights = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    path: Path
    files: tuple[Path, ...]
    metadata: Mapping[str, Any] = field(repr=False)  # in GGUF's terms, also for a Hugging Face folder
    notices: tuple[str, ...]
    load_s: float
    origin: Origin | None = None  # on the Hugging Face hub, if it was pulled
    adapter: Adapter | None = field(default=None, repr=False)  # the one that it was loaded with
    adapter_path: Path | None = None
    adapter_source: AdapterSource | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "adapter_source", self.adapter_path and AdapterSource.at(self.adapter_path))

    @property
    def files_with_adapter(self) -> tuple[Path, ...]:
        return self.files + (self.adapter_source.files if self.adapter_source else ())

    @property
    def default_context(self) -> int:
        """The model's whole context, or under longrope the original one, which is where its short factors apply."""
        return min(self.config.context_length, self._short_context)

    @cached_property
    def taps(self) -> tuple[str, ...]:
        """The names of the values inside a forward that can be captured and edited, in the order of the forward."""
        return tuple(self.tap_shapes)

    @cached_property
    def tap_shapes(self) -> TapShapes:
        """The shape of each tap's value at one position. For an attention pattern it is the number of heads."""
        return tap_shapes(self.config)

    def logprobs(
        self,
        tokens: Int[ArrayLike, "B T"],
        *,
        adapter: Adapter | None = None,
        weights: Weights | None = None,
        mask: Bool[ArrayLike, "B T-1"] | None = None,
        precision: Precision = "exact",
        backend: str = "auto",
        context: int | None = None,
        remat: bool = True,
    ) -> Float[Array, "B T-1"]:
        """The log-probability of each token after the first. It is pure, and differentiable in `adapter` and in
        dense `weights`, which take the place of the model's own. On `native` it has a session's bits.

        Where `mask` is False the result is 0, and work is saved. `context` is `network`'s. With `remat` a gradient
        computes each layer again; without, it is quicker and keeps the activations of them all.
        """
        ids = room.checked(self.config, tokens)  # type: ignore[arg-type]
        rows, length = ids.shape
        if not 2 <= length <= self.config.context_length:
            raise JitneyError(f"logprobs takes from 2 to {self.config.context_length:,} positions, not {length:,}")
        wanted = np.ones((rows, length - 1), bool) if mask is None else jnp.asarray(mask).astype(bool)
        if wanted.shape != (rows, length - 1):
            raise JitneyError(f"mask has the shape {wanted.shape}, but the result has {(rows, length - 1)}")
        network, ops = self.network(context or length), training.ops_for(backend, precision)
        return training.sequence_logprobs(network, ops, self._weights(weights, adapter), ids, wanted, bool(remat))

    def save(self, path: str | Path, *, weights: Weights | None = None, adapter: Adapter | None = None) -> None:
        """Writes a Hugging Face folder with its tokenizer or, for a name that ends in ".gguf", a GGUF file.

        `weights` and `adapter` take the place of the model's own. All is float32, and the adapter is merged.
        """
        saving.save(self, Path(path).expanduser(), self._weights(weights, adapter))

    def module(self, context: int | None = None) -> Transformer:
        """The model as a Flax module on the `xla` back end. Its parameters are `weights`. `context` is `network`'s."""
        return Transformer(self.config, long_rope=self.network(context).long_rope)

    def network(self, context: int | None = None) -> Network:
        """`context` chooses longrope's factors, for every position alike. No other network depends on it."""
        return Network(self.config, long_rope=(context or 0) > self._short_context)

    def _weights(self, given: Weights | None, adapter: Adapter | None) -> Weights:
        refuse_if_forked()
        weights = self.weights if given is None else given
        training.check_weights(weights, self.config)
        return weights if adapter is None else with_factors(weights, factors_for(self.config, adapter))

    @property
    def _short_context(self) -> int:
        return min((rope.original_context for rope in self.config.ropes if rope.long_divisors), default=sys.maxsize)
