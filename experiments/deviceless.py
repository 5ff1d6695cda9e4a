"""Compiles a session's programs for an H100 that is not there, and prints what one step of each would cost.

    python experiments/deviceless.py 8b --weights BF16 Q4_K_M --backend xla pallas --rows 1 32
    python experiments/deviceless.py model.gguf --tpu
    python experiments/deviceless.py --limits

It needs XLA's GPU compiler and no driver: `make deviceless` installs that, and checks the limits.
docs/accelerators.md explains the columns.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or XLA reports that it finds no driver

import jax
from devices.programs import PROGRAMS, AbsentPlacement, Call, call_of
from devices.shapes import SHAPES, WEIGHT_TYPES, random_model
from devices.traffic import Cost, Traffic

import jitney
from jitney.model.weights.packed import Packed
from jitney.model.weights.unread import stored_bytes

ROWS = {"prefill": [1], "decode": [1, 32], "speculate": [1, 32], "score": [16]}
HEADINGS = (
    *("Model", "Back end", "Program", "Rows", "Temporary GB", "Moved GB", "Times the weights"),
    *("Launches", "In a layer", "Conditionals", "In a layer", "Dynamic loops in a layer"),
)


@dataclass(frozen=True)
class Measure:
    """`overhead` is the bytes moved beyond the cache that the rows hold, over those of the stored weights."""

    temporary: int
    cost: Cost
    overhead: float
    layers: int

    def in_a_layer(self, what: str) -> float:
        return self.cost.in_layers[what] / self.layers


def measure(model: jitney.Model, backend: str, program: str, rows: int, positions: int, precision: Any) -> Measure:
    call = call_of(model, AbsentPlacement.of("gpu", backend), program, precision, rows, 2 * positions)
    compiled, held = call.for_h100(), min(call.tokens, positions) if program in ("prefill", "score") else positions
    cost = Traffic(compiled.as_text(), held, _kernel_shares(model, call, held / (2 * positions))).cost()
    cache = _nbytes((call.state.cache.keys, call.state.cache.values)) * held / (2 * positions)
    overhead = (cost.moved.total() - cache) / stored_bytes(model.weights)
    return Measure(compiled.memory_analysis().temp_size_in_bytes, cost, overhead, model.config.layers)


def _kernel_shares(model: jitney.Model, call: Call, held: float) -> Callable[[int], float]:
    """A kernel reads one layer: of a pool the pages that are held, and of a mixture the experts that can be chosen."""
    shares = {
        _nbytes(pool): held / len(pool) for pool in (*call.state.cache.keys.values(), *call.state.cache.values.values())
    }
    chosen = max(getattr(spec.feed_forward, "chosen", 0) for spec in model.config.layer_specs)
    pairs = chosen * call.tokens * len(call.state.lengths)
    for weight in jax.tree.leaves(call.weights, is_leaf=lambda node: isinstance(node, Packed)):
        if isinstance(weight, Packed):
            experts = min(1, pairs / weight.shape[0]) if pairs and len(weight.shape) == 3 else 1
            shares |= {_nbytes(array): experts / len(array) for array in jax.tree.leaves(weight.parts)}
    return lambda size: shares.get(size, 1)


def _nbytes(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def report(label: str, backend: str, program: str, rows: int, found: Measure, largest: int = 0) -> None:
    totals = found.cost.totals
    cells = (
        *(label, backend, program, rows, f"{found.temporary / 1e9:.2f}", f"{found.cost.moved.total() / 1e9:.2f}"),
        *(f"{found.overhead:.2f}", totals["launches"], f"{found.in_a_layer('launches'):.0f}", totals["conditionals"]),
        *(f"{found.in_a_layer(what):.2g}" for what in ("conditionals", "dynamic loops")),
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    for name, count in found.cost.moved.most_common(largest):
        print(f"    {count / 1e9:8.3f} GB  {name}")


def broken_limits(positions: int) -> Iterator[str]:
    """Compiles what docs/accelerators.md sets limits for."""
    steps = list(itertools.product(("decode", "speculate"), (1, 32)))
    cases = [("8b", "BF16", "xla", *step, 1.3) for step in steps]
    cases += [("8b", "Q8_0", "xla", program, 1, 1.5) for program in ("decode", "speculate")]
    cases += [("8b", weights, "pallas", *step, 1.3) for weights in WEIGHT_TYPES for step in steps]
    cases += [("30b-a3b", "Q4_K_M", b, p, 1, None) for b in ("xla", "pallas") for p in ("decode", "prefill")]
    for shape, weights, backend, program, rows, most in cases:
        found = measure(random_model(shape, weights), backend, program, rows, positions, "fast")
        report(f"{shape} {weights}", backend, program, rows, found)
        case = f"{program} of {rows} rows, {shape} in {weights} on {backend}"
        if not found.cost.in_layers["launches"] or (most and found.overhead < 0.85):
            yield f"{case}: the program's text was not understood"
        if most and found.overhead > most:
            yield f"{case}: moves {found.overhead:.2f} times its weights, where {most} is the limit"
        if not most and found.in_a_layer("launches") > 60:
            yield f"{case}: has {found.in_a_layer('launches'):.0f} launches in a layer, where 60 is the limit"
        if found.cost.in_layers["conditionals"] or (backend == "pallas" and found.cost.in_layers["dynamic loops"]):
            yield f"{case}: has a conditional or a dynamic loop in a layer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"a model, or one of the shapes {', '.join(SHAPES)}")
    parser.add_argument("--weights", nargs="+", choices=WEIGHT_TYPES, default=["BF16"], help="of a shape")
    parser.add_argument("--backend", nargs="+", choices=("xla", "pallas"), default=["xla", "pallas"])
    parser.add_argument("--program", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--rows", nargs="+", type=int, help=f"by default {ROWS}")
    parser.add_argument(
        "--positions", type=int, default=2048, help="that a decoding row holds, with room for twice that"
    )
    parser.add_argument("--precision", choices=("exact", "fast"), help="by default exact for scoring, and else fast")
    parser.add_argument("--largest", type=int, default=0, metavar="N", help="list the N operations that move most")
    parser.add_argument("--tpu", action="store_true", help="also lower each program for a TPU")
    parser.add_argument("--limits", action="store_true", help="check the limits, and exit 1 if one is broken")
    given = parser.parse_args()
    if not (given.models or given.limits):
        parser.error("name a model or a shape, or give --limits")
    jax.config.update("jax_platforms", "cpu")
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for name in given.models:
        for weights in given.weights if name in SHAPES else [""]:
            model = random_model(name, weights) if weights else jitney.load(name, lazy=True)
            for backend, program in itertools.product(given.backend, given.program):
                precision = given.precision or ("exact" if program == "score" else "fast")
                for rows in given.rows or ROWS[program]:
                    found = measure(model, backend, program, rows, given.positions, precision)
                    if given.tpu:
                        tpu = AbsentPlacement.of("tpu", backend)
                        call_of(model, tpu, program, precision, rows, 2 * given.positions).for_tpu()
                    report(f"{name} {weights}".strip(), backend, program, rows, found, given.largest)
    if given.limits and (broken := list(broken_limits(given.positions))):
        sys.exit("\n".join(broken))


if __name__ == "__main__":
    main()
