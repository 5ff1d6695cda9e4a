"""What `perplexity` and `compare` share: their options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jitney.cli import options, sessions
from jitney.data.readers import FormatName
from jitney.data.storage import locate

if TYPE_CHECKING:
    from jitney.evaluation.plan import WindowPlan
    from jitney.evaluation.trial import Trial

CORPUS_HELP = "Plain text or a data set: files, folders, quoted patterns, URLs, or - for standard input."


@dataclass(frozen=True)
class Measuring:
    protocol: Annotated[
        Literal["disjoint", "sliding", "llama.cpp", "gptq", "documents"],
        typer.Option("--protocol", help="How the text is cut into windows, and which tokens count."),
    ] = "disjoint"
    stride: Annotated[
        int | None,
        typer.Option("--stride", metavar="N", min=1, help="Of sliding windows: half the context by default."),
    ] = None
    windows: Annotated[
        int | None, typer.Option("--windows", "--chunks", metavar="N", min=1, help="The first N windows or documents.")
    ] = None
    prefix_token: options.PrefixToken = None
    bos_every_window: Annotated[
        bool, typer.Option("--bos-every-window", help="Start every window with the prefix token, not only the first.")
    ] = False
    batch_size: Annotated[
        int | None, typer.Option("--batch-size", metavar="N", min=1, help="The most windows that are scored at once.")
    ] = None
    join: Annotated[
        str | None, typer.Option("--join", metavar="TEXT", help="Join the rows with this, in which \\n is a newline.")
    ] = None
    text_column: Annotated[str | None, typer.Option("--text-column", metavar="NAME", help="The field to score.")] = None
    format: Annotated[
        FormatName | None,
        typer.Option("--format", help="By default, what the file's name says."),
    ] = None
    encoding: options.Encoding = "utf-8"
    exact_bytes: Annotated[bool, typer.Option("--exact-bytes", help="Keep CRLF and a byte order mark.")] = False

    def trials(
        self, names: Sequence[str], places: Sequence[str], where: options.Where, plain_base: bool = False
    ) -> tuple[list["Trial"], "WindowPlan"]:
        """Opens the text first, so that a mistake in it is refused before a model is loaded.

        With `plain_base`, the first model goes without the adapter.
        """
        from jitney.evaluation.corpus import Corpus, Reading

        join, prefix = (
            self.join and self.join.replace("\\n", "\n").replace("\\t", "\t"),
            options.prefix(self.prefix_token),
        )
        reading = Reading(join, self.text_column, self.format, self.encoding, self.exact_bytes)
        corpus = Corpus(list(map(locate, places)), self.protocol, reading)
        loading = {name: getattr(where, name) for name in ("tokenizer", "device", "mesh")}
        models = [
            sessions.open_model(name, adapter=None if plain_base and not at else where.adapter, **loading)
            for at, name in enumerate(names)
        ]
        from jitney.evaluation.plan import WindowPlan
        from jitney.evaluation.protocols import Protocol
        from jitney.evaluation.trial import Trial

        protocol = Protocol(self.protocol, where.context, self.stride, self.windows, prefix, self.bos_every_window)
        plan = WindowPlan(corpus, protocol, models)
        placement = {name: getattr(where, name) for name in ("precision", "backend", "device", "mesh", "threads")}
        return [Trial(model, plan, **placement) for model in models], plan
