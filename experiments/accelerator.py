"""The whole report on the GPU or TPU that JAX finds: are Jitney's numbers right, do they repeat, and how fast is it?

    python experiments/accelerator.py
    python experiments/accelerator.py --shape tiny    # tries the script on a CPU

It downloads nothing: the weights are random. Each measurement has a process of its own, so that no two checks share a
compiled program, and each speed has the device to itself. One that fails, hangs or finds the time used up is reported,
and the rest go on. The exit status is 1 unless every check was made and passed.
docs/accelerators.md explains the tables.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

from devices import agreement, speed
from devices.shapes import WEIGHT_TYPES

from jitney.model.cores import default_threads

MOST_AT_ONCE = 12  # processes that share a GPU
LATE = "out of time; --minutes allows more"
# For each of `agreement`'s distances, what it measures and the most that it may be. TF32 products fail the first two.
CHECKS = {
    "transformers": ("`exact` against transformers, tiny models", 1e-4),
    "exact": ("`exact` against the CPU", 1e-3),
    "fast": ("`fast` against the CPU's `exact`", 0.15),
    "batches": ("`fast` across batch sizes, decoded, verified and scored", 0.15),
}


class Errands:
    """Runs each function in a new process, until a deadline. One that hangs takes at most half the time."""

    def __init__(self, minutes: float) -> None:
        self._deadline, self._most = time.monotonic() + 60 * minutes, 30 * minutes

    def run(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None, and prints why, if there is no result. Several threads may call it."""
        result, reason = self._in_a_process(function, arguments) if self._left() else (None, LATE)
        if reason:
            row(label, f"not measured ({reason})")
        return result

    def _left(self) -> float:
        return max(0, min(self._most, self._deadline - time.monotonic()))

    def _in_a_process(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, str]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_answer, args=(theirs, function, arguments), daemon=True)
        process.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(self._left()) else (None, LATE)
        except EOFError:
            process.join()
            return None, f"its process ended with status {process.exitcode}"
        finally:
            process.join(min(self._left(), 5))
            process.kill()
            process.join()


def _answer(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        pipe.send((function(*arguments), ""))
    except Exception as error:
        pipe.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |\n", end="", flush=True)  # in one piece, among threads


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def start_checks(start: Callable[..., Future], shape: str, where: dict, processes: int) -> Callable[[], bool]:
    """Returns a function that waits for the results, prints them, and tells whether all were made and passed."""
    backend = where["backend"]
    functions = agreement.across_batches, agreement.from_transformers, agreement.from_the_cpu  # the longest first
    distances = [start(f"{backend}, {each.__name__}", each, shape, where) for each in functions]
    digests = [start(f"{backend}, digest", agreement.digest, shape, where) for _ in range(processes)]

    def judged(what: str, found: str, most: float, passed: bool) -> bool:
        row(backend, what, found, most, "passed" if passed else "FAILED")
        return passed

    def report() -> bool:
        found = {name: value for each in distances for name, value in (each.result() or {}).items()}
        results, passed = {each.result() for each in digests}, []
        for name, (what, most) in CHECKS.items():
            most = 0 if (name, backend) == ("batches", "pallas") else most
            passed.append(name in found and judged(what, f"{found[name]:.2g} nats", most, found[name] <= most))
        what = f"results of {processes} processes"
        return None not in results and judged(what, f"{len(results)} distinct", 1, len(results) == 1) and all(passed)

    return report


def check_all(errands: Errands, given: argparse.Namespace, places: list[dict], at_once: int, folder: str) -> bool:
    """The checks spend their time compiling and need little memory, so they share a device with the rehearsals."""
    heading("Back end", "Check", "Found", "Limit", "Result")
    with mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false"), ThreadPoolExecutor(at_once) as pool:
        start = partial(pool.submit, errands.run)
        reports = [start_checks(start, given.shape, where, given.processes) for where in places]
        for where, weights in itertools.product(places, WEIGHT_TYPES if at_once > 1 and not given.mesh else ()):
            label = f"{where['backend']}, compiling {weights} ahead"
            start(label, speed.compile_jitney, given.shape, weights, workload(given.shape), where, folder)
        passed = [report() for report in reports]
    return all(passed)


def time_all(errands: Errands, shape: str, device: dict[str, Any], places: list[dict], folder: str) -> None:
    heading("Weights", "Back end", "Work", "Tokens/s", "Times transformers in BF16", "Share of one device's ceiling")
    work = workload(shape)
    theirs = errands.run("transformers", speed.time_transformers, shape, work, device["platform"]) or {}
    for name, rate in theirs.items():
        row("BF16", "transformers", name, f"{rate:,.0f}", "", "")
    for where, weights in itertools.product(places, WEIGHT_TYPES):
        backend, costs = where["backend"], speed.token_costs(shape, weights, work)
        rates = errands.run(f"{weights}, {backend}", speed.time_jitney, shape, weights, work, where, folder)
        for name, rate in (rates or {}).items():
            ceiling = "bandwidth" if "decode" in name else "peak"
            share = f"{rate * costs[name] / device[ceiling]:.0%} of the {ceiling}"
            row(weights, backend, name, f"{rate:,.0f}", f"{rate / theirs[name]:.2f}" if theirs else "", share)


def workload(shape: str) -> speed.Workload:
    return speed.TRIAL if shape == "tiny" else speed.FULL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=("tiny", "1b", "8b"), default="8b", help="8b needs 24 GB on the device")
    parser.add_argument("--backend", nargs="+", choices=("xla", "pallas"), default=["xla", "pallas"])
    parser.add_argument("--mesh", help="such as data=4,model=2")
    parser.add_argument("--processes", type=int, choices=range(2, 11), default=5, help="that must give the same bits")
    parser.add_argument("--at-once", type=int, help="checks; by default one for each core on a GPU, and else 1")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which nothing more is measured")
    given = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # a stored program would hide a compiler that varies
    errands, work = Errands(given.minutes), workload(given.shape)
    if not (device := errands.run("the device", speed.ceilings, work)):
        sys.exit(1)
    print(f"{device['kind']}, JAX {version('jax')}, the {given.shape} shape, {work}")
    print(f"A copy moves {device['bandwidth'] / 1e9:,.0f} GB/s, and a matmul does {device['peak'] / 1e12:.3g} TFLOP/s.")
    places = [{"backend": backend, "mesh": given.mesh, "device": device["platform"]} for backend in given.backend]
    # Only one process can open a TPU.
    shared = device["platform"] == "gpu" and not given.mesh
    at_once = given.at_once or (min(default_threads(), MOST_AT_ONCE) if shared else 1)
    with tempfile.TemporaryDirectory() as folder:
        passed = check_all(errands, given, places, at_once, folder)
        time_all(errands, given.shape, device, places, folder)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
