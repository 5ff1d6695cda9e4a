"""How much goes through one forward of scoring, and in what shape.

Sizes follow from the memory that a device has, not from what is free just now, so a command repeats its shapes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import psutil

from jitney.engine.buckets import bucket
from jitney.engine.cache.footprint import sequence_bytes
from jitney.engine.device.engine import Engine
from jitney.engine.device.mesh import MeshPlacement
from jitney.engine.device.transfer import transferred_bytes
from jitney.model.ops.xla_experts import UNPACKED_VALUES
from jitney.model.state import PAGE
from jitney.model.weights.packed import Packed, is_packed
from jitney.model.weights.unread import stored_bytes

# For each copy of the model, on a CPU and on an accelerator. More than these gain nothing.
CPU_PASSES, ACCELERATOR_PASSES = 2, 16  # the largest token budget, in units of `Placement.pass_tokens`
CPU_SEQUENCES, ACCELERATOR_SEQUENCES = 16, 64  # side by side, where each takes one row
MOST_PACKED_ROWS = 256
# The pool doubles by copying itself, so it can briefly take three times what it holds. The rest is for activations.
CACHE_SHARE, ACTIVATION_SHARE = 1 / 5, 1 / 5
ACTIVATION_WIDTHS = 32  # the float32 values that a layer holds at once for a token, in units of the model's width
MOST_PADDING = 1 / 16
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class BatchLayout:
    """The batches that serve a set of spans. A batch is `rows` rows of `chunk` tokens.

    In a packed batch a sequence takes as many rows as it needs, all with its page table, so one shape serves all
    lengths and a single long sequence fills the device. A recurrent state has to see its tokens in order, and a
    replica holds only its own rows' cache, so with either a sequence takes one row.
    """

    packed: bool
    sequences: int  # the most in one batch
    chunk: int
    least_tokens: int  # these three are for each replica
    most_tokens: int
    replicas: int

    @staticmethod
    def of(engine: Engine, lengths: Sequence[int], batch_size: int | None) -> "BatchLayout":
        """For spans that feed `lengths` tokens, at most `batch_size` at a time."""
        replicas, budget = engine.placement.replicas, token_budget(engine) // engine.placement.replicas
        least = engine.placement.pass_tokens // replicas
        packed = replicas == 1 and not engine.network.state_spec.recurrent
        fitting = MOST_PACKED_ROWS if packed else fitting_rows(engine, max(lengths))
        sequences = min(len(lengths), batch_size or fitting)
        chunks = [least] if sequences == 1 else [least, 4 * PAGE, PAGE]
        chunk = next((c for c in chunks if sum(-n % c for n in lengths) <= MOST_PADDING * sum(lengths)), chunks[-1])
        at_once = sum(n + -n % chunk for n in sorted(lengths)[-sequences:])
        most = min(budget, MOST_PACKED_ROWS * chunk, least * _power_of_four(-(-at_once // (least * replicas))))
        return BatchLayout(packed, sequences, chunk, least, most, replicas)

    def shape(self, sequences: int) -> tuple[int, int]:
        """The rows and the chunk of a batch of so many sequences."""
        if self.packed:
            return self.most_tokens // self.chunk, self.chunk
        rows = min(_power_of_four(-(-sequences // self.replicas)), bucket(-(-self.sequences // self.replicas)))
        return rows * self.replicas, max(PAGE, self.least_tokens // rows, min(self.chunk, self.most_tokens // rows))


def token_budget(engine: Engine) -> int:
    """The most tokens in one forward: as many as fit beside the weights, with their cache and their activations."""
    placement, spare = engine.placement, _spare_bytes(engine)
    cached = spare * CACHE_SHARE * PAGE / max(1, sequence_bytes(engine.network.state_spec, PAGE, recurrent=False))
    computed = spare * ACTIVATION_SHARE / (4 * ACTIVATION_WIDTHS * engine.model.config.width)
    passes = _power_of_two_below(min(cached, computed) * placement.replicas / placement.pass_tokens)
    return placement.pass_tokens * min(passes, CPU_PASSES if _on_cpu(engine) else ACCELERATOR_PASSES)


def fitting_rows(engine: Engine, length: int) -> int:
    """How many sequences of `length` tokens fit side by side."""
    each = sequence_bytes(engine.network.state_spec, length + 1)
    fitting = _power_of_two_below(_spare_bytes(engine) * CACHE_SHARE / each)
    return engine.placement.replicas * min(fitting, CPU_SEQUENCES if _on_cpu(engine) else ACCELERATOR_SEQUENCES)


def _spare_bytes(engine: Engine) -> int:
    """On one device. A mesh always divides the weights, but the cache only where the heads divide."""
    placement, held = engine.placement, [engine.weights, engine.draft.weights if engine.draft else {}]
    weights = stored_bytes(held) if _on_cpu(engine) else transferred_bytes(held) + _unpacked_bytes(engine)
    parts = placement.mesh.size // placement.replicas if isinstance(placement, MeshPlacement) else 1
    return ((placement.device.memory_stats() or {}).get("bytes_limit") or _host_bytes()) - weights // parts


def _unpacked_bytes(engine: Engine) -> int:
    """For XLA's matmul, the largest matrix is written out in float32."""
    if not engine.placement.ops("exact").uses_xla_matmul:
        return 0
    unpacked = [
        min(math.prod(leaf.shape), max(UNPACKED_VALUES, math.prod(leaf.shape[-2:])))
        for leaf in jax.tree.leaves(engine.weights, is_leaf=is_packed)
        if isinstance(leaf, Packed)
    ]
    return 4 * max(unpacked, default=0)


@cache
def _host_bytes() -> int:
    limits = [text for path in CONTAINER_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *map(int, limits)])


def _on_cpu(engine: Engine) -> bool:
    return engine.placement.device.platform == "cpu"


def _power_of_four(size: int) -> int:
    """The next one. Steps of four keep the shapes few."""
    return 4 ** -(-(size - 1).bit_length() // 2)


def _power_of_two_below(size: float) -> int:
    return bucket(max(1, int(size)) + 1) // 2
