"""The operations that models and loops are written in. Each back end implements all of them.

Activations are float32 `[B, T, ...]`. `live` marks the tokens that are not padding. What an operation returns for
padding is finite and meaningless, and a back end may skip the work.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jitney.model.state import State
from jitney.model.weights.packed import Matrix, Packed

Precision = Literal["exact", "fast"]
Activation = Literal["identity", "silu", "gelu_tanh", "gelu", "sigmoid", "relu"]
Live = Bool[Array, "B T"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Truncation:
    """Each row's temperature and cut-offs. Top-k 0, top-p 1 and min-p 0 are off."""

    temperature: Float[Array, "B"]
    top_k: Int[Array, "B"]
    top_p: Float[Array, "B"]
    min_p: Float[Array, "B"]


class Place(NamedTuple):
    """One layer of one of the cache's pools or recurrent arrays."""

    name: str
    layer: Int[Array, ""] | int


class DeltaInputs(NamedTuple):
    """Value head `h` uses key head `h % G`."""

    queries: Float[Array, "B T G Ck"]
    keys: Float[Array, "B T G Ck"]
    values: Float[Array, "B T H Cv"]
    decay: Float[Array, "B T H"]
    strength: Float[Array, "B T H"]


@dataclass(frozen=True)
class Ops(ABC):
    """A back end at a precision. Hashable, so that it can be a static argument."""

    name: ClassVar[str]
    shape_invariant: ClassVar[bool] = False  # a token's results have the same bits whatever else is in the call
    skips_padding: ClassVar[bool] = False  # padding costs next to no time
    reads_panels: ClassVar[bool] = True  # matrices serve as they were loaded, so the model's own memory can be shared
    uses_xla_matmul: ClassVar[bool] = False  # which takes plain arrays, and on a GPU is cuBLAS
    precision: Precision = "exact"

    @property
    @abstractmethod
    def cache_dtype(self) -> DTypeLike:
        """The type of the keys and values."""

    def lay_out(self, weight: Packed) -> Packed:
        """The weight in the layout that this back end reads fastest. Called once, when it is placed on a device."""
        return weight

    @abstractmethod
    def embed(self, table: Matrix, ids: Int[Array, "B T"], live: Live) -> Float[Array, "B T D"]:
        """Rows of `table`."""

    @abstractmethod
    def linear(
        self,
        x: Float[Array, "B T ... K"],
        weight: Matrix,
        live: Live,
        *,
        bias: Float[Array, "*E N"] | None = None,
        activation: Activation = "identity",
        times: Float[Array, "B T ... N"] | None = None,
        plus: Float[Array, "B T ... N"] | None = None,
        experts: Int[Array, "B T chosen"] | None = None,
    ) -> Float[Array, "B T ... N"]:
        """`activation(x @ weight.T + bias) * times + plus`.

        With `experts`, `weight` is `[E, N, K]`, `x` is `[B, T, K]` or `[B, T, chosen, K]`, and the result is
        `[B, T, chosen, N]`: each token goes through the experts chosen for it, and no others. `bias` is then `[E, N]`.
        """

    @abstractmethod
    def activate(self, x: Float[Array, "B T ... N"], activation: Activation, live: Live) -> Float[Array, "B T ... N"]:
        """The activation by itself, with the bits that it has inside `linear`."""

    @abstractmethod
    def norm(
        self,
        x: Float[Array, "B T ... C"],
        weight: Float[Array, "C"],
        live: Live,
        *,
        epsilon: float,
        bias: Float[Array, "C"] | None = None,
        centre: bool = False,
    ) -> Float[Array, "B T ... C"]:
        """RMS norm over the last axis, or with `centre` layer norm."""

    @abstractmethod
    def rotation(
        self, positions: Int[Array, "B T"], frequencies: Float[Array, "R"], live: Live, *, gain: float = 1.0
    ) -> Float[Array, "B T 2 R"]:
        """`gain` times the cosine and the sine of the float32 angles `position * frequency`."""

    @abstractmethod
    def rotate(
        self, x: Float[Array, "B T H C"], rotation: Float[Array, "B T 2 R"], live: Live, *, interleaved: bool
    ) -> Float[Array, "B T H C"]:
        """Rotates the first 2R values of each head, in pairs (2i, 2i + 1) if `interleaved`, else (i, i + R)."""

    @abstractmethod
    def attend(
        self,
        queries: Float[Array, "B T H C"],
        keys: Float[Array, "B T G C"] | None,
        values: Float[Array, "B T G Cv"] | None,
        state: State,
        place: Place,
        live: Live,
        *,
        scale: float,
        window: Int[Array, ""] | int = 0,
        cap: float = 0.0,
        sinks: Float[Array, "H"] | None = None,
        value_size: int = 0,
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        """Writes the live keys and values after each row's length, then attends causally. Lengths do not move.

        A query sees the last `window` positions, its own included, or all when `window` is 0. The pages before them are
        never read. A token past the end of its row's table is not written, and its result is NaN.

        Without `keys` nothing is written: an earlier layer has written this forward's keys and values at `place`.
        With `value_size` there are no `values`: they are the keys' first `value_size` channels (latent attention).
        With `cap` a scaled score s becomes `cap * tanh(s / cap)`. `sinks` are each head's score for one more position,
        whose value is zero.
        """

    @abstractmethod
    def cached_keys(self, state: State, place: Place) -> Float[Array, "B S G C"]:
        """The keys at `place` in position order. A position that no query can see may hold anything, even NaN."""

    @abstractmethod
    def route(
        self, scores: Float[Array, "B T E"], live: Live, *, chosen: int, normalize: bool
    ) -> tuple[Int[Array, "B T chosen"], Float[Array, "B T chosen"]]:
        """The best experts, best first and lowest id first on a tie, and their softmax among all or themselves.

        With `normalize` the shares sum to 1. They are NaN if any score is.
        """

    @abstractmethod
    def mix(
        self,
        outputs: Float[Array, "B T chosen D"],
        shares: Float[Array, "B T chosen"],
        plus: Float[Array, "B T D"],
        live: Live,
    ) -> Float[Array, "B T D"]:
        """The sum of the experts' outputs, each times its share, and `plus`."""

    @abstractmethod
    def convolve(
        self,
        x: Float[Array, "B T C"],
        filters: Float[Array, "C taps"],
        state: State,
        ring: Place,
        live: Live,
        *,
        activation: Activation = "silu",
    ) -> tuple[Float[Array, "B T C"], State]:
        """Each channel's causal convolution, the last tap being the token's own, activated. Lengths do not move.

        The ring holds the last inputs, `[taps - 1, C]`. A row without live tokens writes nothing, whatever its slot.
        """

    @abstractmethod
    def decay(
        self, x: Float[Array, "B T H"], bias: Float[Array, "H"], rate: Float[Array, "H"], live: Live
    ) -> Float[Array, "B T H"]:
        """`rate * softplus(x + bias)`."""

    @abstractmethod
    def delta_rule(
        self, inputs: DeltaInputs, state: State, ring: Place, live: Live
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        """The gated delta rule on a memory `[H, Ck, Cv]`, kept as `convolve` keeps its inputs.

        Queries and keys are first scaled to unit length. For each token the memory M is multiplied by exp(decay),
        gains `strength * outer(key, value - key @ M)`, and gives `query @ M / sqrt(Ck)`.
        """

    @abstractmethod
    def soft_cap(self, logits: Float[Array, "B T V"], live: Live, *, cap: float) -> Float[Array, "B T V"]:
        """`cap * tanh(logits / cap)`."""

    @abstractmethod
    def log_softmax(self, logits: Float[Array, "B T V"], live: Live) -> tuple[Float[Array, "B T V"], Int[Array, "B T"]]:
        """Log-probabilities, all NaN where any logit is NaN or +inf, and the first id with the largest logit."""

    @abstractmethod
    def penalize(
        self,
        logits: Float[Array, "B T V"],
        history: Int[Array, "B S"],
        lengths: Int[Array, "B T"],
        penalty: Float[Array, "B"],
        last_n: Int[Array, "B"],
        live: Live,
    ) -> Float[Array, "B T V"]:
        """For the ids in `history[length - last_n : length]`: divides positive logits, and multiplies the others."""

    @abstractmethod
    def truncate(self, logits: Float[Array, "B T V"], settings: Truncation, live: Live) -> Float[Array, "B T V"]:
        """Log-probabilities after temperature, top-k, top-p and min-p, in that order: -inf for what is cut.

        Tokens that tie with the last one kept are kept. At temperature 0 or top-k 1 all the mass is on the first
        largest logit. A position with a NaN or +inf logit, or with no finite one, is all NaN.
        """

    @abstractmethod
    def draw(
        self, logprobs: Float[Array, "B T V"], seeds: UInt32[Array, "B 2"], counters: Int[Array, "B T"], live: Live
    ) -> Int[Array, "B T"]:
        """The Gumbel-max sample. Token `v`'s noise comes from Threefry-2x32 of `(v, counter)`, keyed by the seed."""

    @abstractmethod
    def excess(self, first: Float[Array, "B T V"], second: Float[Array, "B T V"], live: Live) -> Float[Array, "B T V"]:
        """`log(max(0, exp(first) - exp(second)))`, without leaving logarithms."""
