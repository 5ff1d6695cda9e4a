"""Opens a result that was saved as JSON. It may come from anyone, so its fields are checked as they are read."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from jitney import receipts
from jitney.data.storage import locate, opened
from jitney.evaluation.statistics import FEW_PASSAGES
from jitney.jobs.folder import OutputFolder
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject

KINDS = ("perplexity", "compare", "score", "rows", "eval")
MOST_BYTES = 2**26


@dataclass(frozen=True)
class Saved:
    name: str  # for messages
    result: JsonObject  # the receipt itself, if that is all there is
    receipt: JsonObject

    @property
    def kind(self) -> str:
        return self.receipt["kind"]

    @property
    def has_narrow_intervals(self) -> bool:
        """Whether they may be a bootstrap's of few passages, as they were before receipts named the prefix token."""
        if self.kind not in ("perplexity", "compare") or "prefix_token" in field(self.receipt, "protocol", dict):
            return False
        by_document = field(self.receipt, "protocol.name", str) == "documents"  # of which a receipt has no count
        return by_document or field(self.receipt, "scored.windows", int) < FEW_PASSAGES


def open_result(result: Any) -> Saved:
    """A result, its JSON, that JSON's path, or a receipt."""
    name = "the result"
    if isinstance(result, str | os.PathLike):
        name, result = os.fspath(result), _read(os.fspath(result))
    elif isinstance(result, list) and hasattr(result, "receipt"):  # the rows of `jitney.score`
        result = as_json(result.receipt)
    elif is_dataclass(result) or isinstance(result, dict):
        result = as_json(result)
    receipt = receipt_of(result)
    receipts.check_format(receipt, name)
    if field(receipt, "kind", str) not in KINDS:
        raise JitneyError(f"{name} is from {receipt['kind']!r}; only results of {', '.join(KINDS)} are known")
    return Saved(name, result, receipt)


def receipt_of(result: Any) -> Any:
    """lm-eval keeps it under `config`."""
    holder = result.get("config", result) if isinstance(result, Mapping) else None
    return holder.get("receipt", holder) if isinstance(holder, Mapping) else None


def as_json(result: Any) -> JsonObject:
    def plain(value: Any) -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            return asdict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(result, default=plain))


def field(record: Any, name: str, kind: Any) -> Any:
    """The value at keys that are joined by dots."""
    for key in name.split("."):
        if not isinstance(record, Mapping) or key not in record:
            raise JitneyError(f"the receipt is damaged: it has no {name}")
        record = record[key]
    if not isinstance(record, kind):
        raise JitneyError(f"the receipt is damaged: its {name} is {record!r}")
    return record


def _read(path: str) -> Any:
    if locate(path).is_folder:
        return OutputFolder(locate(path)).receipt()
    with opened(path) as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise JitneyError(f"{path} is larger than any result: the limit is {MOST_BYTES:,} bytes")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise JitneyError(f"{path} is not JSON ({error}); save a result with --json > RESULT.json") from error
