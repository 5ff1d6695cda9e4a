"""Measures speculative decoding on Spec-Bench's prompts (Xia et al. 2024), greedily.

    python experiments/spec_bench.py tasks TARGET.gguf spec-bench.jsonl --draft DRAFT.gguf -o results
    python experiments/spec_bench.py useless TARGET.gguf --draft DRAFT.gguf -o results

`tasks` gives speed-ups by task, without prefill and compiling. `useless` measures what a draft model costs when none of
its tokens is any good. The modes take turns every few tokens, so that a drifting machine treats them alike; only
transformers, which cannot pause, gives each answer whole.
The peers need the `bench` extra, and the plot needs matplotlib.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jitney
from jitney.decode.scoring import teacher_force_logits
from jitney.engine.device.runner import Runner
from jitney.spec import SpecSettings

TASKS = {
    "chat": ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"),
    "translation": ("translation",),
    "summarization": ("summarization",),
    "qa": ("qa",),
    "math": ("math_reasoning",),
    "rag": ("rag",),
}
# Each mode, and the one that its speed-up is measured against.
BASELINES = {
    "plain": "plain",
    "lookup": "plain",
    "lookup-ungated": "plain",  # with throughput_gate=0
    "suffix": "plain",
    "suffix-again": "plain-again",  # a second pass, over lightly edited prompts
    "plain-again": "plain-again",
    "draft": "plain",
    "llama.cpp": "plain",
    "transformers": "plain",
    "assisted": "transformers",
}
STRIDE = 8  # tokens that a mode decodes before the next has its turn


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    seconds: float
    timed: int  # the tokens that `seconds` produced
    rounds: int = 0
    drafted: int = 0
    prefill_s: float = 0.0
    speculation: jitney.Speculation | None = None
    predicted_speedup: float | None = None


# An answer in progress. It yields how many tokens it has, and its clock stops while it waits.
Answer = Generator[int, None, Run]
Mode = Callable[[list[int], int], Answer]


def choose_prompts(path: Path, count: int) -> list[tuple[str, str]]:
    """The first prompts of each task; for chat, of each of its categories in turn."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    chosen = []
    for task, categories in TASKS.items():
        groups = ([row["turns"][0] for row in rows if row["category"] == category] for category in categories)
        chosen += [(task, text) for texts in zip(*groups, strict=False) for text in texts][:count]
    return chosen


