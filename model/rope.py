"""Rotary position embeddings: the frequencies, with each kind of scaling.

The arithmetic is float32, in transformers' order: far into a context a frequency's last bit shows in the angle.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class Yarn:
    """Peng et al. 2023: pairs with over `fast` turns in the original context are kept; under `slow`, scaled."""

    fast: float
    slow: float
    truncate: bool


@dataclass(frozen=True)
class Rope:
    size: int  # values rotated in each head
    base: float
    original_context: int
    factor: float = 1.0  # divides the positions: for every pair, or for YaRN's slow ones
    yarn: Yarn | None = None
    gain: float = 1.0  # on the cosine and the sine
    divisors: tuple[float, ...] = ()  # one for each pair: llama3's, or longrope's short factors
    long_divisors: tuple[float, ...] = ()  # longrope's, for a context beyond the original

    def frequencies(self, long: bool = False) -> Float[np.ndarray, "R"]:
        spans = spans_of(self.size, self.base)
        if self.divisors:
            spans = np.array(self.long_divisors if long else self.divisors, np.float32) * spans
        if self.yarn is None:
            return 1 / spans / self.factor
        kept = 1 - self._ramp(self.yarn)
        return 1 / (self.factor * spans) * (1 - kept) + 1 / spans * kept

    def _ramp(self, yarn: Yarn) -> Float[np.ndarray, "R"]:
        def pair_that_turns(times: float) -> float:
            return self.size * math.log(self.original_context / (times * 2 * math.pi)) / (2 * math.log(self.base))

        low, high = pair_that_turns(yarn.fast), pair_that_turns(yarn.slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        return np.clip((np.arange(self.size // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def spans_of(size: int, base: float) -> Float[np.ndarray, "R"]:
    """The positions each pair takes to turn one radian. The power is rounded from float64, the same on any machine."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    return (base ** exponents.astype(np.float64)).astype(np.float32)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
