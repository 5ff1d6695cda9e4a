"""Stop strings, matched in text that arrives piece by piece."""

from collections.abc import Mapping, Sequence

from jitney.model.text.tokenizer import Tokenizer

_SURROGATES = 0xD800  # the first of the characters that no text has


class StopMatcher:
    """Passes text through up to the first stop string, holding back whatever could still become one.

    The first stop string is the one that is complete soonest (the longest, when several end together), so the
    result does not depend on how the text is cut into pieces.

    `controls` are the special tokens that the stop strings spell. They have no text, so a character stands in for each.
    """

    def __init__(self, stops: Sequence[str], controls: Mapping[int, str] | None = None) -> None:
        self._stops, self._stand_ins = list(stops), dict[int | None, str]()
        for index, (token, spelling) in enumerate((controls or {}).items()):
            stand_in = self._stand_ins[token] = chr(_SURROGATES + index)
            self._stops += [stop.replace(spelling, stand_in) for stop in self._stops if spelling in stop]
        self._hidden = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._held = ""
        self.stopped = False

    def push(self, text: str, token: int | None = None) -> str:
        """Take the next piece, which is `token`'s, and return the text that is now safe to emit."""
        if self.stopped:
            return ""
        text = self._held + text + self._stand_ins.get(token, "")
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]].translate(self._hidden)
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe].translate(self._hidden)

    def flush(self) -> str:
        """Release the held text, once the output has ended."""
        held, self._held = self._held, ""
        return held.translate(self._hidden)

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


def spelled_controls(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """The special tokens that the stop strings spell."""
    ids = (token for stop in stops for token in tokenizer.encode(stop, bos=False, parse_special=True))
    return {token: tokenizer.token_bytes(token).decode() for token in ids if tokenizer.is_special(token)}
