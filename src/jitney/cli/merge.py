"""`jitney merge`."""

from typing import Annotated

import typer

from jitney.cli import options
from jitney.cli.jobs import Overwrite
from jitney.cli.score import report
from jitney.data import inputs
from jitney.data.storage import locate


def merge(
    shards: Annotated[list[str], typer.Argument(metavar="SHARD...", help="The outputs of a job's --shard.")],
    out: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="A .jsonl, .csv or .parquet file.")],
    overwrite: Overwrite = False,
    json: options.Json = False,
) -> None:
    """Join the shards of a job, after checking that each is there, finished and unchanged."""
    from jitney.jobs import merging

    files = [file for shard in shards for file in inputs.find([shard], excluding=locate(out))]
    report(merging.merge(files, locate(out), overwrite=overwrite), json)
