"""Taps: named values inside a forward, which a caller can capture or edit. The names are TransformerLens's.

A tap's *kind* is its name without the layer: `blocks.3.attn.hook_z` is of the kind `attn.hook_z`. Programs are compiled
for kinds, and the layer is data.
"""

import difflib
import hashlib
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jitney.model.errors import JitneyError
from jitney.model.ops.fusion import Value, evaluated

PATTERN = "attn.hook_pattern"
EditFunction = Callable[[Array, Int[Array, ""]], Array]
TapShapes = Mapping[str, tuple[int, ...]]  # of one position's value, by the tap's name
_KINDS = (
    *("hook_embed", "hook_resid_pre", "attn.hook_q", "attn.hook_k", "attn.hook_v", PATTERN, "attn.hook_z"),
    *("hook_attn_out", "hook_resid_mid", "mlp.hook_pre", "mlp.hook_post", "hook_mlp_out", "hook_resid_post"),
    "ln_final.hook_normalized",
)
_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")


def _static(**options: Any) -> Any:
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    """A function, and the taps of one kind that it is applied to."""

    function: Partial
    layers: Bool[Array, "layers"] | None  # None outside the layers
    kind: str = _static()
    shapes: frozenset[tuple[int, ...]] = _static()  # a layer with a value of another shape never traces the function


