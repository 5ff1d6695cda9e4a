"""Token ids to text, one id at a time."""

import codecs
from collections.abc import Sequence
from itertools import islice

from jitney.model.errors import JitneyError
from jitney.model.text.markers import unfinished
from jitney.model.text.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4  # bytes of UTF-8


class Detokenizer:
    """The text that follows the tokens `after`. Bytes that are no valid UTF-8 come out as U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, after: Sequence[int] = (), *, special: bool = False) -> None:
        self._vocabulary = vocabulary
        self._special = special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._owes_space = vocabulary.decoding.strips_space
        self._held = [""] * len(vocabulary.decoding.replacements)
        # Replaying the prompt's end settles its leading space and picks up a character that it leaves unfinished.
        for token in reversed(list(islice(filter(self._bytes, reversed(after)), _LONGEST_CHARACTER))):
            self.push(token)
        self._held = [""] * len(self._held)

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        data = self._bytes(token)
        if data and self._owes_space:
            data, self._owes_space = data.removeprefix(b" "), False
        return self._replaced(self._utf8.decode(data), False)

    def flush(self) -> str:
        """What was held back, with U+FFFD if the tokens ended inside a character."""
        return self._replaced(self._utf8.decode(b"", final=True), True)

    def _replaced(self, text: str, final: bool) -> str:
        for at, (old, new) in enumerate(self._vocabulary.decoding.replacements):
            *before, rest = (self._held[at] + text).split(old)
            safe = len(rest) if final else unfinished(rest, [old])
            text, self._held[at] = new.join([*before, rest[:safe]]), rest[safe:]
        return text

    def _bytes(self, token: int) -> bytes:
        token = checked_id(token)
        if self._vocabulary.is_special(token) and not self._special:
            return b""
        return self._vocabulary.token_bytes(token)


def checked_id(token: int) -> int:
    if token < 0:
        raise JitneyError(f"a token id cannot be negative, got {token}")
    return int(token)
