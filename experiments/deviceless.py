"""Compiles a session's programs for an H100 that is not there, and prints what one step of each would cost.

    python experiments/deviceless.py 8b --weights BF16 Q4_K_M --backend xla pallas --rows 1 32
    python experiments/deviceless.py model.gguf --tpu
    python experiments/deviceless.py 8b --mesh data=2,model=2
    python experiments/deviceless.py --limits

It needs XLA's GPU compiler and no driver: `make deviceless` installs that, and checks the limits.
docs/accelerators.md explains the columns.
"""

import argparse
import functools
import itertools
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or XLA reports that it finds no driver

import jax
from devices.programs import PROGRAMS, Call, absent, call_of
from devices.shapes import SHAPES, WEIGHT_TYPES, random_model
from devices.traffic import Cost, Traffic

import jitney
from jitney.engine.device.mesh import mesh_shape
from jitney.model.weights.packed import Packed, is_packed
from jitney.model.weights.unread import stored_bytes

BACKENDS = ("xla", "pallas")
ROWS = {"prefill": [1], "decode": [1, 32], "speculate": [1, 32], "score": [16]}
HEADINGS = (
    *("Model", "Weights", "Back end", "Program", "Rows", "Mesh", "Temporary GB", "Moved GB", "Times the least"),
    *("Sent MB", "Launches", "In a layer", "Conditionals", "In a layer", "Dynamic loops in a layer"),
)


class Case(NamedTuple):
    """`model` is one of SHAPES if it has a type of `weights`."""

    model: str
    weights: str
    backend: str
    program: str
    rows: int  # of each copy of the model
    mesh: str = ""

    def call(self, platform: str, positions: int, precision: str | None = None) -> Call:
        precision = precision or ("exact" if self.program == "score" else "fast")
        placement = absent(platform, self.backend, self.mesh or None)
        return call_of(_model(self.model, self.weights), placement, self.program, precision, self.rows, 2 * positions)


class Limit(NamedTuple):
    times_the_least: float = math.inf
    launches: float = math.inf  # in a layer
    temporary: float = math.inf  # bytes
    sent: float = math.inf  # bytes


@dataclass(frozen=True)
class Measure:
    """`least` is the bytes of the stored weights and of the cache that the rows hold, on one device."""

    temporary: int
    cost: Cost
    least: float
    layers: int

    @property
    def times_the_least(self) -> float:
        return self.cost.moved.total() / self.least

    def in_a_layer(self, what: str) -> float:
        return self.cost.in_layers[what] / self.layers


@functools.cache
def _model(name: str, weights: str) -> jitney.Model:
    return random_model(name, weights) if weights else jitney.load(name, lazy=True)


@functools.cache
def _kernel_folder(model: str) -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def measure(case: Case, positions: int, precision: str | None = None, quick: bool = True) -> Measure:
    model, call = _model(case.model, case.weights), case.call("gpu", positions, precision)
    compiled = call.for_h100(quick, Path(_kernel_folder(case.model).name, "kernels"))
    held = min(call.tokens, positions) if case.program in ("prefill", "score") else positions
    cost = Traffic(compiled.as_text(), held, _kernel_shares(model, call, held / (2 * positions))).cost()
    cache = _nbytes((call.state.cache.keys, call.state.cache.values)) * held / (2 * positions)
    least = stored_bytes(model.weights) / (mesh_shape(case.mesh)[1] if case.mesh else 1) + cache
    layers = model.config.layers - (case.program == "prefill")  # which needs only the last layer's keys and values
    return Measure(compiled.memory_analysis().temp_size_in_bytes, cost, least, layers)


def _kernel_shares(model: jitney.Model, call: Call, held: float) -> Callable[[int], float]:
    """A kernel reads one layer: of a pool the pages that are held, and of a mixture the experts that can be chosen."""
    shares = {
        _nbytes(pool): held / pool.shape[0]
        for pool in jax.tree.leaves((call.state.cache.keys, call.state.cache.values))
    }
    chosen = max(getattr(spec.feed_forward, "chosen", 0) for spec in model.config.layer_specs)
    pairs = chosen * call.tokens * len(call.state.lengths) // call.state.replicas
    for weight in jax.tree.leaves(call.weights, is_leaf=is_packed):
        if isinstance(weight, Packed):
            experts = min(1, pairs / weight.shape[0]) if pairs and len(weight.shape) == 3 else 1
            shares |= {_nbytes(array): experts / array.shape[0] for array in jax.tree.leaves(weight.parts)}
    return lambda size: shares.get(size, 1)


