"""The pieces of a receipt: plain JSON that says what a result was computed from, and where."""

import hashlib
import platform
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Int

from jitney.model.adapters.factors import factors_in, without_factors
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.model.network import Weights
from jitney.model.ops import library
from jitney.model.weights.packed import is_packed
from jitney.session import Session

JsonObject = dict[str, Any]  # a receipt, or a part of one

FORMAT = 2  # docs/upgrading.md says what format 1 computed otherwise; `format_1` arguments ask for that
LIBRARIES = ("jitney", "jax", "jaxlib", "flax", "numpy", "tokenizers", "sentencepiece")

_file_hashes: WeakKeyDictionary[Model, Future[list[str]]] = WeakKeyDictionary()


def file_digest(path: Path) -> str:
    """What `sha256sum` prints."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise JitneyError(f"cannot read {path} to hash it: {error.strerror}") from error


def start_hashing(model: Model) -> Future[list[str]]:
    """Hashes the model's files, once, while the caller does something else."""
    if model not in _file_hashes:
        future = _file_hashes[model] = Future()
        # An executor's threads would keep an interrupted program waiting for the last file.
        threading.Thread(target=_hash_files, args=(model.files, future), daemon=True).start()
    return _file_hashes[model]


def _hash_files(files: Sequence[Path], future: Future[list[str]]) -> None:
    try:
        future.set_result([file_digest(file) for file in files])
    except Exception as error:
        future.set_exception(error)


def model_record(session: Session, *, format_1: bool = False) -> JsonObject:
    """Waits for the hashes. Dense or replaced weights may no longer be the files', so they get their own."""
    model, weights, factors = session.model, without_factors(session.weights), factors_in(session.weights)
    as_stored = _same(weights, without_factors(model.weights)) and any(map(is_packed, _leaves(weights)))
    return {
        "path": str(model.path.absolute()),
        **({"revision": asdict(model.origin)} if model.origin and not format_1 else {}),
        "architecture": model.config.architecture,
        "weights": start_hashing(model).result(),
        "weights_in_memory": None if as_stored else _arrays_digest(jax.tree.leaves(weights)),
        **({"adapter": _adapter_record(model, factors)} if factors else {}),
        "tokenizer": (model.tokenizer.format_1() if format_1 else model.tokenizer).digest,
    }


def _adapter_record(model: Model, factors: Weights) -> JsonObject:
    """Its values are pinned as they are applied, so an adapter that was set in memory equals its saved copy."""
    read = model.adapter_source if _same(factors, factors_in(model.weights)) else None
    source = read and {"path": str(read.path), "sha256": list(read.sha256)}
    named = [
        (np.frombuffer(name.encode(), np.uint8), leaf) for name, leaf in sorted(flatten_dict(factors, sep="/").items())
    ]
    return {"values": _arrays_digest(jax.tree.leaves(named)), "source": source}


def _leaves(weights: Weights) -> list[Any]:
    return jax.tree.leaves(weights, is_leaf=is_packed)


def _same(weights: Weights, other: Weights) -> bool:
    """Whether the two hold the very same arrays."""
    return list(map(id, _leaves(weights))) == list(map(id, _leaves(other)))


def _arrays_digest(arrays: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def environment(session: Session) -> JsonObject:
    """What decides the bits of a score, given the model and the ids. Take it after `session.scorer()`."""
    route = session.route
    kind = re.split(r"\W", route.device)[0]
    return {
        "precision": route.precision,
        "backend": route.backend,
        "instruction_set": library.default_instruction_set() if route.backend == "native" else None,
        "device": route.device,
        "hardware": platform.machine() if kind == "cpu" else jax.local_devices(backend=kind)[0].device_kind,
        "context": session.context,
        "long_rope": session.model.network(session.context).long_rope,
        "versions": {name: version(name) for name in LIBRARIES},
    }


def batched_environment(session: Session, batch_size: int | None) -> JsonObject:
    """The batch size counts only where it can change a bit."""
    return environment(session) | {"batch_size": None if session.shape_invariant else batch_size}


class IdsDigest:
    """SHA-256 over sequences in order: of each, its length, its first scored index and its ids, as int32."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, tokens: Sequence[int] | Int[np.ndarray, "T"], first: int) -> None:
        self._hash.update(np.array([len(tokens), first], "<i4").tobytes() + np.asarray(tokens, "<i4").tobytes())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def check_format(record: Any, source: str | Path) -> None:
    found = record.get("format") if isinstance(record, Mapping) else None
    if type(found) is not int or found < 1:
        raise JitneyError(f"{source} holds no receipt of Jitney's: it has no format version")
    if found > FORMAT:
        raise JitneyError(f"{source} has format version {found}, and this Jitney reads up to {FORMAT}: upgrade Jitney")


@dataclass(frozen=True)
class Difference:
    name: str  # the keys that lead to it, joined by dots
    recorded: Any
    found: Any

    def __str__(self) -> str:
        return f"{self.name} was {_brief(self.recorded)} and is now {_brief(self.found)}"


def differences(
    recorded: JsonObject, found: JsonObject, ignore: Collection[str] = ("path", "revision")
) -> list[Difference]:
    """Every value that differs, apart from those under a key in `ignore`, at any depth."""
    old, new = dict(flattened(recorded, ignore)), dict(flattened(found, ignore))
    return [Difference(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]


def flattened(record: JsonObject, ignore: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if key in ignore:
            continue
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from flattened(value, ignore, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _brief(value: Any) -> str:
    return "absent" if value is None else re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1...", repr(value))
