"""A loaded model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from jitney.model.config import Config
from jitney.model.files.hub_cache import Origin
from jitney.model.network import Network, Weights
from jitney.model.taps import TapShapes
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.transformer import Transformer, tap_shapes


@dataclass(frozen=True, eq=False)
class Model:
    """`weights` is a nested dict with GGUF's names, in host memory. `weights["blocks"]` is stacked over the layers.

    Matrices, and nothing else, are under the key "kernel".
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

    def module(self, context: int | None = None) -> Transformer:
        """The model as a Flax module on the `xla` back end. Its parameters are `weights`. `context` is `network`'s."""
        return Transformer(self.config, long_rope=self.network(context).long_rope)

    def network(self, context: int | None = None) -> Network:
        """`context` chooses longrope's factors, for every position alike. No other network depends on it."""
        return Network(self.config, long_rope=(context or 0) > self._short_context)

    @property
    def _short_context(self) -> int:
        return min((rope.original_context for rope in self.config.ropes if rope.long_divisors), default=sys.maxsize)
