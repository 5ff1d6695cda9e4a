"""What a job has done so far. Its sums are exact, so they do not depend on blocks, restarts or shards."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from jitney.data.records import Record

_MODULUS = 2**256


def digest_term(number: int, value: Any) -> int:
    """A digest of rows is the sum of these (Bellare and Micciancio 1997), which can be resumed and merged."""
    return int.from_bytes(hashlib.sha256(ascii((number, value)).encode()).digest())


def record_term(number: int, record: Record) -> int:
    return digest_term(number, sorted(record.fields.items(), key=lambda field: str(field[0])))


def hexadecimal(digest: int) -> str:
    return f"{digest % _MODULUS:064x}"


@dataclass(frozen=True)
class Tally:
    rows: int = 0
    errors: int = 0
    truncated: int = 0
    tokens: int = 0
    logprob: Fraction = Fraction(0)
    records: int = 0  # a digest of the input rows
    ids: int = 0  # a digest of the spans that were scored

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def total(self) -> float | None:
        """The log-probability. The sum of nothing would read as certainty, so that is None."""
        return float(self.logprob) if self.tokens else None

    def stored(self) -> dict[str, Any]:
        digests = {"records": hexadecimal(self.records), "ids": hexadecimal(self.ids)}
        return vars(self) | {"logprob": str(self.logprob)} | digests

    @staticmethod
    def restored(stored: Mapping[str, Any]) -> "Tally":
        counts = [int(stored[name]) for name in ("rows", "errors", "truncated", "tokens")]
        logprob = Fraction(*map(int, stored["logprob"].split("/")))
        return Tally(*counts, logprob, int(stored["records"], 16), int(stored["ids"], 16))  # type: ignore[call-arg, arg-type]
