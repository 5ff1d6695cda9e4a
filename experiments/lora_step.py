"""Times a LoRA step (forward, backward and Adam) against transformers with PEFT in float32, and takes its memory.

python experiments/lora_step.py FOLDER [MODEL.gguf ...] [--rows 2] [--tokens 128]

Each contender has a process of its own, whose peak resident memory is reported. They take their steps in turns.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

RANK, ALPHA, LEARNING_RATE = 8, 16, 1e-4  # on every matrix of the layers
Step = Callable[[], float]  # which returns the loss


def peft_step(folder: str, checkpointing: bool, tokens: np.ndarray) -> Step:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).train()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    ids = torch.from_numpy(tokens)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def jitney_step(path: str, remat: bool, tokens: np.ndarray) -> Step:
    import jax
    import optax

    import jitney

    model, optimizer = jitney.load(path), optax.adam(LEARNING_RATE)
    adapter = jitney.lora(model, RANK, ALPHA)
    state = optimizer.init(adapter)

    @jax.jit
    def update(adapter, state, weights, tokens):
        def loss(adapter):
            return -model.logprobs(tokens, adapter=adapter, weights=weights, remat=remat).mean()

        value, gradient = jax.value_and_grad(loss)(adapter)
        change, state = optimizer.update(gradient, state)
        return value, optax.apply_updates(adapter, change), state

    def step() -> float:
        nonlocal adapter, state
        value, adapter, state = jax.block_until_ready(update(adapter, state, model.weights, tokens))
        return float(value)

    return step


def serve(make: Callable[[], Step], pipe) -> None:
    step = make()
    while pipe.recv():
        start, loss = time.perf_counter(), step()
        pipe.send((time.perf_counter() - start, loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("ggufs", nargs="*")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2, help="after one that compiles")
    given = parser.parse_args()
    tokens = np.random.default_rng(0).integers(3, 384, (given.rows, given.tokens))
    contenders = {
        "PEFT": partial(peft_step, given.folder, False),
        "PEFT, gradient checkpointing": partial(peft_step, given.folder, True),
        "Jitney, remat=False": partial(jitney_step, given.folder, False),
        "Jitney": partial(jitney_step, given.folder, True),
        **{f"Jitney, {Path(path).name}": partial(jitney_step, path, True) for path in given.ggufs},
    }
    context, pipes, steps = multiprocessing.get_context("spawn"), {}, {name: [] for name in contenders}
    for name, make in contenders.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(partial(make, tokens), theirs), daemon=True).start()
    for _ in range(1 + given.rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            steps[name].append(pipe.recv())

    seconds = {name: min(step[0] for step in own[1:]) for name, own in steps.items()}
    print("| | First step, s | Best step, s | Speed against PEFT | Peak MiB | Of PEFT's | First and last loss |")
    print("|---|---|---|---|---|---|---|")
    for name, ((first_s, first_loss, _), *_, (_, last_loss, peak)) in steps.items():
        print(
            f"| {name} | {first_s:.1f} | {seconds[name]:.2f} | {seconds['PEFT'] / seconds[name]:.2f} | {peak:,.0f} "
            f"| {peak / steps['PEFT'][-1][2]:.2f} | {first_loss:.4f}, {last_loss:.4f} |"
        )


if __name__ == "__main__":
    main()