def in_step(answers: dict[str, Answer]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    reached, goals = dict.fromkeys(answers, 0), itertools.count(1, STRIDE)
    while len(runs) < len(answers):
        goal = next(goals)
        for name in [name for name in answers if name not in runs]:
            time.sleep(0.05)  # lets the last mode's spinning threads go to sleep
            try:
                while reached[name] < goal:
                    reached[name] = next(answers[name])
            except StopIteration as end:
                runs[name] = end.value
    return {name: runs[name] for name in answers}


def jitney_answer(session: jitney.Session, prompt: list[int], limit: int, **options: Any) -> Answer:
    """By the wall clock, so that the host's work between bursts counts too."""
    batch, seconds = session.batch(1), 0.0
    job = batch.submit(prompt, max_tokens=limit, **options)
    job.streamed = False  # as in `generate`
    batch.prepare()
    while batch:
        yield len(job.generated)
        start = time.perf_counter()
        batch.step()
        seconds += time.perf_counter() - start
    tokens, timings, found = job.turn.tokens, job.turn.timings, job.turn.speculation
    counts = (found.rounds, found.drafted) if found else (len(tokens), 0)
    return Run(tokens, seconds - timings.prefill_s - timings.compile_s, len(tokens), *counts, timings.prefill_s, found)


def pass_costs(runner: Runner, prompt: list[int], most: int, repeats: int) -> list[float]:
    """The seconds of a bare forward with its output head, on 1 to `most` tokens after the prompt."""
    sequence = runner.cache.open(prompt[:-1], len(prompt) + most)
    while sequence.unfilled:
        runner.prefill([sequence])
    tokens = np.resize(np.array(prompt, np.int32), (1, most + 1))

    def seconds(count: int) -> float:
        return runner.run(teacher_force_logits, [sequence], 1, tokens, np.array([count], np.int32))[1].seconds

    samples = [[seconds(count) for count in range(1, most + 1)] for _ in range(repeats)]
    runner.cache.close(sequence)
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def measure_costs(session: jitney.Session, prompt: list[int], most: int) -> tuple[list[float], float]:
    def measure(runner: Runner) -> tuple[list[float], float]:
        return pass_costs(runner, prompt, most, 3), pass_costs(runner.draft, prompt, 1, 9)[0] if runner.draft else 0.0

    return session._engine.step("fast", measure)


def predicted(run: Run, verify_s: list[float], draft_s: float) -> Run:
    """What the run's own yield would give if a round cost nothing but its forwards."""
    verifying = run.rounds * np.interp(run.drafted / run.rounds, range(len(verify_s)), verify_s)
    return replace(run, predicted_speedup=float(run.timed * verify_s[0] / (verifying + run.drafted * draft_s)))


def llama_cpp_mode(path: Path, stop_ids: frozenset[int], threads: int) -> Mode:
    from llama_cpp import Llama

    peer = Llama(str(path), n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)

    def answer(prompt: list[int], limit: int) -> Answer:
        stream = peer.generate(prompt, temp=0, repeat_penalty=1)
        tokens, seconds = [next(stream)], 0.0
        while tokens[-1] not in stop_ids and len(tokens) < limit:
            yield len(tokens)
            start = time.perf_counter()
            tokens.append(next(stream))
            seconds += time.perf_counter() - start
        return Run(tokens, seconds, len(tokens) - 1, len(tokens))

    return answer


def transformers_mode(target: Any, assistant: Any) -> Mode:
    import torch
    from transformers.generation import BaseStreamer

    class Clock(BaseStreamer):
        """Hears the prompt, and then each round's tokens."""

        def __init__(self) -> None:
            self.heard: list[tuple[float, list[int]]] = []

        def put(self, value: Any) -> None:
            self.heard.append((time.perf_counter(), value.flatten().tolist()))

        def end(self) -> None:
            pass

    def answer(prompt: list[int], limit: int) -> Answer:
        yield 0  # `generate` cannot pause, so the whole answer is one turn
        clock, ids = Clock(), torch.tensor([prompt])
        options = {"max_new_tokens": limit, "do_sample": False, "assistant_model": assistant, "streamer": clock}
        target.generate(ids, attention_mask=torch.ones_like(ids), **options)
        times, rounds = zip(*clock.heard[1:], strict=True)
        tokens = [token for group in rounds for token in group]
        return Run(tokens, times[-1] - times[0], len(tokens) - len(rounds[0]), len(rounds))

    return answer


def make_modes(args: argparse.Namespace, session: jitney.Session) -> dict[str, Mode]:
    model = session.model
    sessions = {
        "plain": jitney.Session(model),
        "lookup": jitney.Session(model, draft="lookup"),
        "lookup-ungated": jitney.Session(model, draft="lookup", spec="throughput_gate=0"),
        "suffix": jitney.Session(model, draft="suffix"),
        "draft": session,
    }
    sessions |= {f"{name}-again": sessions[name] for name in ("plain", "suffix")}
    modes: dict[str, Mode] = {name: partial(jitney_answer, own) for name, own in sessions.items()}
    threads = session._engine.placement.threads
    if "llama.cpp" in args.modes:
        modes["llama.cpp"] = llama_cpp_mode(model.path, frozenset(model.tokenizer.stop_ids), threads)
    if "transformers" in args.modes:
        from transformers import AutoModelForCausalLM

        target, assistant = (AutoModelForCausalLM.from_pretrained(name, dtype=args.hf_dtype) for name in args.hf)
        modes |= {"transformers": transformers_mode(target, None), "assisted": transformers_mode(target, assistant)}
    return {name: modes[name] for name in args.modes}


def summarize(records: list[dict[str, Any]], mode: str) -> dict[str, float | None]:
    def speed(runs: list[Run]) -> float:
        # A peer's first round includes its prefill, so an answer of one round cannot be timed.
        return sum(run.timed for run in runs) / (sum(run.seconds for run in runs) or np.nan)

    runs, plain = ([record["runs"][name] for record in records] for name in (mode, BASELINES[mode]))
    expected = None
    if runs[0].predicted_speedup is not None:
        # Each prompt weighs as much as its plain decoding took, as in the measured figure.
        expected = sum(base.seconds for base in plain) / sum(
            base.seconds / run.predicted_speedup for base, run in zip(plain, runs, strict=True)
        )
    return {
        "speed-up": speed(runs) / speed(plain),
        "predicted speed-up": expected,
        "tokens per round": sum(len(run.tokens) for run in runs) / sum(run.rounds for run in runs),
        "tokens/s": speed(runs),
    }


def print_table(summary: dict[str, dict[str, dict[str, float | None]]]) -> None:
    print("| Mode | Figure |", " | ".join([*TASKS, "all"]), "|\n" + "|---" * (len(TASKS) + 3) + "|")
    for mode, tasks in summary.items():
        for figure, overall in tasks["all"].items():
            trivial = (mode.startswith("plain") and figure != "tokens/s") or (
                figure == "tokens per round" and overall == 1
            )
            if overall is not None and not trivial:
                name = f"speed-up over {BASELINES[mode]}" if figure == "speed-up" else figure
                print(f"| {mode} | {name} |", " | ".join(f"{task[figure]:.2f}" for task in tasks.values()), "|")


def plot(summary: dict[str, dict[str, dict[str, float | None]]], path: Path) -> None:
    from matplotlib.figure import Figure

    modes = [mode for mode in ("lookup", "suffix", "suffix-again", "draft", "assisted") if mode in summary]
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("speed-up", "tokens per round"), strict=True):
        for index, mode in enumerate(modes):
            places = np.arange(len(TASKS) + 1) + (index - (len(modes) - 1) / 2) * 0.8 / len(modes)
            label = "transformers, assisted" if mode == "assisted" else f"Jitney, {mode}"
            axes.bar(places, [task[name] for task in summary[mode].values()], 0.8 / len(modes), label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(TASKS) + 1), [*TASKS, "all"], rotation=20)
        axes.set_ylabel("speed-up over its own plain decoding" if name == "speed-up" else name)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=120)


