"""Teaches a model to add two digits, by reinforcement learning on an adapter (GRPO; Shao et al. 2024).

python experiments/grpo.py smollm2-135m [--steps 8] [--plot docs/training.png] [--save FOLDER]

Each batch is sampled from the current adapter and gives one update, so the ratio of the new to the old probability is
exactly 1 and needs no clipping. There is no KL penalty.
"""

import argparse
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jitney

QUESTIONS, SAMPLES, NEW_TOKENS = 4, 8, 3


def reward(answer: str, total: int) -> float:
    return float(re.match(rf" ?{total}\b", answer) is not None)


def batch_of(prompts: list[list[int]], turns: list[jitney.Turn], width: int) -> tuple[np.ndarray, ...]:
    """The padded sequences, which of their tokens were sampled, and the sampler's log-probabilities of those."""
    tokens, sampled, old = (np.zeros((len(turns), width), dtype) for dtype in (np.int32, bool, np.float32))
    for row, turn in enumerate(turns):
        start, end = turn.prompt_tokens, turn.prompt_tokens + len(turn.tokens)
        tokens[row, :end] = prompts[row // SAMPLES] + turn.tokens
        sampled[row, start:end], old[row, start:end] = True, turn.token_logprobs
    return tokens, sampled[:, 1:], old[:, 1:]


def train(model: jitney.Model, steps: int, learning_rate: float, seed: int) -> tuple[jitney.Adapter, list[float]]:
    session, random = jitney.Session(model, precision="fast"), np.random.default_rng(seed)
    questions = [(model.tokenizer.encode(f"Q {a}+{b}="), a + b) for a in range(10) for b in range(10)]
    width = max(len(prompt) for prompt, _ in questions) + NEW_TOKENS
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    adapter = jitney.lora(model, rank=8, alpha=16, seed=seed)
    state, curve, start = jax.device_get(optimizer.init(adapter)), [], time.perf_counter()

    @jax.jit
    def update(adapter, state, weights, advantages, tokens, sampled, old):
        def loss(adapter):
            new = model.logprobs(tokens, adapter=adapter, weights=weights, mask=sampled, precision="fast")
            return -(advantages[:, None] * jnp.exp(new - old)).mean(where=sampled), jnp.abs(new - old).max()

        gradient, gap = jax.grad(loss, has_aux=True)(adapter)
        change, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, change), state, gap

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **about: compiled.append(about["fun_name"]) if event.endswith("compile_duration") else None
    )
    for step in range(steps):
        prompts, totals = zip(*(questions[at] for at in random.choice(len(questions), QUESTIONS)), strict=True)
        session.set_adapter(adapter)
        sampling = {"max_tokens": NEW_TOKENS, "temperature": 1.0, "seed": int(random.integers(1 << 31))}
        turns = session.generate_many(prompts, n=SAMPLES, batch_size=QUESTIONS * SAMPLES, logprobs=True, **sampling)
        rewards = np.array([reward(turn.text, totals[row // SAMPLES]) for row, turn in enumerate(turns)], np.float32)
        groups = rewards.reshape(QUESTIONS, SAMPLES)
        advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)
        adapter, state, gap = update(
            adapter, state, model.weights, advantages.ravel(), *batch_of(prompts, turns, width)
        )
        curve.append(float(rewards.mean()))
        figures = f"reward {curve[-1]:.2f}  gap to the sampler {float(gap):g}  {time.perf_counter() - start:4.0f} s"
        print(f"step {step:3}  {figures}", *(["  compiled", *compiled] if compiled else []), flush=True)
        compiled.clear()
    return adapter, curve


def plot(curve: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    axes = Figure((6, 3), layout="constrained").subplots()
    axes.plot(curve, ".", color="0.6", label="one step")
    axes.plot([np.mean(curve[max(0, step - 4) : step + 1]) for step in range(len(curve))], label="mean of the last 5")
    axes.set(xlabel="Step", ylabel="Share of right answers", ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower right")
    axes.figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="the reward curve")
    parser.add_argument("--save", metavar="FOLDER", help="the adapter")
    given = parser.parse_args()
    adapter, curve = train(jitney.load(given.model), given.steps, given.learning_rate, given.seed)
    if given.save:
        adapter.save(given.save)
    if given.plot:
        plot(curve, given.plot)


if __name__ == "__main__":
    main()
