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
from jitney.model.ops.native import default_threads
from jitney.model.weights.packed import Packed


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


def arithmetic_of(wanted: str) -> str:
    """`int8` or `bfloat16` if the processor has a dot product for it, and otherwise `float32`."""
    return wanted if hasattr(_loops(), wanted) else "float32"


def arithmetic_rate(arithmetic: str) -> float:
    """Multiply-adds a second, with every core doing nothing else."""
    loop, threads = getattr(_loops(), arithmetic), default_threads()
    loop.restype, start = ctypes.c_long, time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda _: loop(), range(threads))) / (time.perf_counter() - start)


def bytes_per_step(model: jitney.Model) -> int:
    read = {name: tree for name, tree in model.weights.items() if name != "token_embd" or "output" not in model.weights}
    return sum(leaf.nbytes for leaf in jax.tree.leaves(read))


def products_per_token(model: jitney.Model, head: bool = False) -> int:
    """Multiply-adds with the layers' weights, and the output head's. Attention's own are left out."""
    leaves = jax.tree.leaves(model.weights["blocks"], is_leaf=lambda node: isinstance(node, Packed))
    layers = sum(math.prod(leaf.shape) * len(leaf.places) for leaf in leaves if isinstance(leaf, Packed))
    return layers + head * model.config.vocab_size * model.config.width
