"""`jitney perplexity`."""

from typing import TYPE_CHECKING, Annotated

import typer

from jitney.cli import options, output
from jitney.cli.groups import with_groups
from jitney.cli.measuring import CORPUS_HELP, Measuring
from jitney.evaluation.summary import describe, number
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.evaluation.perplexity import Perplexity


@with_groups
def perplexity(
    model: options.ModelName,
    text: Annotated[list[str] | None, typer.Argument(metavar="FILE...", help=CORPUS_HELP)] = None,
    *,
    file: Annotated[list[str] | None, typer.Option("--file", "-f", metavar="FILE", help="FILE, as a flag.")] = None,
    measuring: Measuring,
    where: options.Where,
    json: options.Json = False,
) -> None:
    """Measure a model's perplexity on a text. With --json, the result carries a receipt."""
    if bool(text) == bool(file):
        raise JitneyError("give one text: jitney perplexity MODEL FILE")
    (run,), plan = measuring.trials([model], text or file or [], where)
    from jitney.evaluation.perplexity import measure

    with output.progress("scored tokens") as update:
        result = measure(run, plan, measuring.batch_size, update)
    if json:
        output.print_json(result)
    else:
        output.print_table(_lines(result))


def _lines(result: "Perplexity") -> list[tuple[str, str]]:
    error = "" if result.stderr is None else f" +/- {number(result.stderr, 5)}"
    route, seconds = result.route, result.timings.score_s
    return [
        ("perplexity", number(result.perplexity) + error),
        ("95% interval", " to ".join(map(number, result.interval)) if result.interval else "-"),
        ("word perplexity", number(result.word_perplexity)),
        ("byte perplexity", number(result.byte_perplexity)),
        ("bits per byte", number(result.bits_per_byte)),
        ("protocol", describe(result.receipt)),
        ("route", f"{route.device}, {route.backend}, {route.precision}: scored in {seconds:.1f} s"),
    ]