def _nbytes(arrays: Any) -> int:
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def report(case: Case, found: Measure, largest: int = 0) -> None:
    totals = found.cost.totals
    cells = (
        *(*case, f"{found.temporary / 1e9:.2f}", f"{found.cost.moved.total() / 1e9:.2f}"),
        *(f"{found.times_the_least:.2f}", f"{found.cost.shared.total() / 1e6:.1f}"),
        *(totals["launches"], f"{found.in_a_layer('launches'):.0f}"),
        *(totals["conditionals"], *(f"{found.in_a_layer(what):.2g}" for what in ("conditionals", "dynamic loops"))),
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    for name, count in found.cost.moved.most_common(largest):
        print(f"    {count / 1e9:8.3f} GB  {name}")
    for name, count in found.cost.shared.most_common(largest):
        print(f"    {count / 1e6:8.3f} MB sent  {name}")


def limits() -> dict[Case, Limit]:
    """On xla a program spells out its layers, and all of them would take minutes to compile, so its shapes are cut."""
    steps, programs = list(itertools.product(("decode", "speculate"), (1, 32))), ("decode", "prefill")
    most = {Case("8b/8", "BF16", "xla", *step): Limit(1.3) for step in steps}
    most[Case("8b/8", "BF16", "xla", "speculate", 32)] = Limit(2.1)  # cuBLAS needs a copy of the pages
    most |= {Case("8b/8", "Q8_0", "xla", program, 1): Limit(1.5) for program in ("decode", "speculate")}
    most[Case("8b/8", "Q8_0", "xla", "prefill", 1)] = Limit(temporary=0.45e9)  # one layer's matrices, unpacked
    most[Case("8b/head", "Q8_0", "xla", "speculate", 1)] = Limit(temporary=0.1e9)  # the head is not unpacked
    most |= {Case("8b", weights, "pallas", *step): Limit(1.3) for weights in WEIGHT_TYPES for step in steps}
    for backend in BACKENDS:  # only activations cross
        most[Case("8b/8", "BF16", backend, "decode", 8, "data=2,model=2")] = Limit(1.3, sent=2e6)
    for shape, backend in (("30b-a3b", "pallas"), ("30b-a3b/12", "xla")):
        most |= {Case(shape, "Q4_K_M", backend, program, 1): Limit(launches=60) for program in programs}
    return most


def faults(case: Case, found: Measure, most: Limit) -> Iterator[str]:
    if not found.cost.in_layers["launches"] or (most.times_the_least < math.inf and found.times_the_least < 0.9):
        yield "the program's text was not understood"
    figures = found.times_the_least, found.in_a_layer("launches"), found.temporary, found.cost.shared.total()
    for name, figure, limit in zip(most._fields, figures, most, strict=True):
        if figure > limit:
            yield f"{name.replace('_', ' ')}: {figure:.4g}, where {limit:g} is the limit"
    if found.cost.in_layers["conditionals"] or (case.backend == "pallas" and found.cost.in_layers["dynamic loops"]):
        yield "has a conditional or a dynamic loop in a layer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"a model, or one of the shapes {', '.join(SHAPES)}")
    add("--weights", nargs="+", choices=WEIGHT_TYPES, default=["BF16"], help="of a shape")
    add("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    add("--program", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    add("--rows", nargs="+", type=int, help=f"by default {ROWS}")
    add("--mesh", default="", help="of H100s, such as data=2,model=2. Rows are each copy's, and figures each device's")
    add("--positions", type=int, default=2048, help="that a decoding row holds, with room for twice that")
    add("--precision", choices=("exact", "fast"), help="by default exact for scoring, and else fast")
    add("--largest", type=int, default=0, metavar="N", help="list the N operations that move most")
    add("--tpu", action="store_true", help="also lower the named models' programs for a TPU")
    add("--optimize", action="store_true", help="optimize the kernels as a session does, which changes no figure")
    add("--limits", action="store_true", help="check the limits, and exit 1 if one is broken")
    given = parser.parse_args()
    if not (given.models or given.limits):
        parser.error("name a model or a shape, or give --limits")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", math.prod(mesh_shape(given.mesh)) if given.mesh else 1)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or a Mosaic kernel is compiled anew for each caller
    limited = {case: most for case, most in limits().items() if given.limits and case.backend in given.backend}
    named = [
        Case(name, weights, backend, program, rows, given.mesh)
        for name in given.models
        for weights in (given.weights if name in SHAPES else [""])
        for backend, program in itertools.product(given.backend, given.program)
        for rows in given.rows or ROWS[program]
    ]
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    failures = []
    for case in [*limited, *named]:
        try:
            found = measure(case, given.positions, given.precision, not given.optimize)
            if given.tpu and case in named:
                case.call("tpu", given.positions, given.precision).for_tpu()
        except Exception:
            failures.append(f"{case}: {traceback.format_exc()}")
            continue
        report(case, found, given.largest)
        failures += [f"{case}: {fault}" for fault in faults(case, found, limited[case])] if case in limited else []
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
