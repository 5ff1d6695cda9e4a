"""`jitney generate`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from jitney.cli import INTERRUPTED, options, output, turns
from jitney.cli.generate_many import Many, generate_many
from jitney.cli.groups import with_groups
from jitney.cli.turn_options import Prompting, SamplingOptions, Serving
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.engine.results import Turn


@with_groups
def generate(
    model: options.ModelName,
    *,
    prompting: Prompting,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, through the chat template.")] = False,
    parse_special: options.ParseSpecial = False,
    sampling: SamplingOptions,
    many: Many,
    serving: Serving,
    json: options.Json = False,
) -> None:
    """Continue a prompt, or many. By default greedily, for up to 256 tokens."""
    if sum(given is not None for given in (prompting.prompt, prompting.prompt_file, many.prompts)) != 1:
        raise JitneyError("give exactly one of --prompt, --prompt-file and --prompts")
    if chat and parse_special:
        raise JitneyError("--parse-special does not go with --chat: special tokens spelled in a message stay text")
    if many.prompts is not None:
        return generate_many(model, many, prompting, sampling, serving, chat, parse_special, json)
    many.refuse_without_prompts()
    if prompting.system is not None and not chat:
        raise JitneyError("--system needs --chat")
    if prompting.chat_template_kwargs is not None and not chat:
        raise JitneyError("--chat-template-kwargs needs --chat")
    settings, text = sampling.settings(), prompting.text() or ""
    reading = {"parse_special": parse_special, "chat_template_kwargs": prompting.template_arguments()}
    if prompting.prompt_file is not None and text.endswith("\n") and not chat:
        output.note("notice: the file's last newline is part of the prompt")

    prompt = [*prompting.opening(), {"role": "user", "content": text}] if chat else text
    with serving.session(model, prompting.prompt_file) as session:
        turn = turns.run_turn(session, prompt, show=not json, **reading, **settings)
    if json:
        output.print_json(turns.record(turn))
    elif settings["logprobs"]:
        output.write("\n\n")
        turns.print_logprobs(turn, session.model.tokenizer)
    _remark(turn, mid_line=not (json or settings["logprobs"] or turn.text[-1:] in ("", "\n")))
    if turn.finish_reason == "cancelled":
        raise typer.Exit(INTERRUPTED)


def _remark(turn: "Turn", mid_line: bool) -> None:
    seed = f"sampled with --seed {turn.seed}" if turn.settings.temperature else None
    remarks = [remark for remark in (turns.cut_short(turn), seed, turns.drafts(turn)) if remark]
    # A pipe gets the text and nothing more, so there the line is ended on standard error, which may share a screen.
    if mid_line and sys.stdout.isatty():
        output.write("\n")
    elif mid_line and (remarks or sys.stderr.isatty()):
        output.note("")
    for remark in remarks:
        output.note(f"[{remark}]")
