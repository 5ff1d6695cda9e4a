"""One choice of an answer in OpenAI's two formats, whole or as the parts of a stream."""

import codecs
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from jitney.engine.results import Token, Turn
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.text.tool_calls import ToolCall

Json = dict[str, Any]
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    text: str
    offsets: list[int]  # where each token starts in the text

    @staticmethod
    def of(tokenizer: Tokenizer, prompt: str | list[int], parse_special: bool) -> "EncodedPrompt":
        if isinstance(prompt, str):
            ids, spans = tokenizer.encode_with_offsets(prompt, parse_special=parse_special)
            return EncodedPrompt(ids, prompt, [start for start, _ in spans])
        # A character that the ids leave unfinished belongs to the completion.
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pieces = [utf8.decode(tokenizer.token_bytes(token)) for token in prompt]
        return EncodedPrompt(prompt, "".join(pieces), [0, *accumulate(map(len, pieces[:-1]))])


class ChatChoice:
    id_prefix, whole_object, part_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs
        self._opened = False

    def whole(self, tokens: list[Token], turn: Turn) -> Json:
        message: Json = {"role": "assistant", "content": turn.text, "refusal": None}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.tool_calls:
            message |= {"content": turn.text or None, "tool_calls": list(map(_call, turn.tool_calls))}
        return self._choice({"message": message}, tokens, turn)

    def parts(self, tokens: list[Token], turn: Turn | None) -> Iterator[Json]:
        """A call is sent only when it is whole, since one that turns out to be malformed could not be taken back."""
        if not self._opened:
            self._opened = True
            yield self._choice({"delta": {"role": "assistant", "content": ""}}, [])
        for token in tokens:
            delta = {"reasoning_content": token.reasoning} if token.reasoning else {}
            if token.text or (self._logprobs and not delta):
                delta["content"] = token.text
            if delta:
                yield self._choice({"delta": delta}, [token])
        if turn is not None:
            for index, call in enumerate(turn.tool_calls or ()):
                yield self._choice({"delta": {"tool_calls": [{"index": index, **_call(call)}]}}, [])
            yield self._choice({"delta": {}}, [], turn)

    def _choice(self, content: Json, tokens: list[Token], turn: Turn | None = None) -> Json:
        logprobs = {"content": [self._assessed(token) for token in tokens], "refusal": None} if self._logprobs else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": _finish_reason(turn)}

    def _assessed(self, token: Token) -> Json:
        top = [self._entry(*pair) for pair in token.top_logprobs]
        return {**self._entry(token.id, token.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": _spelling(data), "logprob": _finite(logprob), "bytes": list(data)}


class TextChoice:
    """`scored` is filled with the prompt's tokens after the first before any method is called, if they are needed."""

    id_prefix, whole_object, part_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        logprobs: bool,
        prompt: EncodedPrompt,
        echo: bool,
        scored: Sequence[Token],
    ) -> None:
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs
        self._prompt, self._owes_echo, self._scored = prompt, echo, scored
        # A token's own `text` cannot place it, since text is held back while it may begin a stop string.
        self._detokenizer, self._offset = tokenizer.stream(prompt.ids), len(prompt.text)

    def whole(self, tokens: list[Token], turn: Turn | None) -> Json:
        """Everything that has not been given out yet."""
        echo, self._owes_echo = self._owes_echo, False
        return {
            "index": self._index,
            "text": (self._prompt.text if echo else "") + "".join(token.text for token in tokens),
            "logprobs": self._table(tokens, echo) if self._logprobs else None,
            "finish_reason": _finish_reason(turn),
        }

    def parts(self, tokens: list[Token], turn: Turn | None) -> Iterator[Json]:
        if self._owes_echo:
            yield self.whole([], None)
        for token in tokens:
            if token.text or self._logprobs:
                yield self.whole([token], None)
        if turn is not None:
            yield self.whole([], turn)

    def _table(self, tokens: list[Token], echo: bool) -> Json:
        ids, offsets = (list(self._prompt.ids), list(self._prompt.offsets)) if echo else ([], [])
        for token in tokens:
            ids.append(token.id)
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token.id))
        # Nothing predicts a prompt's first token.
        assessed: Sequence[Token | None] = [None, *self._scored, *tokens] if echo else tokens
        return {
            "tokens": [_spelling(self._tokenizer.token_bytes(token)) for token in ids],
            "token_logprobs": [token and _finite(token.logprob) for token in assessed],
            "top_logprobs": [token and self._top(token) for token in assessed],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """Of two ids with one spelling the likelier stays, since lm-eval takes the largest value for the best."""
        top: dict[str, float] = {}
        for other, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            top.setdefault(_spelling(self._tokenizer.token_bytes(other)), _finite(logprob))
        return top


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Mistral's templates insist on nine letters or digits.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def _finish_reason(turn: Turn | None) -> str | None:
    if turn is None:
        return None
    if turn.finish_reason != "stop":
        return "length"
    return "tool_calls" if turn.tool_calls else "stop"
