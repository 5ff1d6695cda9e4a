"""`jitney reproduce`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jitney.cli import FAILED, options, output


def reproduce(
    result: Annotated[Path, typer.Argument(metavar="RESULT.json", help="What a command printed with --json.")],
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="MODEL", help="Where the model is now. Repeat it for a comparison."),
    ] = None,
    text: Annotated[Path | None, typer.Option("--text", metavar="FILE", help="Where the text is now.")] = None,
    tokenizer: options.TokenizerPath = None,
    device: Annotated[
        Literal["auto", "cpu", "gpu", "tpu"] | None, typer.Option("--device", help="By default, the receipt's.")
    ] = None,
    backend: Annotated[
        Literal["auto", "native", "xla"] | None, typer.Option("--backend", help="By default, the receipt's.")
    ] = None,
    precision: Annotated[
        Literal["exact", "fast"] | None, typer.Option("--precision", help="By default, the receipt's.")
    ] = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Run a result again from its receipt, and say whether it is identical. If not, say what differs and exit 1."""
    options.configure_jax(device or "auto")
    from jitney.evaluation.reproduce import reproduce as run

    moved: dict[str, Any] = {"model": model, "text": text, "tokenizer": tokenizer}
    with output.progress("scored") as update:
        found = run(
            result, **moved, precision=precision, backend=backend, device=device, threads=threads, progress=update
        )
    if json:
        output.print_json(found)
    elif found.identical:
        output.write("Identical: the same numbers, bit for bit, from the same weights, text and settings.\n")
    else:
        scores = "are the same, bit for bit" if found.same_numbers else "differ"
        output.write(f"Not identical. The scores {scores}.\n")
        output.write("".join(f"  {difference}\n" for difference in found.differences))
    if not found.identical:
        raise typer.Exit(FAILED)
