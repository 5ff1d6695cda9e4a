"""The options that `generate`, `chat` and `serve` share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from jitney import files
from jitney.cli import options, output, sessions
from jitney.engine.trace import Trace
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.session import Session


@dataclass(frozen=True)
class Prompting:
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="The prompt.")] = None
    prompt_file: Annotated[
        str | None,
        Option("--prompt-file", "-f", "--file", metavar="FILE", help="A file that holds it, or - for stdin."),
    ] = None
    system: Annotated[
        str | None, Option("--system", "--system-prompt", metavar="TEXT", help="The chat's system message.")
    ] = None
    chat_template_kwargs: options.ChatTemplateKwargs = None
    encoding: options.Encoding = "utf-8"

    def text(self) -> str | None:
        if self.prompt_file is None:
            return self.prompt
        if self.prompt is not None:
            raise JitneyError("give either --prompt or --prompt-file, not both")
        return files.read_text(self.prompt_file, self.encoding)

    def template_arguments(self) -> dict[str, Any]:
        return options.template_arguments(self.chat_template_kwargs)

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


@dataclass(frozen=True)
class SamplingOptions:
    """None stands for the command's default."""

    max_tokens: Annotated[
        int | None,
        Option("--max-tokens", "-n", "--n-predict", metavar="N", min=-1, help="The budget; -1 fills the context."),
    ] = None
    temperature: Annotated[float | None, Option("--temperature", "--temp", metavar="T", help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens; 0 is off.")] = None
    top_p: Annotated[float | None, Option(metavar="P", help="Keep the likeliest that sum to P; 1 is off.")] = None
    min_p: Annotated[float | None, Option(metavar="P", help="Keep those P times as likely as the best; 0 is off.")] = (
        None
    )
    repeat_penalty: Annotated[float | None, Option(metavar="R", help="Penalize recent tokens; 1 is off.")] = None
    repeat_last_n: Annotated[int | None, Option(metavar="N", help="How many are recent: 64, or -1 for all.")] = None
    presence_penalty: Annotated[float | None, Option(metavar="P", help="Take P from each generated token's logit.")] = (
        None
    )
    frequency_penalty: Annotated[float | None, Option(metavar="P", help="The same, for each time it came.")] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=VALUE", help="Add to a token's logit; -inf bans it. Repeatable.")
    ] = None
    json_schema: Annotated[str | None, Option(metavar="FILE", help="Answer with JSON that fits this schema.")] = None
    regex: Annotated[str | None, Option(metavar="TEXT", help="Answer with a match of this expression.")] = None
    grammar: Annotated[str | None, Option(metavar="FILE", help="Answer in this grammar, in Lark or GBNF.")] = None
    seed: Annotated[int | None, Option("--seed", "-s", metavar="N", help="By default, or at -1, a fresh one.")] = None
    stop: Annotated[list[str] | None, Option("--stop", metavar="TEXT", help="End before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's stop tokens.")] = False
    logprobs: Annotated[bool, Option("--logprobs", help="Report each token's log-probability.")] = False
    top_logprobs: Annotated[int | None, Option(metavar="K", help="Report the K likeliest at each position too.")] = None

    def settings(self, **defaults: Any) -> dict[str, Any]:
        """The keywords of `Session.generate`, checked before any model is loaded."""
        from jitney.engine.settings import Settings

        given = {name: value for name, value in asdict(self).items() if value is not None}
        given["logprobs"] = self.logprobs or bool(self.top_logprobs)
        given["logit_bias"] = [_bias(entry) for entry in self.logit_bias or ()]
        if self.json_schema is not None:
            given["json_schema"] = _schema(self.json_schema)
        if self.grammar is not None:
            given["grammar"] = files.read_text(self.grammar)
        settings = Settings.checked(**defaults | given)
        idle = [] if settings.temperature else [name for name in ("top_k", "top_p", "min_p") if name in given]
        for name in idle:
            output.note(f"notice: --{name.replace('_', '-')} changes nothing at --temperature 0, which is greedy")
        if self.repeat_last_n is not None and settings.repeat_penalty == 1:
            output.note("notice: --repeat-last-n changes nothing without a --repeat-penalty")
        return asdict(settings)


def _bias(entry: str) -> tuple[int, float]:
    token, _, value = entry.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise JitneyError(f"--logit-bias is {entry!r}; give a token's id and a number, as in 15=-2.5") from None


def _schema(path: str) -> Any:
    try:
        schema = json.loads(files.read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise JitneyError(f"--json-schema: {files.name_of(path)} is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise JitneyError(f"--json-schema: {files.name_of(path)} must hold a JSON object")
    return schema


@dataclass(frozen=True)
class Drafting(options.Where):
    draft: Annotated[
        str | None,
        Option("--draft", "--model-draft", metavar="suffix|lookup|mtp|HEAD|MODEL", help="Speculate with this drafter."),
    ] = None
    verify: Annotated[
        Literal["rejection", "coupled"] | None, Option(help="How drafts are verified: by default, rejection.")
    ] = None
    spec: Annotated[str | None, Option(metavar="KEY=VALUE,...", help="Settings of speculation.")] = None

    def keywords(self) -> dict[str, Any]:
        """Those of `open_session` that were given."""
        if self.draft is None and (self.verify or self.spec):
            raise JitneyError(f"{'--verify' if self.verify else '--spec'} needs --draft")
        given = {field.name: getattr(self, field.name) for field in fields(Drafting)}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class Serving(Drafting):
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None
    trace_layers: Annotated[bool, Option("--trace-layers", help="Time each layer in the trace too.")] = False

    @contextmanager
    def session(self, model: str, *other_files: str | Path | None) -> Iterator["Session"]:
        """Saves the trace on leaving, however that happens. The trace never replaces the model or `other_files`."""
        if self.trace_layers and self.trace is None:
            raise JitneyError("--trace-layers needs --trace FILE")
        trace = None if self.trace is None else Trace(layers=self.trace_layers)
        session = sessions.open_session(model, trace=trace, **self.keywords())
        if self.trace is not None:
            read = [*session.model.files_with_adapter, self.tokenizer, self.draft, *other_files]
            files.check_destination(self.trace, read)
        try:
            yield session
        finally:
            if trace is not None and self.trace is not None:
                trace.save(self.trace)
