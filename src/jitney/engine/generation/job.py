"""A turn in flight: its admission, its text and its stops."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Interval
from jitney.engine.generation.stops import StopMatcher
from jitney.engine.results import Alternatives, FinishReason, Route, Speculation, Timings, Token, Turn
from jitney.engine.settings import Settings, checked_ids, real, says_stop
from jitney.model.errors import JitneyError
from jitney.model.text.chat import ChatPrompt

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | ChatPrompt
OnToken = Callable[[Token], object]


def encode_prompt(engine: Engine, prompt: Prompt, parse_special: bool = False, index: int | None = None) -> ChatPrompt:
    """The ids of text, ids or chat messages, if they leave room to answer, and where a checkpoint would serve best."""
    tokenizer = engine.model.tokenizer
    if isinstance(prompt, bytes | Mapping) or not (isinstance(prompt, ChatPrompt) or hasattr(prompt, "__len__")):
        raise JitneyError(f"a prompt is text, a list of ids or a list of messages, not {type(prompt).__name__}")
    given: Any = prompt
    if isinstance(prompt, str):
        given = tokenizer.encode(prompt, parse_special=parse_special) if prompt else []
    elif not isinstance(prompt, ChatPrompt) and len(prompt) and isinstance(prompt[0], Mapping):
        given = tokenizer.encode_chat(given)
    ids = given.tokens if isinstance(given, ChatPrompt) else given
    if not 0 < len(ids) < engine.context:
        name = "the prompt" if index is None else f"prompt {index}"
        raise JitneyError(
            f"{name} has {len(ids)} tokens; with a context of {engine.context} it must have from 1 to "
            f"{engine.context - 1}, to leave room for an answer"
        )
    history = min(given.history, len(ids) - 1) if isinstance(given, ChatPrompt) else len(ids) - 1
    return ChatPrompt(checked_ids(ids, engine.network.vocab_size), history)


class Job:
    """`turn` is None until the job has ended. `cancel` may be called from any thread."""

    def __init__(
        self,
        engine: Engine,
        prompt: ChatPrompt,
        settings: Settings,
        on_token: OnToken | None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> None:
        self.prompt, self.settings = prompt, settings
        self.turn: Turn | None = None
        self.generated: list[Token] = []
        self.text = ""
        self.streamed = True  # whether the caller may read the text before the turn ends
        self.reused: int | None = None
        self.timings = Timings()
        self.speculation: Speculation | None = None
        wanted = engine.context if settings.max_tokens is None else len(prompt.tokens) + settings.max_tokens
        self.limit = min(wanted, engine.context)
        self._at_limit: FinishReason = "context" if settings.max_tokens is None or wanted > self.limit else "length"
        own = () if settings.ignore_eos else engine.model.tokenizer.stop_ids
        self.stop_ids = frozenset({*own, *checked_ids(settings.stop_tokens, engine.network.vocab_size)})
        if settings.top_logprobs > engine.network.vocab_size:
            raise JitneyError(f"top_logprobs is {settings.top_logprobs}, more than the model has tokens")
        self.finish_reason: FinishReason | None = "length" if settings.max_tokens == 0 else None
        self._trace, self._on_token, self._cancel, self._cancelled = engine.trace, on_token, cancel, False
        self._deadline = (
            math.inf if timeout is None else time.monotonic() + real("timeout", timeout, -math.inf, math.inf)
        )
        self._detokenizer = engine.model.tokenizer.stream(prompt.tokens)
        self._stops = StopMatcher(settings.stop)

    @property
    def tokens(self) -> list[int]:
        """The prompt and what has been delivered: all that a replay needs."""
        return self.prompt.tokens + [token.id for token in self.generated]

    @property
    def watched(self) -> bool:
        """Whether anything but Ctrl-C waits on the host's look between bursts."""
        listeners = self._on_token is not None or self._cancel is not None
        return self.streamed or listeners or self._deadline < math.inf or bool(self.settings.stop)

    def cancel(self) -> None:
        self._cancelled = True

    def poll(self) -> bool:
        """Whether the job is over, by its own stop or by a cancellation."""
        asked = self._cancelled or (self._cancel is not None and self._cancel.is_set())
        if not self.finish_reason and (asked or time.monotonic() >= self._deadline):
            self.finish_reason = "cancelled"
            self.text += self._rest()
        return self.finish_reason is not None

    def deliver(self, token_id: int, logprob: float, sampling_logprob: float, top: Alternatives) -> None:
        text = "" if token_id in self.stop_ids else self._stops.push(self._detokenizer.push(token_id))
        ended = token_id in self.stop_ids or self._stops.stopped
        if ended or len(self.prompt.tokens) + len(self.generated) + 1 >= self.limit:
            text += self._rest()
            self.finish_reason = "stop" if ended or self._stops.stopped else self._at_limit
        self.generated.append(Token(token_id, text, logprob, sampling_logprob, top))
        self.text += text
        if self._on_token is not None:
            start = time.perf_counter()
            if says_stop(self._on_token(self.generated[-1])):
                self.cancel()
            if self._trace:
                self._trace.add("callback", start, time.perf_counter())

    def note_prefill(self, interval: Interval) -> None:
        if self.generated:  # a draft model that catches up, or a replay
            return self.note_time(decode_s=interval.seconds)
        t = self.timings
        started = interval.start if t.prefill_started is None else t.prefill_started
        self.timings = replace(
            t, prefill_s=t.prefill_s + interval.seconds, prefill_started=started, prefill_ended=interval.end
        )

    def note_time(self, *, compile_s: float = 0.0, decode_s: float = 0.0) -> None:
        t = self.timings
        self.timings = replace(t, compile_s=t.compile_s + compile_s, decode_s=t.decode_s + decode_s)

    def conclude(self, route: Route, load_s: float) -> None:
        assert self.finish_reason is not None and self.settings.seed is not None
        settings, generated = self.settings, self.generated
        self.turn = Turn(
            text=self.text,
            tokens=[token.id for token in generated],
            prompt_tokens=len(self.prompt.tokens),
            reused=self.reused or 0,
            finish_reason=self.finish_reason,
            seed=self.settings.seed,
            settings=settings,
            timings=replace(self.timings, load_s=load_s),
            route=route,
            token_logprobs=[token.logprob for token in generated] if settings.logprobs else None,
            sampling_logprobs=[token.sampling_logprob for token in generated] if settings.logprobs else None,
            top_logprobs=[token.top_logprobs for token in generated] if settings.top_logprobs else None,
            speculation=self.speculation,
        )

    def _rest(self) -> str:
        """The text that was being held back."""
        if self._stops.stopped:
            return ""
        text = self._stops.push(self._detokenizer.flush())
        return text if self._stops.stopped else text + self._stops.flush()
