"""From the scores of tokens to the figures that are reported. Every sum is in float64, in the text's order."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import special

RESAMPLES = 2000
SEED = 0
FEW_PASSAGES = 30

Bounds = tuple[float, float]
PerPassage = Sequence[Float[np.ndarray, "_N"]]  # a value for each scored token, in an array for each passage


@dataclass(frozen=True)
class Figures:
    """A figure is None where there is too little to estimate it from, and infinite past the range of a float."""

    perplexity: float
    stderr: float | None  # as llama.cpp prints it, which takes the tokens to be independent
    interval: Bounds | None  # 95%, taking whole windows or documents to be independent
    nll: float  # the sum, in nats
    tokens: int
    words: int
    bytes: int
    word_perplexity: float | None
    byte_perplexity: float | None
    bits_per_byte: float | None


def figures(logprobs: PerPassage, words: int, size: int) -> Figures:
    tokens, nll = sum(map(len, logprobs)), -total(logprobs)
    perplexity, error, bounds = _exp(nll / tokens), standard_error(logprobs), interval(logprobs)
    return Figures(
        perplexity=perplexity,
        stderr=None if error is None else perplexity * error,
        interval=None if bounds is None else (max(1.0, _exp(-bounds[1])), _exp(-bounds[0])),
        nll=nll,
        tokens=tokens,
        words=words,
        bytes=size,
        word_perplexity=_exp(nll / words) if words else None,
        byte_perplexity=_exp(nll / size) if size else None,
        bits_per_byte=nll / size / math.log(2) if size else None,
    )


def total(values: PerPassage) -> float:
    """Correctly rounded, so no grouping of the tokens changes it."""
    return math.fsum(value for passage in values for value in passage.tolist())


def mean(values: PerPassage) -> float:
    return total(values) / sum(map(len, values))


def standard_error(values: PerPassage) -> float | None:
    """Of the mean over tokens."""
    count, centre = sum(map(len, values)), mean(values)
    if count < 2 or not math.isfinite(centre):
        return None
    squares = math.fsum((value - centre) ** 2 for passage in values for value in passage.tolist())
    return math.sqrt(squares / (count - 1) / count)


def interval(values: PerPassage) -> Bounds | None:
    """The 95% interval of the mean over tokens. It takes passages whole, as their tokens correlate.

    Resampling a few passages never leaves their range, and two would cover the truth half the time. So few get
    Student's t on the jackknife's standard error, and many the percentile bootstrap, which follows their skew.
    """
    sums, counts = np.array([total([passage]) for passage in values]), np.array(list(map(len, values)))
    if len(values) < 2 or not np.isfinite(sums).all():
        return None
    if len(values) < FEW_PASSAGES:
        freedom, centre = len(values) - 1, mean(values)
        error = math.sqrt(freedom * np.var((sums.sum() - sums) / (counts.sum() - counts)))
        margin = float(special.stdtrit(freedom, 0.975)) * error
        return centre - margin, centre + margin
    random = np.random.default_rng(SEED)
    picks = (random.integers(len(values), size=len(values)) for _ in range(RESAMPLES))
    low, high = np.quantile([sums[pick].sum() / counts[pick].sum() for pick in picks], [0.025, 0.975])
    return float(low), float(high)


def _exp(value: float) -> float:
    return math.exp(value) if value < math.log(sys.float_info.max) else math.inf
