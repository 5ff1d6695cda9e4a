"""Runs a turn for a command, and reports it."""

import sys
import threading
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from jitney.cli import output
from jitney.engine.generation.interrupts import on_interrupt

if TYPE_CHECKING:
    from jitney.engine.results import Token, Turn
    from jitney.model.text.tokenizer import Tokenizer
    from jitney.session import Session

NO_SPECULATION = {"rounds": 0, "drafted": 0, "accepted": 0}


def run_turn(session: "Session", prompt: Any, *, show: bool, **options: Any) -> "Turn":
    """With `show`, the text goes to standard output as it comes, and reasoning that is kept apart to standard error.

    Ctrl-C ends the turn, as `cancelled`.
    """
    cancel, shown, reasoning = threading.Event(), 0, False

    def on_token(token: "Token") -> None:
        nonlocal shown, reasoning
        if show:
            if token.reasoning:
                print(
                    "[reasoning: " * (not reasoning) + output.printable(token.reasoning),
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
                reasoning = True
            if reasoning and token.text:
                output.note("]")
                reasoning = False
            output.write(token.text)
            shown += len(token.text)

    with on_interrupt(cancel.set):
        turn = session.generate(prompt, on_token=on_token, cancel=cancel, **options)
    if reasoning:
        output.note("]")
    if show:
        output.write(turn.text[shown:])
        for call in turn.tool_calls or ():
            output.note(f"[the model calls {call.name} with {output.to_json(call.arguments)}]")
    return turn


def record(turn: "Turn") -> dict[str, Any]:
    """A turn's keys in `--json`. Log-probabilities that were not asked for are left out."""
    found = {key: value for key, value in asdict(turn).items() if value is not None}
    found["timings"] = {key: value for key, value in found["timings"].items() if key.endswith("_s")}
    found.setdefault("speculation", NO_SPECULATION)
    return found


def cut_short(turn: "Turn") -> str | None:
    """Why the answer ended before the model ended it."""
    count = len(turn.tokens)
    return {
        "length": f"stopped at the budget of {count} tokens; --max-tokens raises it",
        "context": f"stopped after {count} tokens: the context of {turn.prompt_tokens + count} is full",
        "cancelled": f"interrupted after {count} tokens",
    }.get(turn.finish_reason)


def drafts(turn: "Turn") -> str | None:
    found = turn.speculation
    return None if found is None else f"{found.accepted} of {found.drafted} drafted tokens accepted"


def print_logprobs(turn: "Turn", tokenizer: "Tokenizer") -> None:
    def spelled(token: int) -> str:
        return output.spelling(tokenizer.token_bytes(token))

    assert turn.token_logprobs is not None and turn.sampling_logprobs is not None
    columns = {
        "id": list(map(str, turn.tokens)),
        "text": list(map(spelled, turn.tokens)),
        "logprob": [f"{value:.4f}" for value in turn.token_logprobs],
        "as sampled": [f"{value:.4f}" for value in turn.sampling_logprobs],
    }
    if turn.top_logprobs is not None:
        columns["likeliest"] = [", ".join(f"{spelled(t)} {value:.2f}" for t, value in top) for top in turn.top_logprobs]
    output.print_table(zip(*columns.values(), strict=True), list(columns), right=(0, 2, 3))