def edited(text: str) -> str:
    return f"Please help with this. {text}"


def check_tokens(runs: dict[str, Run], index: int) -> None:
    for name in {"lookup", "lookup-ungated", "suffix", "suffix-again", "draft"} & runs.keys():
        if runs[name].tokens != runs[BASELINES[name]].tokens:
            sys.exit(f"{name} gave other tokens than plain decoding on prompt {index}")


def run_tasks(args: argparse.Namespace) -> dict[str, Any]:
    model = jitney.load(args.model)
    session = jitney.Session(model, draft=jitney.load(args.draft) if args.draft else "lookup", spec=args.spec)
    modes, records, prompts = make_modes(args, session), [], choose_prompts(args.prompts, args.per_task)
    again = {name: modes.pop(name) for name in list(modes) if name.endswith("-again")}
    for index, (task, text) in enumerate(prompts):
        prompt = model.tokenizer.encode_chat([{"role": "user", "content": text}]).tokens
        verify_s, draft_s = measure_costs(session, prompt, SpecSettings.parse(args.spec)[0].max_draft + 1)
        order = reversed(modes) if index % 2 else modes
        runs = in_step({name: modes[name](prompt, args.tokens) for name in order})
        check_tokens(runs, index)
        for name in {"lookup", "lookup-ungated", "draft"} & runs.keys() if not args.spec else ():
            runs[name] = predicted(runs[name], verify_s, draft_s if name == "draft" else 0)
        records.append({"task": task, "prompt": len(prompt), "verify_s": verify_s, "draft_s": draft_s, "runs": runs})
        print(task, {name: f"{run.timed} in {run.seconds:.2f} s" for name, run in runs.items()}, file=sys.stderr)
    for index, (_, text) in enumerate(prompts if again else ()):
        prompt = model.tokenizer.encode_chat([{"role": "user", "content": edited(text)}]).tokens
        records[index]["runs"] |= in_step({name: mode(prompt, args.tokens) for name, mode in again.items()})
        check_tokens(records[index]["runs"], index)

    groups = {task: [record for record in records if record["task"] == task] for task in TASKS} | {"all": records}
    summary = {mode: {task: summarize(group, mode) for task, group in groups.items()} for mode in modes | again}
    print_table(summary)
    verify_ms = ", ".join(f"{1e3 * cost:.1f}" for cost in np.mean([record["verify_s"] for record in records], 0))
    draft_ms = 1e3 * np.mean([record["draft_s"] for record in records])
    print(f"\nA pass over 1, 2, ... tokens takes {verify_ms} ms, and a step of the draft {draft_ms:.1f} ms.")
    if {"lookup", "draft", "assisted"} & summary.keys():
        plot(summary, args.output.with_name(f"{args.output.name}.png"))
    return {"summary": summary, "prompts": records, "route": session.route}


