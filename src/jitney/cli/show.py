"""`jitney show`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from jitney.cli import output


def show(
    results: Annotated[
        list[str], typer.Argument(metavar="RESULT.json...", help="What perplexity, compare, score or eval printed.")
    ],
    format: Annotated[
        Literal["text", "markdown", "csv", "latex"], typer.Option("--format", help="CSV has the numbers in full.")
    ] = "text",
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw them, as PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Show results that were saved with --json as a table or a plot. Nothing is computed again."""
    from jitney.evaluation.tables import show as table

    output.write(table(results, format=format, plot=plot))
