"""Alternating measurements. The machine's speed drifts, so only ratios taken within a round count."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Comparison:
    subject: str
    measure: str
    ours: float
    theirs: float
    ratio: float  # the median of the rounds' own ratios


def files_in(folder: Path, pattern: str = "*.gguf") -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: path.stat().st_size)


def prompt(length: int) -> list[int]:
    return np.random.default_rng(0).integers(100, 30_000, length).tolist()


def rate(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def alternate(rounds: int, *contenders: Callable[[], float]) -> np.ndarray:
    """`[rounds, contenders]` results. The pause lets each one's spinning threads go to sleep."""

    def run(contender: Callable[[], float]) -> float:
        time.sleep(0.05)
        return contender()

    return np.array([[run(contender) for contender in contenders] for _ in range(rounds)])


def compared(subject: str, measure: str, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
    found = Comparison(subject, measure, *(statistics.median(x) for x in (ours, theirs, ours / theirs)))
    print(f"{subject}, {measure}: {found.ours:.2f} / {found.theirs:.2f} = {found.ratio:.2f}", flush=True)
    return found


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def ratio_table(found: Sequence[Comparison], ours: str, theirs: str) -> str:
    rows = [(c.subject, c.measure, f"{c.ours:.1f}", f"{c.theirs:.1f}", f"**{c.ratio:.2f}**") for c in found]
    return table(("Model", "Measure", ours, theirs, "Ratio"), rows)
