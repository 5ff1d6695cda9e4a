"""`jitney chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jitney import files
from jitney.cli import INTERRUPTED, options, output, turns
from jitney.cli.groups import with_groups
from jitney.cli.turn_options import Prompting, SamplingOptions, Serving
from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import TooManyTokens

if TYPE_CHECKING:
    from jitney.engine.results import Turn
    from jitney.session import Session

HELP = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops an answer, and \\ at a line's end continues it"


@with_groups
def chat(
    model: options.ModelName,
    *,
    prompting: Prompting,
    sampling: SamplingOptions,
    serving: Serving,
    json: Annotated[bool, typer.Option("--json", help="Print every turn at the end, as one JSON object.")] = False,
    always: Annotated[bool, typer.Option("--chat", hidden=True)] = True,
) -> None:
    """Talk to a model. By default at temperature 0.7 and top-p 0.9, for up to 1024 tokens an answer."""
    settings, first = sampling.settings(temperature=0.7, top_p=0.9, max_tokens=1024), prompting.text()
    typed, arguments = sys.stdin.isatty(), prompting.template_arguments()
    with serving.session(model, prompting.prompt_file) as session:
        conversation = _Conversation(session, prompting.opening(), arguments, settings, show=not json)
        if typed:
            output.note(f"[{HELP}]")
        if settings["temperature"]:
            output.note(f"[sampling with --seed {settings['seed']}]")
        messages = _messages(_typed_lines() if typed else files.stdin_lines(prompting.encoding))
        for message in messages if first is None else chain([first], messages):
            if message.strip() in ("/exit", "/quit", "/bye"):
                break
            conversation.take(message)
            if conversation.interrupted and not typed:
                break
    if json:
        output.print_json({"turns": [turns.record(turn) for turn in conversation.turns]})
    if conversation.interrupted and not typed:
        raise typer.Exit(INTERRUPTED)


class _Conversation:
    def __init__(
        self,
        session: "Session",
        opening: list[dict[str, str]],
        arguments: dict[str, Any],
        settings: dict[str, Any],
        show: bool,
    ) -> None:
        self._session, self._opening, self._settings, self._show = session, opening, settings, show
        self._history, self._arguments = opening, arguments
        self.turns: list[Turn] = []
        # A model without a template, or one that takes no system message, is refused before anything is typed.
        session.model.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}], **arguments)

    @property
    def interrupted(self) -> bool:
        return bool(self.turns) and self.turns[-1].finish_reason == "cancelled"

    def take(self, message: str) -> None:
        if message.strip() == "/clear":
            self._history = self._opening
            output.note("[the conversation is cleared]")
        elif re.fullmatch(r"/\w+", message.strip()):
            output.note(f"[{HELP}]")
        else:
            self._say(message)

    def _say(self, text: str) -> None:
        session, messages = self._session, [*self._history, {"role": "user", "content": text}]
        try:
            prompt = session.model.tokenizer.encode_chat(messages, most=session.context - 1, **self._arguments)
        except TooManyTokens as error:
            remedy = "Shorten it" if self._history == self._opening else "/clear starts a new conversation"
            output.note(
                f"[the context is full, so the message was not sent: it needs {error.count} tokens, "
                f"and the context holds {session.context} with the answer. {remedy}.]"
            )
            return
        except JitneyError as error:
            output.note(f"[the message was not sent: {error}]")
            return
        # Each turn has a seed of its own, so that the same question after /clear can have another answer.
        seed = (self._settings["seed"] + len(self.turns)) % 2**64
        turn = turns.run_turn(session, prompt, show=self._show, **self._settings | {"seed": seed})
        self.turns.append(turn)
        self._history = [*messages, {"role": "assistant", "content": turn.text}]
        self._report(turn)

    def _report(self, turn: "Turn") -> None:
        if self._show:
            output.write("\n")
            if turn.settings.logprobs:
                turns.print_logprobs(turn, self._session.model.tokenizer)
        if remark := turns.cut_short(turn):
            output.note(f"[{remark}{'. /clear starts a new conversation.' if turn.finish_reason == 'context' else ''}]")
        speed = f" at {len(turn.tokens) / turn.timings.decode_s:.0f}/s" if turn.timings.decode_s else ""
        counts = f"{turn.reused} tokens reused, {turn.prompt_tokens - turn.reused} new, {len(turn.tokens)} generated"
        context = f"context {turn.prompt_tokens + len(turn.tokens)}/{self._session.context}"
        output.note(f"[{'; '.join(filter(None, (counts + speed, turns.drafts(turn), context)))}]")


def _messages(lines: Iterator[str | None]) -> Iterator[str]:
    """Joins continued lines and skips blank ones. None discards the message so far."""
    held = ""
    for line in chain(lines, [""]):
        if line is None:
            held = ""
        elif line.endswith("\\"):
            held += f"{line[:-1]}\n"
        else:
            message, held = held + line, ""
            if message.strip():
                yield message


def _typed_lines() -> Iterator[str | None]:
    with suppress(ImportError):  # Windows has no readline; its console edits lines itself
        import_module("readline")
    while True:
        try:
            # `input` prompts on standard output, which may be a file for the answers.
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            output.note("\n[Ctrl-D leaves]")
            yield None
        except EOFError:
            output.note("")
            return
