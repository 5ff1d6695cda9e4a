"""What the machine can do at best, and what a model asks of it."""

import ctypes
import math
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import jax
import numpy as np
from timing import rate

import jitney
from jitney.model.cores import default_threads
from jitney.model.weights.packed import Packed, is_packed


@cache
def _gibibyte() -> list[np.ndarray]:
    return np.array_split(np.ones(2**27, np.uint64), default_threads())


@cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.c"), f"{folder}/peak.so"
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


def memory_rate() -> float:
    """Bytes a second, with every core reading its part of 1 GiB."""
    parts = _gibibyte()
    with ThreadPoolExecutor(len(parts)) as pool:
        return rate(2**30, lambda: list(pool.map(np.max, parts)))


def arithmetic_of(model: jitney.Model, precision: str) -> str:
    """`int8` or `bfloat16` if the kernels use it and `peak.c` has a loop for it, and otherwise `float32`."""
    layout = _matrices(model)[0].parts[0].layout
    wanted = "int8" if layout.planes else "bfloat16" if layout.name == "BF16" else "float32"
    return wanted if precision == "fast" and hasattr(_loops(), wanted) else "float32"


def arithmetic_rate(arithmetic: str) -> float:
    """Multiply-adds a second, with every core doing nothing else."""
    loop, threads = getattr(_loops(), arithmetic), default_threads()
    loop.restype, start = ctypes.c_long, time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda _: loop(), range(threads))) / (time.perf_counter() - start)


def bytes_per_step(model: jitney.Model) -> int:
    read = {name: tree for name, tree in model.weights.items() if name != "token_embd" or "output" not in model.weights}
    return sum(leaf.nbytes for leaf in jax.tree.leaves(read))


def products_per_token(model: jitney.Model, scoring: bool) -> int:
    """Multiply-adds with weights. Prefill has no output head, and of the last layer only the keys and values."""
    config = model.config
    layer = sum(math.prod(matrix.shape) for matrix in _matrices(model))
    pool = config.state_spec.pools[0]
    last = layer + config.vocab_size * config.width if scoring else 2 * pool.kv_heads * pool.key_size * config.width
    return (config.layers - 1) * layer + last


def _matrices(model: jitney.Model) -> list[Packed]:
    leaves = jax.tree.leaves(model.weights["blocks"], is_leaf=is_packed)
    return [leaf for leaf in leaves if isinstance(leaf, Packed)]
