"""What a session returns."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Array, Float, Int

from jitney.engine.settings import Settings
from jitney.model.text.tool_calls import ToolCall

FinishReason = Literal["stop", "length", "context", "cancelled"]
Alternatives = tuple[tuple[int, float], ...]  # (id, log-probability), likeliest first


@dataclass(frozen=True)
class Route:
    device: str
    backend: str
    precision: str
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Timings:
    """Seconds. Prefill and decode are time on the device, without admission, compiling or callbacks.

    Prefill feeds all of the prompt but its last token, which the first decode step feeds. `prefill_started` and
    `prefill_ended` are readings of `time.perf_counter`, or None if nothing needed prefilling.
    """

    load_s: float = 0.0
    compile_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    prefill_started: float | None = None
    prefill_ended: float | None = None


@dataclass(frozen=True)
class Token:
    """A generated token. `text` is what it lets out: text is held back while it may be part of a stop string."""

    id: int
    text: str
    logprob: float  # the model's own
    sampling_logprob: float  # after all the stages of sampling
    top_logprobs: Alternatives
    reasoning: str = ""  # what it adds to `Turn.reasoning`


@dataclass(frozen=True)
class Speculation:
    """A round is one pass of the target, which gives its accepted drafts and one more token."""

    rounds: int
    drafting_rounds: int  # those that had a draft
    drafted: int
    accepted: int
    rejected: int
    acceptance_rate: float  # accepted / drafted; 1.0 before any draft
    recent_acceptance_rate: float  # the mean rate of the last `stats_window` drafting rounds
    stopped: bool  # whether that fell under `min_acceptance_rate`


@dataclass(frozen=True)
class Turn:
    """`tokens` are the new ids, through the one that ended the turn. `text` has no stop token or stop string."""

    text: str
    tokens: list[int]
    prompt_tokens: int
    reused: int  # how many of the prompt's tokens the cache already held
    finish_reason: FinishReason
    seed: int
    settings: Settings
    timings: Timings
    route: Route  # as it was when the turn ended
    token_logprobs: list[float] | None  # with `logprobs=True`
    sampling_logprobs: list[float] | None
    top_logprobs: list[Alternatives] | None  # with `top_logprobs=K`
    speculation: Speculation | None = None  # with a draft
    # Of a chat reply whose format keeps these apart from the answer, such as gpt-oss's.
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    activations: dict[str, Float[Array, "T ..."]] | None = field(default=None, compare=False)  # with `capture`


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """Row `t` of each array belongs to `tokens[t]`, and `logits[t]` predict the token after it."""

    tokens: list[int]
    logits: Float[np.ndarray, "T V"]  # JAX's array under a transformation such as `jax.grad`
    activations: dict[str, Float[Array, "T ..."]]  # by tap


@dataclass(frozen=True)
class Span:
    """Ids to score from index `first` on. Those before it are context."""

    tokens: list[int]
    first: int = 1


@dataclass(frozen=True, eq=False)
class Scores:
    """One entry for each scored token."""

    tokens: list[int]
    token_logprobs: Float[np.ndarray, "N"]
    best: Int[np.ndarray, "N"]  # the id that the model would have chosen
    top_ids: Int[np.ndarray, "N top"]
    top_logprobs: Float[np.ndarray, "N top"]
    group_logprobs: Float[np.ndarray, "N groups"] | None = None
    prefix_token: int | None = None  # the one unscored token that all follow, such as the BOS before a text
    activations: dict[str, Float[Array, "T ..."]] | None = field(default=None, compare=False)  # with `capture`

    @property
    def logprob(self) -> float:
        """The correctly rounded float64 sum. NaN if no token was scored, since 0 would mean certainty."""
        return math.fsum(self.token_logprobs.tolist()) if self.tokens else math.nan

    @property
    def is_greedy(self) -> bool:
        """Whether greedy decoding would have given these tokens. False if there are none."""
        return bool(self.tokens) and self.best.tolist() == self.tokens
