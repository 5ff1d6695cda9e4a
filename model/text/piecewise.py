"""Tokenizes a long text a window at a time, to the ids that it has as a whole.

The libraries take hundreds of bytes of memory for each byte that they encode at once. A cut changes only the tokens
near it, so windows overlap, and one takes over from another where both give the same tokens. That is enough for BPE,
where a sequence is the encoding of its text exactly if each neighbouring pair is. Windows that disagree are joined.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

from jitney.model.errors import JitneyError

Offsets = list[tuple[int, int]]
# Encodes a window, given whether it is at the start of the text.
EncodeWindow = Callable[[str, bool], tuple[list[int], Offsets]]

BLOCK = 16_384  # characters that a window advances by
MARGIN = 512  # characters at a window's edge whose tokens are not trusted


class Stretch(NamedTuple):
    """Part of a text, with its tokens. `spans` count characters from the start of the whole text."""

    text: str
    ids: list[int]
    spans: Offsets


class TooManyTokens(JitneyError):
    """`count` is the text's number of tokens, as far as they were counted: "40", or "at least 9,000"."""

    def __init__(self, count: str, most: int) -> None:
        super().__init__(f"the text has {count} tokens, and there is room for {most:,}")
        self.count, self.most = count, most


class _Window(NamedTuple):
    start: int
    text: str
    ids: list[int]
    spans: Offsets

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def token_at(self, position: int) -> int:
        """The index of the first token that starts at `position` or later."""
        return bisect_left(self.spans, position, key=itemgetter(0))

    def between(self, start: int, end: int) -> Stretch:
        tokens = slice(self.token_at(start), self.token_at(end))
        return Stretch(self.text[start - self.start : end - self.start], self.ids[tokens], self.spans[tokens])


def stretches(text: str | Iterable[str], encode: EncodeWindow) -> Iterator[Stretch]:
    """At least one stretch, lazily."""

    def window(start: int, content: str, ahead: str) -> _Window:
        ids, spans = encode(content + ahead, start == 0)
        return _Window(start, content, ids, [(start + left, start + right) for left, right in spans])

    blocks = _with_what_follows(_blocks([text] if isinstance(text, str) else text))
    done, old = 0, window(0, *next(blocks, ("", "")))
    # Taking more blocks for a longer window keeps the work linear where windows never agree.
    while more := list(islice(blocks, max(1, len(old.text) // BLOCK))):
        content, ahead = "".join(block for block, _ in more), more[-1][1]
        seam = old.spans[max(0, old.token_at(old.end - 3 * MARGIN) - 1)][0] if old.spans else done
        # Digits are grouped from the start of their run, so the start of a token can be out of step.
        for start in range(seam, max(done, seam - 3), -1):
            new = window(start, old.text[start - old.start :] + content, ahead)
            shared = old.between(seam + MARGIN, old.end - MARGIN)
            if shared.ids and shared == new.between(seam + MARGIN, old.end - MARGIN):
                yield old.between(done, shared.spans[0][0])
                done, old = shared.spans[0][0], new
                break
        else:
            old = window(old.start, old.text + content, ahead)
    yield old.between(done, old.end + 1)


def collected(parts: Iterable[list[int]], most: int | None, limit: int | None = None) -> list[int]:
    """The parts joined, up to `limit` ids. Once there are more than `most`, only one further part is looked at."""
    ids: list[int] = []
    for part in parts:
        if most is not None and len(ids) > most:
            raise TooManyTokens(f"at least {len(ids):,}", most)
        ids += part
        if limit is not None and len(ids) >= limit:
            del ids[limit:]
            break
    if most is not None and len(ids) > most:
        raise TooManyTokens(f"{len(ids):,}", most)
    return ids


def checked_text(text: str, start: int = 0) -> str:
    """`start` is its place in a longer text."""
    if not isinstance(text, str):
        raise _not_text(text)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        place, code = start + error.start, ord(text[error.start])
        raise JitneyError(
            f"the text is not valid Unicode: character {place} is the lone surrogate U+{code:X}"
        ) from None
    return text


def _not_text(value: object) -> JitneyError:
    return JitneyError(f"only text can be tokenized, got {type(value).__name__}")


def _blocks(parts: Iterable[str]) -> Iterator[str]:
    """The same text in blocks of one size, however it arrives."""
    held, done = "", 0
    for part in parts:
        if not isinstance(part, str):
            raise _not_text(part)
        for start in range(0, len(part), BLOCK):
            held += checked_text(part[start : start + BLOCK], done + len(held))
            if len(held) >= BLOCK:
                yield held[:BLOCK]
                held, done = held[BLOCK:], done + BLOCK
    if held:
        yield held


def _with_what_follows(blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each block, and the start of the text after it, with a long run of whitespace cut down to its line break.

    How a run is split depends on its far end: on whether a line break is to come, or a marker that swallows it.
    """
    held: list[str] = []
    for block in chain(blocks, [""]):
        if not block.isspace():
            rest = block.lstrip()
            runs = [*held, block[: len(block) - len(rest)]]
            last_break = max((at for at, run in enumerate(runs) if "\n" in run or "\r" in run), default=0)
            yield from ((run, "\n" * (at < last_break) + rest[:MARGIN]) for at, run in enumerate(held))
            held = []
        held.append(block)