def run_useless(args: argparse.Namespace) -> dict[str, Any]:
    """The draft's final norm is negated: it costs what it did, and proposes the tokens that it finds least likely."""
    model, draft = jitney.load(args.model), jitney.load(args.draft)
    spoiled = replace(
        draft, weights=draft.weights | {"output_norm": jax.tree.map(np.negative, draft.weights["output_norm"])}
    )
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "Tell me a very long story."}]).tokens
    sessions = {"plain": jitney.Session(model), "useless": jitney.Session(model, draft=spoiled, spec=args.spec)}
    runs = in_step({name: jitney_answer(own, prompt, args.tokens, ignore_eos=True) for name, own in sessions.items()})
    plain, useless = runs.values()
    if plain.tokens != useless.tokens:
        sys.exit("the draft changed the tokens")
    seconds = {name: run.seconds + run.prefill_s for name, run in runs.items()}
    overhead, counts = seconds["useless"] / seconds["plain"] - 1, useless.speculation
    print(f"Over {len(plain.tokens)} tokens: plain {seconds['plain']:.1f} s, useless draft {seconds['useless']:.1f} s")
    print(f"({overhead:+.1%}, prefill included). It had {counts.accepted} of {counts.drafted} tokens accepted.")
    return {"seconds": seconds, "overhead": overhead, "speculation": counts, "route": sessions["useless"].route}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    tasks, useless = commands.add_parser("tasks"), commands.add_parser("useless")
    for command, run, tokens in ((tasks, run_tasks, 96), (useless, run_useless, 2048)):
        command.set_defaults(run=run)
        command.add_argument("model")
        command.add_argument("--draft", required=command is useless)
        command.add_argument("--tokens", type=int, default=tokens)
        command.add_argument("--spec", default="", help="the settings of the mode draft")
        command.add_argument("-o", "--output", type=Path, required=True, help="the stem of the .json and .png files")
    tasks.add_argument("prompts", type=Path)
    tasks.add_argument("--per-task", type=int, default=3)
    tasks.add_argument("--modes", nargs="+", choices=BASELINES, default=["plain", "lookup", "suffix", "draft"])
    tasks.add_argument("--hf", nargs=2, metavar=("TARGET", "DRAFT"), help="the models for transformers")
    tasks.add_argument("--hf-dtype", default="bfloat16")
    args = parser.parse_args()
    for mode in getattr(args, "modes", ()):
        if BASELINES[mode] not in args.modes:
            parser.error(f"the mode {mode} needs the mode {BASELINES[mode]}")
        if mode == "suffix-again" and "suffix" not in args.modes:
            parser.error("the mode suffix-again needs the mode suffix")
        if (mode == "draft" and not args.draft) or (mode == "transformers" and not args.hf):
            parser.error(f"the mode {mode} needs {'--draft' if mode == 'draft' else '--hf'}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results = {"format": 1, "arguments": sys.argv[1:], **args.run(args)}
    args.output.with_name(f"{args.output.name}.json").write_text(json.dumps(results, default=asdict))


if __name__ == "__main__":
    main()
