"""The settings of `--spec`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from jitney.model.errors import JitneyError

MOST_DRAFT = 15  # with the token before them, one pass verifies 16
MOST_WINDOW = 2048
LONGEST_MATCH = 32  # that suffix lookup tells from a longer one
_MOST_ROUNDS = 2**24
_SWITCHES = {"0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


def deepest_copy(match: Any) -> Any:
    """The most tokens that suffix lookup copies after a match of that length, for a number or an array."""
    return 3 + match // 4


def _setting(default: Any, kind: type, least: float = 0, most: float = _MOST_ROUNDS) -> Any:
    return field(default=default, metadata={"kind": kind, "least": least, "most": most})


@dataclass(frozen=True)
class SpecSettings:
    """docs/speculation.md says what each does."""

    max_draft: int = _setting(4, int, 1, MOST_DRAFT)
    adaptive: bool = _setting(True, bool)
    yield_rounds: int = _setting(24, int, 1)
    min_yield: float = _setting(0.75, float, 0, MOST_DRAFT)
    gate_reprobe: int = _setting(32, int, 1)
    gate_reprobe_max: int = _setting(1024, int, 1)
    throughput_gate: bool | None = _setting(None, bool)  # None: only where it cannot change the text
    min_speedup: float = _setting(1.08, float, 1, 100)
    stats_window: int = _setting(100, int, 1, MOST_WINDOW)
    min_acceptance_rate: float = _setting(0.0, float, 0, 1)
    min_confidence: float = _setting(0.0, float, 0, 1)
    copy_match: int = _setting(0, int, 0, LONGEST_MATCH)  # 0: only "suffix" copies, from a match of one token
    max_copy: int = _setting(10, int, 1, deepest_copy(LONGEST_MATCH))
    draft_vocab: int = _setting(0, int)  # 0 is all

    @staticmethod
    def parse(given: str | Mapping[str, Any] | None) -> tuple["SpecSettings", list[str]]:
        """Reads 'key=value,...' or a mapping. Returns a warning for each entry that it could not follow."""
        if isinstance(given, str):
            given = {key.strip(): value for key, _, value in (entry.partition("=") for entry in given.split(","))}
        if not isinstance(given, Mapping | None):
            raise JitneyError(f"spec is 'key=value,...' or a mapping, not {type(given).__name__}")
        known, values, warnings = {entry.name: entry for entry in fields(SpecSettings)}, {}, []
        for key, value in (given or {}).items():
            text = str(value).strip()
            if key not in known:
                if key or text:
                    warnings.append(f"unknown spec setting {key!r} is ignored; the settings are {', '.join(known)}")
                continue
            kind, least, most = known[key].metadata.values()
            found = _read(kind, text)
            if key == "max_draft" and found is not None and not least <= found <= most:
                found = min(max(found, least), most)
                warnings.append(f"max_draft is {found}, not {text}: a pass verifies from {least} to {most} drafts")
            if found is not None and least <= found <= most:
                values[key] = found
            else:
                wanted = "0 or 1" if kind is bool else f"a {'whole ' * (kind is int)}number from {least} to {most}"
                warnings.append(f"spec setting {key} keeps its default: {text!r} is not {wanted}")
        return SpecSettings(**values), warnings


def _read(kind: type, text: str) -> Any:
    try:
        return _SWITCHES.get(text.lower()) if kind is bool else kind(text)
    except ValueError:
        return None
