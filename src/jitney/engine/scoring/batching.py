"""Which spans are scored together."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import jax
import psutil

from jitney.engine.cache.manager import CHECKPOINTS, common_prefix
from jitney.engine.device.engine import Engine
from jitney.engine.device.mesh import MeshPlacement
from jitney.engine.device.programs import bucket
from jitney.engine.results import Span
from jitney.model.state import PAGE

CPU_ROWS, ACCELERATOR_ROWS = 16, 64  # the most that are chosen unasked, for each copy of the model
# The pool doubles by copying itself, so it can briefly take three times what it holds. The rest is for activations.
CACHE_SHARE = 1 / 5
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def automatic_batch_size(engine: Engine, length: int) -> int:
    """How many spans of `length` tokens fit beside the weights.

    It depends on the memory that the device has, not on what is free just now, so a command repeats its shapes.
    """
    spec = engine.network.state_spec
    attention = (length + PAGE) * sum(p.layers * p.kv_heads * (p.key_size + p.value_size) for p in spec.pools)
    recurrent = (1 + CHECKPOINTS) * sum(layers * math.prod(shape) for _, layers, shape in spec.recurrent)
    fitting = int(_spare_bytes(engine) * CACHE_SHARE) // (4 * (attention + recurrent))
    most = CPU_ROWS if engine.placement.device.platform == "cpu" else ACCELERATOR_ROWS
    return min(most * engine.placement.replicas, bucket(max(1, fitting) + 1) // 2)


def batches(engine: Engine, spans: Sequence[Span], batch_size: int | None) -> Iterator[tuple[list[int], int]]:
    """The indices of spans that are scored together, and in how many rows."""
    fitting = cache(partial(automatic_batch_size, engine))
    for rows, families in itertools.groupby(
        _families(spans), lambda f: batch_size or fitting(bucket(_longest(spans, f)))
    ):
        chosen = [index for family in families for index in family]
        yield chosen, min(rows, bucket(len(chosen)))


def _families(spans: Sequence[Span]) -> list[list[int]]:
    """Groups spans whose contexts start alike. The longest go first, so that only short ones are left at the end."""
    contexts = [span.tokens[: span.first - 1] for span in spans]
    families: list[list[int]] = []
    for index in sorted(range(len(spans)), key=contexts.__getitem__):
        if families and common_prefix(contexts[families[-1][-1]], contexts[index]) >= PAGE:
            families[-1].append(index)
        else:
            families.append([index])
    return sorted(families, key=partial(_longest, spans), reverse=True)


def _longest(spans: Sequence[Span], family: list[int]) -> int:
    return max(len(spans[index].tokens) for index in family)


def _spare_bytes(engine: Engine) -> int:
    """On one device. A mesh always divides the weights, but the cache only where the heads divide."""
    placement, weights = engine.placement, sum(leaf.nbytes for leaf in jax.tree.leaves(engine.weights))
    parts = placement.mesh.size // placement.replicas if isinstance(placement, MeshPlacement) else 1
    return ((placement.device.memory_stats() or {}).get("bytes_limit") or _host_bytes()) - weights // parts


def _host_bytes() -> int:
    limits = [text for path in CONTAINER_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *map(int, limits)])
