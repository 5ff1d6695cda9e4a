"""Compares this installation with another: the bits of `native`'s logits, or decode and prefill speed in alternation.

    python experiments/against_release.py bits OTHER/.venv/bin/python tests/data/tiny-models/*/model.gguf 135m-q8_0.gguf
    python experiments/against_release.py speed OTHER/.venv/bin/python 135m-q8_0.gguf

Each installation runs this file as a worker, which uses only names that the first release offered.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def work() -> None:
    """Answers each line `[measure, path, precision]` with one of JSON."""
    import jax

    import jitney
    from jitney.model.ops.native import NativeOps
    from jitney.model.state import State

    load = cache(jitney.load)
    session = cache(lambda path, precision: jitney.Session(load(path), backend="native", precision=precision))
    random = np.random.default_rng(0)

    def bits(path: str, precision: str) -> str:
        """Of the logits of a prompt, and of three single tokens after it."""
        model, ops = load(path), NativeOps(precision)
        network, digest = model.network(), hashlib.sha256()

        @jax.jit
        def run(weights: Any, tokens: np.ndarray, state: State) -> tuple[Any, State]:
            hidden, state = network.forward(ops, weights, tokens, state)
            return network.logits(ops, weights, hidden), state

        state = State.empty(network.state_spec, 1, 96, ops.cache_dtype)
        for count in (93, 1, 1, 1):
            logits, state = run(model.weights, random.integers(0, network.vocab_size, (1, count), np.int32), state)
            digest.update(np.asarray(logits).tobytes())
        return digest.hexdigest()

    def rate(path: str, precision: str, prompt: int, new: int) -> float:
        tokens, start = random.integers(3, 300, prompt).tolist(), time.perf_counter()
        session(path, precision).generate(tokens, max_tokens=new, temperature=0, ignore_eos=True)
        return max(prompt, new) / (time.perf_counter() - start)

    measures: dict[str, Callable[..., Any]] = {
        "bits": bits,
        "decode": lambda *what: rate(*what, 2, NEW_TOKENS),
        "prefill": lambda *what: rate(*what, PROMPT_TOKENS, 1),
    }
    for measure, *what in map(json.loads, sys.stdin):
        print(json.dumps(measures[measure](*what)), flush=True)


def worker(python: str) -> Callable[..., Any]:
    process = subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(*question: str) -> Any:
        time.sleep(0.05)  # lets the other worker's spinning threads go to sleep
        print(json.dumps(question), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return ask


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("bits", "speed"))
    parser.add_argument("python")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    ours, theirs, differing = worker(sys.executable), worker(args.python), 0
    for path in args.models:
        for precision in ("exact", "fast") if args.what == "bits" else ():
            same = ours("bits", path, precision) == theirs("bits", path, precision)
            differing += not same
            print(f"{path}, {precision}: {'the same bits' if same else 'DIFFERENT'}", flush=True)
        for measure in ("decode", "prefill") if args.what == "speed" else ():
            rounds = [[ask(measure, path, "fast") for ask in (ours, theirs)] for _ in range(args.rounds + 2)][2:]
            here, there = np.median(rounds, axis=0)
            ratio = statistics.median(a / b for a, b in rounds)
            print(f"{path}, {measure}: {here:.1f} / {there:.1f} tokens/s, median ratio {ratio:.3f}", flush=True)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main() if sys.argv[1:] else work())
