"""A turn in flight: its admission, its text and its stops."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitney.decode.processors import States
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Interval
from jitney.engine.edits import NO_EDITS, EditSet
from jitney.engine.generation.grammars import matcher_for
from jitney.engine.generation.reply_grammar import reply_constraint
from jitney.engine.generation.stops import StopMatcher, spelled_controls
from jitney.engine.results import Alternatives, FinishReason, Route, Speculation, Timings, Token, Turn
from jitney.engine.settings import Settings, checked_ids, real, says_stop, whole
from jitney.model.errors import JitneyError
from jitney.model.text.chat import ChatPrompt, checked_arguments
from jitney.model.text.piecewise import TooManyTokens

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | ChatPrompt
OnToken = Callable[[Token], object]


def encode_prompt(
    engine: Engine,
    prompt: Prompt,
    parse_special: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    index: int | None = None,
    answered: bool = True,
) -> ChatPrompt:
    """The ids of text, ids or chat messages, if they leave room to answer, and where a checkpoint would serve best."""
    tokenizer, most = engine.model.tokenizer, engine.context - answered
    name = "the prompt" if index is None else f"prompt {index}"

    def refusal(count: object) -> JitneyError:
        return JitneyError(
            f"{name} has {count} tokens; with a context of {engine.context} it must have from 1 to {most}"
            + ", to leave room for an answer" * answered
        )

    if isinstance(prompt, bytes | Mapping) or not (isinstance(prompt, ChatPrompt) or hasattr(prompt, "__len__")):
        raise JitneyError(f"a prompt is text, a list of ids or a list of messages, not {type(prompt).__name__}")
    given: Any = prompt
    is_chat = not isinstance(prompt, ChatPrompt) and len(prompt) and isinstance(prompt[0], Mapping)
    if chat_template_kwargs and not is_chat:
        raise JitneyError(f"chat_template_kwargs needs a list of messages, which {name} is not")
    try:
        if is_chat:
            given = tokenizer.encode_chat(given, most=most, **checked_arguments(chat_template_kwargs))
        elif isinstance(prompt, str):
            given = tokenizer.encode(prompt, parse_special=parse_special, most=most) if prompt else []
    except TooManyTokens as error:
        raise refusal(error.count) from None
    ids = given.tokens if isinstance(given, ChatPrompt) else given
    if not 0 < len(ids) <= most:
        raise refusal(len(ids))
    chat = given if isinstance(given, ChatPrompt) else ChatPrompt(ids, len(ids))
    return ChatPrompt(checked_ids(ids, engine.network.vocab_size), min(chat.history, len(ids) - 1), chat.reply)


class Job:
    """`turn` is None until the job has ended. `cancel` may be called from any thread.

    A job that fails by itself, as when no token is left to choose, ends as cancelled and has an `error`.
    """

    def __init__(
        self,
        engine: Engine,
        prompt: ChatPrompt,
        settings: Settings,
        on_token: OnToken | None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        edits: EditSet = NO_EDITS,
    ) -> None:
        self.prompt, self.settings, self.edits = prompt, settings, edits
        self.turn: Turn | None = None
        self.error: JitneyError | None = None
        self.processor_states: States | None = None
        self.generated: list[Token] = []
        self.text = ""
        self.streamed = True  # whether the caller may read the text before the turn ends
        self.reused: int | None = None
        self.timings = Timings()
        self.speculation: Speculation | None = None
        wanted = engine.context if settings.max_tokens is None else len(prompt.tokens) + settings.max_tokens
        self.limit = min(wanted, engine.context)
        self._at_limit: FinishReason = "context" if settings.max_tokens is None or wanted > self.limit else "length"
        tokenizer, vocabulary = engine.model.tokenizer, engine.network.vocab_size
        own = () if settings.ignore_eos else tokenizer.stop_ids
        self.stop_ids = frozenset({*own, *checked_ids(settings.stop_tokens, vocabulary)})
        for token, _ in settings.logit_bias:
            whole("an id in logit_bias", token, 0, vocabulary - 1)
        constraint = reply_constraint(prompt.reply, settings.constraint, tokenizer)
        self.matcher = matcher_for(constraint, tokenizer, vocabulary, len(prompt.tokens), self.stop_ids)
        if settings.top_logprobs > vocabulary:
            raise JitneyError(f"top_logprobs is {settings.top_logprobs}, more than the model has tokens")
        self.finish_reason: FinishReason | None = "length" if settings.max_tokens == 0 else None
        self._trace, self._on_token, self._cancel, self._cancelled = engine.trace, on_token, cancel, False
        self._deadline = (
            math.inf if timeout is None else time.monotonic() + real("timeout", timeout, -math.inf, math.inf)
        )
        self._reader = tokenizer.reader(prompt)
        self._stops = StopMatcher(settings.stop, spelled_controls(settings.stop, tokenizer))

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
        if math.isnan(sampling_logprob):
            return self._fail()
        reasoned = len(self._reader.reasoning)
        text = self._stops.push("" if token_id in self.stop_ids else self._reader.push(token_id), token_id)
        ended = token_id in self.stop_ids or self._stops.stopped
        if ended or len(self.prompt.tokens) + len(self.generated) + 1 >= self.limit:
            text += self._rest()
            self.finish_reason = "stop" if ended or self._stops.stopped else self._at_limit
        self.generated.append(Token(token_id, text, logprob, sampling_logprob, top, self._reader.reasoning[reasoned:]))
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
        self.matcher = self.processor_states = None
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
            reasoning=self._reader.reasoning or None,
            tool_calls=self._reader.calls or None,
        )

    def _fail(self) -> None:
        if self.matcher and self.matcher.error:
            self.error = JitneyError(f"the constraint failed after {len(self.generated)} tokens: {self.matcher.error}")
        else:
            self.error = JitneyError("the logit bias and the logits processors left NaN, or no token to choose")
        self.cancel()

    def result(self) -> Turn:
        """The turn of a job that has ended. Raises its error, if it has one."""
        if self.error:
            raise self.error
        assert self.turn is not None
        return self.turn

    def _rest(self) -> str:
        """The text that was being held back."""
        if self._stops.stopped:
            return ""
        text = self._stops.push(self._reader.flush())
        return text if self._stops.stopped else text + self._stops.flush()
