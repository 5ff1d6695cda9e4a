"""Tokens that are found by their spelling and cut out of a text before the rest is encoded."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_WORD = re.compile(r"\w")


class Marker(NamedTuple):
    text: str
    token: int
    special: bool  # A special marker counts only when asked for; the others always do.
    swallows_before: bool = False  # Whitespace on that side belongs to the marker.
    swallows_after: bool = False
    single_word: bool = False  # It does not count next to a letter, a digit or an underscore.


class Fragment(NamedTuple):
    """The characters `start:end` of a text: one marker's token, or plain text where `token` is None."""

    start: int
    end: int
    token: int | None


class Splitter:
    """Cuts markers out of texts, the longest marker first, as llama.cpp does."""

    def __init__(self, markers: Iterable[Marker]) -> None:
        ordered = sorted((marker for marker in markers if marker.text), key=lambda m: -len(m.text.encode()))
        # Gemma has thousands of markers that begin alike, and one search rules them all out.
        self._by_start: dict[str, list[tuple[int, Marker]]] = {}
        for rank, marker in enumerate(ordered):
            self._by_start.setdefault(marker.text[:4], []).append((rank, marker))

    def present(self, text: str) -> list[Marker]:
        """The markers that the text spells, longest first."""
        possible = sorted(entry for start, group in self._by_start.items() if start in text for entry in group)
        return [marker for _, marker in possible if marker.text in text]

    def split(self, text: str) -> list[Fragment]:
        fragments = [Fragment(0, len(text), None)]
        for marker in self.present(text):
            fragments = [part for fragment in fragments for part in _cut(text, fragment, marker)]
        return [fragment for fragment in fragments if fragment.start < fragment.end]


def unfinished(text: str, strings: Sequence[str]) -> int:
    """Where the longest end of `text` starts that could still become one of `strings`; its length if none could."""
    starts = range(max(0, len(text) - max(map(len, strings), default=0)), len(text))
    return next((at for at in starts if any(string.startswith(text[at:]) for string in strings)), len(text))


def _cut(text: str, fragment: Fragment, marker: Marker) -> Iterator[Fragment]:
    start, end, token = fragment
    right = start
    while token is None and (left := text.find(marker.text, right, end)) >= 0:
        right = left + len(marker.text)
        if marker.single_word and _WORD.search(text[max(0, left - 1) : left] + text[right : right + 1]):
            continue
        while marker.swallows_before and left > start and text[left - 1].isspace():
            left -= 1
        while marker.swallows_after and right < end and text[right].isspace():
            right += 1
        yield Fragment(start, left, None)
        yield Fragment(left, right, marker.token)
        start = right
    yield Fragment(start, end, token)
