"""Plots of results: a comparison's size against KL divergence, and for the others a point for each row of the table."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitney import files
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")


def check_destination(path: Path) -> None:
    """Finds out before the long run what would otherwise fail after it."""
    if find_spec("matplotlib") is None:
        raise JitneyError("--plot needs matplotlib: pip install 'jitney[plot]'")
    if path.suffix.lower() not in SUFFIXES:
        raise JitneyError(f"the plot's name is {path.name}; it must end in {', '.join(SUFFIXES)}")
    files.check_destination(path, ())


def figure(kind: str, rows: Sequence[dict[str, Any]], subtitle: str) -> "Figure":
    """`rows` are those of the results' table."""
    from matplotlib.figure import Figure

    height = 5 if kind == "compare" else 1.5 + 0.3 * len(rows)
    drawn = Figure(figsize=(7, height), dpi=150, layout="constrained")
    axes = drawn.subplots()
    if kind == "compare":
        _size_against_divergence(axes, rows)
        drawn.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    else:
        _points(axes, rows, "value" if kind == "eval" else "perplexity")
    drawn.suptitle(_plain(subtitle), fontsize="medium", wrap=True)
    axes.margins(0.1)
    axes.grid(which="both", alpha=0.25)
    return drawn


def _size_against_divergence(axes: "Axes", rows: Sequence[dict[str, Any]]) -> None:
    unit, scale = ("GB", 1000) if max(row["MB"] for row in rows) >= 1000 else ("MB", 1)
    for at, row in enumerate(rows):
        size, name = row["MB"] / scale, _plain(row["model"])
        if row["KL mean"] is None:
            axes.axvline(size, color="grey", linestyle="--", label=f" base: {name}")
        else:
            axes.errorbar(size, row["KL mean"], row["KL stderr"], fmt="vosD^"[at % 5], capsize=3, label=f" {name}")
    if all(row["KL mean"] != 0 for row in rows):
        axes.set_yscale("log")
    axes.set(xlabel=f"Size ({unit})", ylabel="Mean KL divergence from the base (nats)")


def _points(axes: "Axes", rows: Sequence[dict[str, Any]], measure: str) -> None:
    for at, row in enumerate(rows):
        if (value := row[measure]) is not None:
            error = row.get("stderr") or 0
            axes.plot(row.get("95% interval", (value - error, value + error)), (at, at), color="C0")
            axes.plot(value, at, "o", color="C0")
    names = [name for name in ("model", "text", "input", "task", "metric") if name in rows[0]]
    axes.set_yticks(range(len(rows)), [_plain(", ".join(filter(None, map(row.get, names)))) for row in rows])
    axes.invert_yaxis()
    bars = (
        ", with its 95% interval" if "95% interval" in rows[0] else ", with its standard error" * ("stderr" in rows[0])
    )
    axes.set_xlabel(measure.capitalize() + bars)


def _plain(text: str) -> str:
    """A name is the user's text, so a dollar sign in it must not start a formula."""
    return text.replace("$", r"\$")
