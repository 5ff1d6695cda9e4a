"""The words in which tables and commands present a result."""

import math
from pathlib import PurePath
from typing import Any


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}f}" if abs(value) < 1e9 or math.isinf(value) else f"{value:.{digits}e}"


def describe(receipt: dict[str, Any]) -> str:
    """What a perplexity has to share with another to be compared with it."""
    protocol, scored = receipt["protocol"], receipt["scored"]
    parts = [protocol["name"], f"context {protocol['context']}"]
    if protocol["stride"]:
        parts.append(f"stride {protocol['stride']}")
    if protocol.get("prefix_token") is not None:
        where = "each document" if protocol["name"] == "documents" else "the first window"
        where = "every window" if protocol["bos_every_window"] else where
        parts.append(f"{protocol['prefix_text']!r} (id {protocol['prefix_token']}) starts {where}")
    elif "prefix_token" in protocol:  # format 1 does not say
        parts.append("no prefix token")
    windows = f"{scored['windows']:,} window{'s' * (scored['windows'] != 1)}"
    return f"{', '.join(parts)}: {scored['tokens']:,} tokens in {windows}"


def model_name(path: str | PurePath, revision: str = "main") -> str:
    """A file's own name, and a repository's for a folder in the Hugging Face cache, with any revision."""
    path = PurePath(path)
    name = path.parents[1].name.split("--")[-1] if path.parent.name == "snapshots" else path.name
    return name if revision == "main" else f"{name}@{revision}"


def with_adapter(name: str, record: dict[str, Any]) -> str:
    """A model's name, and that of the adapter in its part of a receipt. One that was set in memory has none."""
    if "adapter" not in record:
        return name
    source = record["adapter"]["source"]
    return f"{name} + {model_name(source['path']) if source else 'an adapter'}"
