"""Jitney against itself: sampling, verification, batching, instruction sets and a busy machine."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
from contenders import STEPS, Ours
from timing import alternate, compared, files_in, prompt, rate, ratio_table

import jitney
from jitney.decode.scoring import teacher_force
from jitney.model.ops.library import instruction_sets
from jitney.model.ops.native import NativeOps
from jitney.model.state import State

SAMPLING = {"temperature": 0.8, "repeat_penalty": 1.1, "seed": 0}


def costs(folder: Path, rounds: int) -> str:
    name = "smollm2-360m-q8_0"
    ours = Ours(jitney.load(folder / f"{name}.gguf"))
    sampled = [partial(ours.decode, top_k=40, **SAMPLING), partial(ours.decode, top_p=0.95, **SAMPLING)]
    streaming = partial(ours.decode, on_token=lambda _: None)
    greedy, top_k, top_p, streamed = alternate(8 * rounds, ours.decode, *sampled, streaming).T
    found = [
        compared(name, "top-k 40 against greedy", top_k, greedy),
        compared(name, "top-p 0.95 against greedy", top_p, greedy),
        compared(name, "streaming against greedy", streamed, greedy),
        compared(name, "one core taken against none", *alternate(rounds, partial(_crowded, ours), ours.decode).T),
    ]
    prompts = [prompt(64)[8 * row :][:8] for row in range(8)]

    def many(batch_size: int) -> float:
        ours.session.forget_prefix()
        run = partial(ours.session.generate_many, prompts, max_tokens=2 * STEPS, ignore_eos=True, batch_size=batch_size)
        return rate(16 * STEPS, run)

    ours.session.generate_many(prompts, max_tokens=1)
    rates = alternate(rounds, partial(many, 8), partial(many, 1))
    found.append(compared(name, "8 prompts together against one at a time", *rates.T))
    for path in files_in(folder, "*-q*.gguf"):
        name, forward = path.stem, partial(_forwards, jitney.load(path))
        rates = alternate(5 * rounds, partial(forward, 1), partial(forward, 5))
        found.append(compared(name, "forwards of 1 token against forwards of 5", *rates.T))
    used = time.process_time()
    time.sleep(1)
    idle = f"Idle for a second, the process used {(time.process_time() - used) * 1e3:.0f} ms of processor time."
    return ratio_table(found, "First, a second", "Second, a second") + "\n\n" + idle


def older_processors(folder: Path, rounds: int) -> str:
    model, found = jitney.load(folder / "smollm2-360m-q8_0.gguf"), []
    best = Ours(model)
    for name in instruction_sets()[:-1]:
        with patch.dict(os.environ, JITNEY_ISA=name):
            forced = Ours(model)
        for measure, run in (
            ("decode", partial(Ours.decode, steps=12)),
            ("prefill", partial(Ours.prefill, tokens=128)),
        ):
            rates = alternate(rounds, partial(run, forced), partial(run, best))
            found.append(compared(model.path.stem, f"{name}, {measure}", *rates.T))
    return ratio_table(found, "Forced, tokens/s", f"{instruction_sets()[-1]}, tokens/s")


def _crowded(ours: Ours) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            return ours.decode()
        finally:
            rival.kill()


def _forwards(model: jitney.Model, tokens: int) -> float:
    """Forwards a second, with the logits of every token."""
    network, ops, weights = model.network(), NativeOps("fast"), jax.device_put(model.weights)
    state, ids = State.empty(network.state_spec, 1, 32, ops.cache_dtype), np.array([prompt(tokens + 1)], np.int32)
    _, state = jax.block_until_ready(teacher_force(network, ops, weights, state, ids))
    return rate(1, lambda: jax.block_until_ready(teacher_force(network, ops, weights, state, ids)))
