"""Stop strings, matched in text that arrives piece by piece."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through up to the first stop string, holding back whatever could still become one.

    The first stop string is the one that is complete soonest (the longest, when several end together), so the
    result does not depend on how the text is cut into pieces.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Take the next piece and return the text that is now safe to emit."""
        if self.stopped:
            return ""
        text = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held text, once the output has ended."""
        held, self._held = self._held, ""
        return held

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
