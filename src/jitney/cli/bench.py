"""`jitney bench`."""

import random
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jitney.cli import options, output, sessions
from jitney.cli.groups import with_groups
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.session import Session

PREFILL, DECODE = 512, 128


@with_groups
def bench(
    model: options.ModelName,
    *,
    prompt_tokens: Annotated[
        int | None, Option("--prompt-tokens", "-p", metavar="N", min=0, help=f"Tokens to prefill: {PREFILL}.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", metavar="N", min=0, help=f"Tokens to decode: {DECODE}.")
    ] = None,
    repetitions: Annotated[int, Option("--repetitions", "-r", metavar="N", min=1, help="Timed runs of each.")] = 5,
    where: options.Where,
    json: options.Json = False,
) -> None:
    """Measure prefill and decode, in tokens a second."""
    if prompt_tokens == max_tokens == 0:
        raise JitneyError("with --prompt-tokens 0 and --max-tokens 0 there is nothing to measure")
    session = sessions.open_session(model, **vars(where))
    room = session.context - 1
    sizes = {
        "prefill": min(PREFILL, room) if prompt_tokens is None else prompt_tokens,
        "decode": min(DECODE, room) if max_tokens is None else max_tokens,
    }
    if max(sizes.values()) > room:
        raise JitneyError(f"a context of {session.context} has room for {room} tokens, not {max(sizes.values())}")
    results = _measure(session, {name: size for name, size in sizes.items() if size}, repetitions)
    route = session.route
    if json:
        output.print_json({**results, "route": route})
        return
    rows = [
        (name, found["tokens"], *(f"{rate:.1f}" for rate in (found["tokens_per_s"], min(runs), max(runs))))
        for name, found in results.items()
        for runs in [found["runs"]]
    ]
    output.print_table(rows, ("test", "tokens", "median tokens/s", "slowest", "fastest"), right=(1, 2, 3, 4))
    output.write(f"{repetitions} runs on {route.device}, {route.backend} back end, {route.precision} precision\n")


def _measure(session: "Session", sizes: dict[str, int], repetitions: int) -> dict[str, dict[str, Any]]:
    from statistics import median

    rates: dict[str, list[float]] = {name: [] for name in sizes}
    with output.progress("runs") as update:
        for run in range(repetitions + 1):
            update(run, repetitions + 1)
            for name, size in sizes.items():
                seconds = _seconds(session, size, 1) if name == "prefill" else _seconds(session, 1, size)
                if run:  # the first compiles, and brings the weights into memory
                    rates[name].append(size / seconds)
        update(repetitions + 1, repetitions + 1)
    return {name: {"tokens": sizes[name], "tokens_per_s": median(runs), "runs": runs} for name, runs in rates.items()}


def _seconds(session: "Session", prompt_tokens: int, new_tokens: int) -> float:
    """A whole turn from an empty cache, the host's work included."""
    prompt = random.Random(0).choices(range(session.model.config.vocab_size), k=prompt_tokens)
    session.forget_prefix()
    start = time.perf_counter()
    turn = session.generate(prompt, max_tokens=new_tokens, ignore_eos=True)
    seconds = time.perf_counter() - start
    if turn.finish_reason == "cancelled":
        raise KeyboardInterrupt
    return seconds - turn.timings.compile_s
