"""`jitney pull`."""

from typing import Annotated

import typer

from jitney.cli import options, output
from jitney.model.errors import JitneyError


def pull(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="An alias, owner/repo or owner/repo/file.gguf.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option("--revision", metavar="NAME", help="A branch, tag or commit; also NAME@REVISION.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Download a model from Hugging Face. Without a name, list the aliases."""
    from jitney.model.files.palette import PALETTE
    from jitney.pull import pull as download

    if name is None and revision is not None:
        raise JitneyError("--revision needs the name of a model")
    if name is None and json:
        output.print_json({"aliases": PALETTE})
    elif name is None:
        output.print_table(PALETTE.items(), ("alias", "repository"))
    elif json:
        output.print_json({"path": download(name, revision)})
    else:
        output.write(f"{download(name, revision)}\n")
