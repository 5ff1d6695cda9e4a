"""The decoder of a tokenizer.json, as the little that it adds to spelling out each token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitney.model.errors import JitneyError


class Decoding(NamedTuple):
    strips_space: bool  # One space at the very start is dropped.
    replacements: tuple[tuple[str, str], ...] = ()  # Made in the decoded text, in order.


def decoding_of(steps: Sequence[dict[str, Any]], byte_level: bool, space: str) -> Decoding:
    """Refuses a step that cannot be applied to text as it streams. `space` is what stands for one in a piece."""
    strips, replacements, spelled, joined = False, [], False, False
    for step in steps:
        match step:
            case {"type": "ByteLevel"} if byte_level and not spelled:
                spelled = joined = True
            case {"type": "Metaspace", "replacement": mark} if mark == space and not (byte_level or spelled):
                spelled, strips = True, step.get("prepend_scheme") != "never"
            case {"type": "Replace", "pattern": {"String": old}, "content": " "} if old == space and not byte_level:
                spelled = True
            case {"type": "ByteFallback"} if not joined:
                pass
            case {"type": "Fuse"}:
                joined = True
            case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0} if joined and not strips:
                strips = bool(step["start"])
            case {"type": "Replace", "pattern": {"String": old}, "content": new} if joined and old:
                replacements.append((old, new))
            case _:
                raise JitneyError(f"its decoder has a step that is not supported: {step}")
    if not spelled:
        raise JitneyError("its decoder does not undo the spelling of its tokens")
    return Decoding(strips, tuple(replacements))
