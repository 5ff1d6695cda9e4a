"""The whole report on the GPU or TPU that JAX finds: are Jitney's numbers right, do they repeat, and how fast is it?

    python experiments/accelerator.py
    python experiments/accelerator.py --shape tiny    # tries the script on a CPU

It downloads nothing: the weights are random. Each measurement has a process of its own, so that no two share the
device's memory or a compiled program. One that fails, or finds the time used up, is reported and the rest go on.
The exit status is 1 unless every check was made and passed. docs/accelerators.md explains the tables.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Any

from devices import agreement, speed
from devices.shapes import WEIGHT_TYPES

# For each of `agreement`'s distances, what it measures and the most that it may be. TF32 products fail the first two.
CHECKS = {
    "transformers": ("`exact` against transformers, tiny models", 1e-4),
    "exact": ("`exact` against the CPU", 1e-3),
    "fast": ("`fast` against the CPU's `exact`", 0.15),
    "batches": ("`fast` across batch sizes, decoded, verified and scored", 0.15),
}


class Errands:
    """Runs each function in a new process, until a deadline."""

    def __init__(self, minutes: float) -> None:
        self._deadline = time.monotonic() + 60 * minutes

    def run(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None, and prints why, if there is no result."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                return pool.submit(function, *arguments).result(max(0, self._deadline - time.monotonic()))
            except TimeoutError:
                reason = "out of time; --minutes allows more"
            except Exception as error:
                reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            for process in multiprocessing.active_children():
                process.kill()
        row(label, f"not measured ({reason})")
        return None


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def check(errands: Errands, shape: str, where: dict[str, Any], processes: int) -> bool:
    backend = where["backend"]
    if not (found := errands.run(backend, agreement.agreement, shape, where)):
        return False
    passed = []
    for name, (what, most) in CHECKS.items():
        most = 0 if (name, backend) == ("batches", "pallas") else most
        passed.append(found[name] <= most)
        row(backend, what, f"{found[name]:.2g} nats", most, "passed" if passed[-1] else "FAILED")
    digests = [errands.run(backend, agreement.digest, shape, where) for _ in range(processes - 1)]
    if not all(digests):
        return False
    results = len({found["digest"], *digests})
    row(backend, f"results of {processes} processes", f"{results} distinct", 1, "passed" if results == 1 else "FAILED")
    return all(passed) and results == 1


def time_all(errands: Errands, shape: str, work: speed.Workload, device: dict[str, Any], places: list[dict]) -> None:
    heading("Weights", "Back end", "Work", "Tokens/s", "Times transformers in BF16", "Share of one device's ceiling")
    theirs = errands.run("transformers", speed.time_transformers, shape, work, device["platform"]) or {}
    for name, rate in theirs.items():
        row("BF16", "transformers", name, f"{rate:,.0f}", "", "")
    for weights in WEIGHT_TYPES:
        costs = speed.token_costs(shape, weights)
        costs["batched decode"] = costs["decode"] / work.batch
        for where in places:
            rates = errands.run(f"{weights}, {where['backend']}", speed.time_jitney, shape, weights, work, where)
            for name, rate in (rates or {}).items():
                ceiling = "bandwidth" if "decode" in name else "peak"
                share = f"{rate * costs[name] / device[ceiling]:.0%} of the {ceiling}"
                row(
                    weights,
                    where["backend"],
                    name,
                    f"{rate:,.0f}",
                    f"{rate / theirs[name]:.2f}" if theirs else "",
                    share,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=("tiny", "1b", "8b"), default="8b", help="8b needs 24 GB on the device")
    parser.add_argument("--backend", nargs="+", choices=("xla", "pallas"), default=["xla", "pallas"])
    parser.add_argument("--mesh", help="such as data=4,model=2")
    parser.add_argument("--processes", type=int, choices=range(2, 11), default=5, help="that must give the same bits")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which nothing more is measured")
    given = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # a stored program would hide a compiler that varies
    errands, work = Errands(given.minutes), speed.TRIAL if given.shape == "tiny" else speed.FULL
    if not (device := errands.run("the device", speed.ceilings, work)):
        sys.exit(1)
    print(f"{device['kind']}, JAX {version('jax')}, the {given.shape} shape, {work}")
    print(f"A copy moves {device['bandwidth'] / 1e9:,.0f} GB/s, and a matmul does {device['peak'] / 1e12:.3g} TFLOP/s.")
    places = [{"backend": backend, "mesh": given.mesh, "device": device["platform"]} for backend in given.backend]
    heading("Back end", "Check", "Found", "Limit", "Result")
    passed = [check(errands, given.shape, where, given.processes) for where in places]
    time_all(errands, given.shape, work, device, places)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
