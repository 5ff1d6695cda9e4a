"""Sorts the tokens of a reply into its reasoning, its answer and its calls of tools, as they arrive."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from jitney.model.text.detokenizer import Detokenizer
from jitney.model.text.markers import Marker, unfinished
from jitney.model.text.reply_format import HARMONY, ReplyFormat
from jitney.model.text.tool_calls import HARMONY_CALL, CallSyntax, ToolCall

T = TypeVar("T")
Waits = Generator[None, None, T]  # a step that pauses whenever it needs more text

# Inside the reader a control token is one lone surrogate, which decoding never gives: text cannot imitate it.
_FIRST_SIGN = 0xD800
_SIGNS = re.compile("[\ud800-\udfff]")


class ReplyReader:
    """Decodes like a `Detokenizer`, but gives out only the answer. The rest gathers in `reasoning` and `calls`.

    Without a format, everything is the answer. A call that is not well-formed stays in the answer as it was written.
    """

    def __init__(self, detokenizer: Detokenizer, form: ReplyFormat | None, controls: Iterable[Marker]) -> None:
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self._detokenizer = detokenizer
        self._unread, self._answer, self._ended = "", "", False
        spelled = " ".join(_markers(form)) if form else ""
        used = [marker for marker in controls if marker.text and marker.text in spelled]
        self._signs = {marker.token: chr(_FIRST_SIGN + at) for at, marker in enumerate(used)}
        self._spellings = {self._signs[marker.token]: marker.text for marker in used}
        if form is None:
            self._steps = self._until("", self._say)
        else:
            self._steps = self._harmony(form) if form.reasoning == HARMONY else self._tagged(form)

    def push(self, token: int) -> str:
        if token in self._signs:
            return self._read(self._detokenizer.flush() + self._signs[token])
        return self._read(self._detokenizer.push(token))

    def flush(self) -> str:
        self._ended = True
        return self._read(self._detokenizer.flush())

    def _read(self, text: str) -> str:
        self._unread += text
        next(self._steps, None)
        answer, self._answer = self._answer, ""
        return answer

    def _tagged(self, form: ReplyFormat) -> Waits[bool]:
        opening, closing = form.reasoning
        if form.is_reasoning or (yield from self._begins(opening)):
            yield from self._skip_whitespace(opening)
            yield from self._until(closing, self._think)
            yield from self._skip_whitespace()
        syntax, body = form.calls, list[str]()
        if syntax and not syntax.opening and (yield from self._begins("{")):
            yield from self._until("", body.append)
            self._call(syntax, form, "".join(body), "")
        while (yield from self._until(syntax.opening if syntax else "", self._say)) and syntax:
            body = []
            closed = yield from self._until(syntax.closing, body.append)
            if self._call(syntax, form, "".join(body), syntax.closing * closed):
                yield from self._skip_whitespace()
        return True

    def _harmony(self, form: ReplyFormat) -> Waits[bool]:
        parts: list[str] = []
        while (yield from self._until("<|message|>", parts.append)):
            header, parts = self._spelled("".join(parts)), []
            if "to=" in header:
                yield from self._until("<|end|>", parts.append)
                self._call(HARMONY_CALL, form, f"{header}<|message|>{''.join(parts)}", "")
                parts = []
            else:
                yield from self._until("<|end|>", self._think if "analysis" in header else self._say)
        # A model that writes no header at all still says something. One that is cut off in a header does not.
        if not re.match(r"\s*(<\||to=)", rest := self._spelled("".join(parts))):
            self._say(rest)
        return True

    def _until(self, marker: str, take: Callable[[str], object]) -> Waits[bool]:
        """Passes on the text before `marker`, but for whitespace next to it. False if the reply ends first."""
        marker = self._signed(marker)
        while not (marker and marker in self._unread):
            safe = len(self._unread)
            if marker and not self._ended:
                safe = len(self._unread[: unfinished(self._unread, [marker])].rstrip())
            take(self._unread[:safe])
            self._unread = self._unread[safe:]
            if self._ended:
                return False
            yield
        before, _, self._unread = self._unread.partition(marker)
        take(before.rstrip())
        return True

    def _begins(self, marker: str) -> Waits[bool]:
        """Whether `marker` comes next, after any whitespace. Nothing is consumed."""
        marker = self._signed(marker)
        while not self._ended and marker != self._unread.lstrip() and marker.startswith(self._unread.lstrip()):
            yield
        return self._unread.lstrip().startswith(marker)

    def _skip_whitespace(self, and_marker: str = "") -> Waits[None]:
        if and_marker and (yield from self._begins(and_marker)):
            self._unread = self._unread.lstrip().removeprefix(self._signed(and_marker))
        while not (self._ended or self._unread.strip()):
            yield
        self._unread = self._unread.lstrip()

    def _call(self, syntax: CallSyntax, form: ReplyFormat, body: str, closing: str) -> bool:
        calls = syntax.calls(self._spelled(body), form.tools)
        self.calls += calls
        if not calls:
            self._say(syntax.opening + self._spelled(body) + closing)
        return bool(calls)

    def _say(self, text: str) -> None:
        self._answer += _SIGNS.sub("", text)

    def _think(self, text: str) -> None:
        self.reasoning += _SIGNS.sub("", text)

    def _signed(self, marker: str) -> str:
        for sign, spelling in self._spellings.items():
            marker = marker.replace(spelling, sign)
        return marker

    def _spelled(self, text: str) -> str:
        return _SIGNS.sub(lambda sign: self._spellings[sign[0]], text)


def _markers(form: ReplyFormat) -> list[str]:
    syntax = HARMONY_CALL if form.reasoning == HARMONY else form.calls
    return [*form.reasoning, *((syntax.opening, syntax.closing, *syntax.inner_markers) if syntax else ())]
