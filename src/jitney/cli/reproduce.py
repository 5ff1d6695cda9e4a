"""`jitney reproduce`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jitney.cli import FAILED, options, output, sessions
from jitney.data.storage import locate

if TYPE_CHECKING:
    from jitney.evaluation.verdict import Reproduction


def reproduce(
    result: Annotated[str, typer.Argument(metavar="RESULT.json", help="What a command printed with --json.")],
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="MODEL", help="Where the model is now. Repeat it for a comparison."),
    ] = None,
    text: Annotated[list[str] | None, typer.Option("--text", metavar="FILE", help="Where the text is now.")] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            "--tolerance", metavar="X", help="Exit 0 if no figure differs by more than this share, such as 1e-6."
        ),
    ] = None,
    include_path: Annotated[
        Path | None,
        typer.Option("--include-path", "--include_path", metavar="FOLDER", help="Where an eval's tasks are now."),
    ] = None,
    confirm_run_unsafe_code: Annotated[
        bool, typer.Option("--confirm-run-unsafe-code", help="Allow an eval's tasks that run the model's code.")
    ] = False,
    tokenizer: options.TokenizerPath = None,
    adapter: options.AdapterPath = None,
    device: Annotated[
        Literal["auto", "cpu", "gpu", "tpu"] | None, typer.Option("--device", help="By default, the receipt's.")
    ] = None,
    backend: Annotated[
        Literal["auto", "native", "pallas", "xla"] | None, typer.Option("--backend", help="By default, the receipt's.")
    ] = None,
    mesh: Annotated[
        str | None, typer.Option("--mesh", metavar="data=N,model=M", help="By default, the receipt's.")
    ] = None,
    precision: Annotated[
        Literal["exact", "fast"] | None, typer.Option("--precision", help="By default, the receipt's.")
    ] = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Run a result again from its receipt, and say whether it is identical. If not, say how much differs and why."""
    sessions.configure_jax(device or "auto")
    from jitney.evaluation.reproduce import reproduce as run

    moved: dict[str, Any] = {"model": model, "text": text and list(map(locate, text)), "tokenizer": tokenizer}
    moved |= {"adapter": adapter, "include_path": include_path, "confirm_run_unsafe_code": confirm_run_unsafe_code}
    with output.progress("scored") as update:
        found = run(
            result,
            **moved,
            tolerance=tolerance,
            precision=precision,
            backend=backend,
            device=device,
            mesh=mesh,
            threads=threads,
            progress=update,
        )
    for notice in found.notices:
        output.note(notice)
    if json:
        output.print_json(found)
    else:
        output.write("".join(f"{line}\n" for line in _lines(found, tolerance)))
    if not (found.identical or found.within_tolerance):
        raise typer.Exit(FAILED)


def _lines(found: "Reproduction", tolerance: float | None) -> list[str]:
    if found.identical:
        return ["Identical: the same numbers, bit for bit, from the same weights, text and settings."]
    size = found.relative_difference
    if found.same_numbers:
        scores = "are the same, bit for bit"
    elif size is None:
        scores = "differ, and the receipt records no total to measure that by"
    elif size:
        digits = int(max(0, -math.log10(min(size, 1))))
        scores = f"differ: the figures by at most {size:.1e}, relatively, so they agree to about {digits} digits"
    else:
        scores = "of single tokens differ, but their totals are the same"
    verdict = f"Within the tolerance of {tolerance:g}" if found.within_tolerance else "Not identical"
    if tolerance is not None and not found.within_tolerance:
        verdict = f"Not reproduced to a tolerance of {tolerance:g}"
    differences = [f"  {difference}" for difference in found.differences]
    return [f"{verdict}. The scores {scores}.", f"Likely cause: {found.cause}.", *differences]
