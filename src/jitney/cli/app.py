"""The commands. Each has a file of its own, which imports JAX and other slow libraries only inside its functions."""

from typing import Annotated

import typer

from jitney.cli import (
    bench,
    chat,
    check,
    compare,
    convert,
    eval,
    generate,
    inspect,
    merge,
    output,
    perplexity,
    pull,
    reproduce,
    score,
    serve,
    show,
    tokenize,
)

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(tokenize.tokenize)
app.command()(inspect.inspect)
app.command()(check.check)
app.command()(bench.bench)
app.command()(convert.convert)
app.command()(pull.pull)
app.command()(perplexity.perplexity)
app.command()(score.score)
app.command()(merge.merge)
app.command()(compare.compare)
app.command()(reproduce.reproduce)
app.command()(show.show)
app.command("eval", context_settings=eval.SETTINGS)(eval.evaluate)


@app.callback(invoke_without_command=True)
def jitney(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Reproducible language-model inference in JAX."""
    if version:
        from importlib import metadata

        output.write(f"jitney {metadata.version('jitney')}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        output.write(f"{context.get_help()}\n")
