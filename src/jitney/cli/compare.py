"""`jitney compare`."""

from pathlib import Path
from typing import Annotated

import typer

from jitney.cli import options, output
from jitney.cli.groups import with_groups
from jitney.cli.measuring import CORPUS_HELP, Measuring
from jitney.model.errors import JitneyError


@with_groups
def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The model that the others are measured against.")],
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OTHER...]", help="Models with the same tokenizer. By default, BASE with --adapter."),
    ] = None,
    *,
    text: Annotated[list[str], typer.Option("--text", "--file", "-f", metavar="FILE", help=CORPUS_HELP)],
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Plot size against KL, as PNG, SVG or PDF.")
    ] = None,
    measuring: Measuring,
    where: options.Where,
    json: options.Json = False,
) -> None:
    """Compare a base model with its quantizations or its adapter: perplexity, KL divergence and top token."""
    from jitney.evaluation import plot as plotting
    from jitney.model.files.locate import locate

    if not others and where.adapter is None:
        raise JitneyError("name another model to compare with the base, or an --adapter for it")
    if plot:
        plotting.check_destination(plot)
    for name in others or ():
        locate(name)
    runs, plan = measuring.trials([base, *(others or [base])], text, where, plain_base=not others)
    from jitney.evaluation.compare import measure
    from jitney.evaluation.tables import show

    # One window at a time is within any --batch-size.
    with output.progress("scored tokens") as update:
        result = measure(runs, plan, update)
    if json:
        output.print_json(result)
    else:
        output.write(show(result))
    if plot:  # last, so that a full disk loses no figure
        show(result, plot=plot)