Edits = tuple[Edit, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pattern:
    """What an attention pattern follows from. The patterns of all layers together would be too large to keep."""

    queries: Float[Array, "B T H C"]
    keys: Float[Array, "B S G C"]
    sinks: Float[Array, "H"] | None
    scale: float = _static()
    window: int = _static(default=0)
    cap: float = _static(default=0.0)

    def at(self, positions: Int[Array, "B T"]) -> Float[Array, "B T H S"]:
        keys = jnp.repeat(self.keys.astype(jnp.float32), self.queries.shape[2] // self.keys.shape[2], axis=2)
        scores = jnp.einsum("bthc,bshc->bths", self.queries, keys, precision="highest") * self.scale
        scores = self.cap * jnp.tanh(scores / self.cap) if self.cap else scores
        back = positions[:, :, None, None] - jnp.arange(keys.shape[1])
        scores = jnp.where((back >= 0) & ((back < self.window) | (self.window == 0)), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, axis=-1)
        return jnp.exp(scores - (total if self.sinks is None else jnp.logaddexp(total, self.sinks))[..., None])


@dataclass(frozen=True)
class Taps:
    """The taps of one layer, or of what lies outside the layers, while a forward is traced."""

    edits: Edits = ()
    wanted: Collection[str] | None = ()  # the kinds to capture; None is all
    positions: Any = None  # Int[B, T]
    live: Any = None  # Bool[B, T]
    layer: Int[Array, ""] | int = 0
    found: dict[str, Array | Pattern] = field(default_factory=dict)

    def in_layer(self, layer: Int[Array, ""] | int) -> "Taps":
        return replace(self, layer=layer, found={})

    def __call__(self, kind: str, x: Value, *, interleaved: bool = False) -> Any:
        """`x`, edited, and an array if it was one. Users see `interleaved` channels in transformers' order."""
        edits = [edit for edit in self.edits if edit.kind == kind]
        if not edits and not self._wants(kind):
            return x
        x = _regrouped(evaluated(x), -1, 2) if interleaved else evaluated(x)
        for edit in edits:
            if x.shape[2:] in edit.shapes:
                x = self._edited(edit, x)
        if self._wants(kind):
            self.found[kind] = x
        return _regrouped(x, 2, -1) if interleaved else x

    def later(self, kind: str, ingredients: Callable[[], Pattern]) -> None:
        """A tap whose value the forward itself never has."""
        if self._wants(kind):
            self.found[kind] = ingredients()

    def _wants(self, kind: str) -> bool:
        return self.wanted is None or kind in self.wanted

    def _edited(self, edit: Edit, x: Array) -> Array:
        def apply(x: Array) -> Array:
            changed = jnp.asarray(jax.vmap(jax.vmap(edit.function))(x, self.positions), x.dtype)
            return jnp.where(jnp.expand_dims(self.live, range(2, x.ndim)), changed, x)

        return (
            apply(x) if edit.layers is None else lax.cond(jnp.asarray(edit.layers)[self.layer], apply, lambda x: x, x)
        )


def _regrouped(x: Array, *groups: int) -> Array:
    return x.reshape(*x.shape[:-1], *groups).swapaxes(-1, -2).reshape(x.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Captured:
    """What a forward captured, by tap name: `captured["blocks.3.hook_resid_post"]` is `[B, T, D]`."""

    positions: Int[Array, "B T"]
    outside: dict[str, Any]
    runs: list[dict[str, Any]]  # for each run of alike layers, every kind stacked over those layers
    layers: tuple[tuple[int, ...], ...] = _static()  # in each run

    def shapes(self) -> TapShapes:
        """In the order of the forward. A pattern's shape is its number of heads."""
        found = {name: x.shape[2:] for name, x in self.outside.items()}
        for run, layers in zip(self.runs, self.layers, strict=True):
            own = {kind: x.queries.shape[3:4] if isinstance(x, Pattern) else x.shape[3:] for kind, x in run.items()}
            found |= {f"blocks.{layer}.{kind}": shape for layer in layers for kind, shape in own.items()}
        return {name: found[name] for name in sorted(found, key=_order)}

    def __getitem__(self, name: str) -> Float[Array, "B T ..."]:
        layer, kind = split_name(name)
        if layer is None:
            found = self.outside[name]
        else:
            run, layers = next(pair for pair in zip(self.runs, self.layers, strict=True) if layer in pair[1])
            found = jax.tree.map(lambda stack: stack[layers.index(layer)], run[kind])
        return found.at(self.positions) if isinstance(found, Pattern) else found


def split_name(name: str) -> tuple[int | None, str]:
    """A tap's layer, if it has one, and its kind."""
    inside = _IN_BLOCK.fullmatch(name)
    return (int(inside[1]), inside[2]) if inside else (None, name)


def _order(name: str) -> tuple[float, int]:
    layer, kind = split_name(name)
    return (-1 if kind == _KINDS[0] else np.inf) if layer is None else layer, _KINDS.index(kind)


def kinds_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(split_name(name)[1] for name in names)


def matching(patterns: str | Iterable[str], taps: Collection[str]) -> list[str]:
    """The taps that the names or globs stand for. One that stands for none is refused."""
    found: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise JitneyError(f"a tap's name must be text, not {pattern!r}")
        if not (names := [name for name in taps if fnmatchcase(name, pattern)]):
            nearest = ", ".join(difflib.get_close_matches(pattern, taps, cutoff=0))
            raise JitneyError(f"this model has no tap {pattern!r}. The nearest are {nearest}; `model.taps` has all.")
        found |= dict.fromkeys(names)
    return list(found)


def parse_edits(edits: Mapping[str, EditFunction] | None, taps: TapShapes) -> Edits:
    """Checks a user's edits, and turns them into an argument for a compiled program."""
    if not isinstance(edits, Mapping | None):
        raise JitneyError(f"edits must be a dict from tap names to functions, not {type(edits).__name__}")
    depth = 1 + max(split_name(name)[0] or 0 for name in taps) if edits else 0
    parsed = []
    for pattern, function in (edits or {}).items():
        if not callable(function):
            raise JitneyError(f"the edit of {pattern} must be a function f(x, position), not {type(function).__name__}")
        bound, names = function if isinstance(function, Partial) else Partial(function), matching([pattern], taps)
        for kind in sorted(kinds_of(names)):
            if kind == PATTERN:
                raise JitneyError(f"{pattern}: attention patterns can be captured, but not edited")
            own = [name for name in names if split_name(name)[1] == kind]
            shapes = frozenset(taps[name] for name in own)
            for shape in shapes:
                _check(pattern, bound, shape)
            layers = None if own == [kind] else np.isin(np.arange(depth), [split_name(name)[0] or 0 for name in own])
            parsed.append(Edit(bound, layers, kind, shapes))  # type: ignore[arg-type]
    return tuple(parsed)


def _call(function: Partial, x: Array, position: Array) -> Array:
    return function(x, position)


def _check(name: str, function: Partial, shape: tuple[int, ...]) -> None:
    try:
        result = jax.eval_shape(_call, function, jax.ShapeDtypeStruct(shape, jnp.float32), np.int32(0))
    except TypeError as error:
        raise JitneyError(f"the edit of {name} must be an f(x, position) that jax.jit can trace: {error}") from error
    if getattr(result, "shape", None) != shape:
        found = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise JitneyError(f"the edit of {name} is given one position's value, of shape {shape}, but returns {found}")


def fingerprint(edits: Edits) -> Hashable:
    """Equal for edits with the same functions, taps and bound values."""
    leaves, structure = jax.tree.flatten(edits)
    digest = hashlib.sha256()
    for leaf in leaves:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return structure, digest.digest()
