"""Judges an accelerator against the CPU before it serves anything."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jitney.decode.scoring import teacher_force_logits
from jitney.engine.device.placement import Placement, host_device, place
from jitney.engine.device.runner import Runner
from jitney.model.errors import ComputeError
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Ops, Precision
from jitney.model.ops.from_file import FromFileOps
from jitney.model.weights.packed import Packed
from jitney.model.weights.unread import Unread, is_unread

PROBE = "The river rose through the night, and by morning the old bridge at the edge of town was under water."
PROBE_TOKENS = 16
THRESHOLDS = {"exact": 0.01, "fast": 0.15}  # nats of `disagreement`


@dataclass(frozen=True)
class _FromFile(Placement):
    """The CPU, for a model that was loaded lazily because it may not fit there."""

    def ops(self, precision: Precision) -> Ops:
        return FromFileOps(precision)

    def put_matrix(self, weight: Packed, module: str) -> Packed:
        return weight if isinstance(weight, Unread) else super().put_matrix(weight, module)


def on_the_cpu(network: Network, weights: Weights, threads: int) -> Runner:
    """The reference to `judge` against."""
    host = _FromFile(host_device(), "xla", threads) if is_unread(weights) else place("cpu", "auto", threads)
    return Runner(network, host.put(weights), host, "exact")


def judge(candidate: Runner, reference: Runner, probe: list[int]) -> None:
    found = disagreement(_logprobs(reference, probe), _logprobs(candidate, probe))
    threshold = THRESHOLDS[candidate.ops.precision]
    if not found <= threshold:
        raise ComputeError(
            f"its log-probabilities differ from the CPU's by {found:.3g} nats, where {threshold} is the most allowed "
            f"for precision {candidate.ops.precision}"
        )


def disagreement(reference: Float[np.ndarray, "T V"], other: Float[np.ndarray, "T V"]) -> float:
    """The absolute difference in log-probability of a token drawn from the reference, averaged over the positions."""
    return float((np.exp(reference) * np.abs(other - reference)).sum(-1).mean())


def _logprobs(runner: Runner, probe: list[int]) -> Float[np.ndarray, "T V"]:
    sequence = runner.cache.open([], len(probe))
    tokens, counts = np.array([[*probe, 0]], np.int32), np.array([len(probe)], np.int32)
    (_, logits), _ = runner.run(teacher_force_logits, [sequence], 1, tokens, counts)
    runner.cache.clear()
    return log_softmax(logits[0])


def log_softmax(logits: Float[np.ndarray, "T V"]) -> Float[np.ndarray, "T V"]:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
