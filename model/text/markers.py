"""Tokens that are found by their spelling and cut out of a text before the rest is encoded."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Marker(NamedTuple):
    text: str
    token: int
    special: bool  # A special marker counts only when asked for; the others always do.
    swallows_before: bool = False  # Whitespace on that side belongs to the marker.
    swallows_after: bool = False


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

    def split(self, text: str) -> list[Fragment]:
        fragments = [Fragment(0, len(text), None)]
        for _, marker in sorted(entry for start, group in self._by_start.items() if start in text for entry in group):
            if marker.text in text:
                fragments = [part for fragment in fragments for part in _cut(text, fragment, marker)]
        return [fragment for fragment in fragments if fragment.start < fragment.end]


def _cut(text: str, fragment: Fragment, marker: Marker) -> Iterator[Fragment]:
    start, end, token = fragment
    while token is None and (left := text.find(marker.text, start, end)) >= 0:
        right = left + len(marker.text)
        while marker.swallows_before and left > start and text[left - 1].isspace():
            left -= 1
        while marker.swallows_after and right < end and text[right].isspace():
            right += 1
        yield Fragment(start, left, None)
        yield Fragment(left, right, marker.token)
        start = right
    yield Fragment(start, end, token)
