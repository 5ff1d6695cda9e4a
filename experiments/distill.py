"""Trains a draft model on a target's distributions, and saves a GGUF file that `--draft` loads.

    python experiments/distill.py TARGET DRAFT text.txt distilled.gguf

The text is cut into windows, and the last tenth is held out. The loss is the divergence KL(target || draft) at every
position, as in DistillSpec (Zhou et al. 2024). Only the draft's layers are trained: its embeddings, which are a large
share of a small model and which a short run sees little of, stay as they are. With `--layers`, the draft is first cut
down to that many, so DRAFT may be the target itself.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jitney
from jitney.convert import FILE_TYPES, convert
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.network import Network, Weights
from jitney.model.ops.xla import XlaOps
from jitney.model.outline import weight_shapes
from jitney.model.saving import checkpoint_of
from jitney.model.state import State
from jitney.model.text.export import gguf_vocabulary


def served_logprobs(session: jitney.Session, windows: np.ndarray, vocabulary: int) -> jax.Array:
    """The distribution after each token of each window but its last, over the ids that both models have."""
    rows = []
    for window in windows:
        session.score(window.tolist(), on_logits=lambda _, logits: rows.append(logits[:vocabulary]))
    return jax.nn.log_softmax(np.stack(rows).reshape(len(windows), -1, vocabulary))


def draft_logprobs(network: Network, weights: Weights, windows: jax.Array, vocabulary: int) -> jax.Array:
    ops, tokens = XlaOps(), windows[:, :-1]
    hidden, _ = network.forward(ops, weights, tokens, State.empty(network.state_spec, *tokens.shape))
    return jax.nn.log_softmax(network.logits(ops, weights, hidden)[..., :vocabulary])


@partial(jax.jit, static_argnames=("network", "optimizer"), donate_argnames=("blocks", "moments"))
def train_step(
    network: Network,
    optimizer: optax.GradientTransformation,
    frozen: Weights,
    blocks: Weights,
    moments: optax.OptState,
    windows: jax.Array,
    wanted: jax.Array,
) -> tuple[Weights, optax.OptState, jax.Array]:
    def divergence(blocks: Weights) -> jax.Array:
        found = draft_logprobs(network, frozen | {"blocks": blocks}, windows, wanted.shape[-1])
        return (jnp.exp(wanted) * (wanted - found)).sum(-1).mean()

    loss, gradients = jax.value_and_grad(divergence)(blocks)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(blocks, updates), moments, loss


def train(target: jitney.Session, draft: jitney.Model, windows: np.ndarray, args: argparse.Namespace) -> Weights:
    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, max(1, args.steps // 10), args.steps + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    frozen = jax.tree.map(jnp.array, draft.weights)
    blocks = frozen.pop("blocks")
    moments, start = optimizer.init(blocks), time.perf_counter()
    order = np.resize(np.random.default_rng(args.seed).permutation(len(windows)), (args.steps, args.batch_size))
    for step, batch in enumerate(windows[order], 1):
        wanted = served_logprobs(target, batch, shared_vocabulary(target.model, draft))
        blocks, moments, loss = train_step(draft.network(), optimizer, frozen, blocks, moments, batch, wanted)
        print(f"step {step} of {args.steps}: KL {loss:.3f}, {time.perf_counter() - start:.0f} s", flush=True)
    return frozen | {"blocks": blocks}


def save(draft: jitney.Model, weights: Weights, path: Path, kind: str) -> None:
    checkpoint = checkpoint_of(draft, weights)
    vocabulary = gguf_vocabulary(draft.path, draft.config.vocab_size) if draft.path.is_dir() else {}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        dense = Path(folder, "dense.gguf")
        write_gguf(dense, {**checkpoint.metadata, **vocabulary}, list(checkpoint.tensors.values()))
        convert(dense, path, kind)


def shortened(model: jitney.Model, layers: int) -> jitney.Model:
    config = replace(model.config, layer_specs=model.config.layer_specs[:layers])
    blocks = jax.tree.map(
        lambda stack, like: stack[: len(like)], model.weights["blocks"], weight_shapes(config)["blocks"]
    )
    return replace(model, config=config, weights=model.weights | {"blocks": blocks})


def shared_vocabulary(target: jitney.Model, draft: jitney.Model) -> int:
    return min(target.config.vocab_size, draft.config.vocab_size)


def acceptance(wanted: jax.Array, draft: jitney.Model, windows: np.ndarray) -> np.ndarray:
    """For each window, the chance that a draft is accepted at temperature 1, and how often it is when greedy."""
    found = served_logprobs(jitney.Session(draft, precision="fast"), windows, wanted.shape[-1])
    sampled, greedy = jnp.exp(jnp.minimum(wanted, found)).sum(-1), wanted.argmax(-1) == found.argmax(-1)
    return np.stack([sampled.mean(1), greedy.mean(1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="keep only the draft's first layers")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--held-out", type=int, default=12, help="how many windows to measure acceptance on")
    parser.add_argument("--type", choices=FILE_TYPES, default="q8_0")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.window) < 1 or args.held_out < 2:
        parser.error("--steps, --batch-size and --window must be 1 or more, and --held-out 2 or more")
    if not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent} to save the draft in")
    try:
        distill(args)
    except (jitney.JitneyError, OSError) as error:
        parser.error(str(error))


def distill(args: argparse.Namespace) -> None:
    target, draft = jitney.load(args.target), jitney.load(args.draft, dtype="float32")
    if difference := target.tokenizer.disagreement(draft.tokenizer):
        raise jitney.JitneyError(f"the tokenizers differ: {difference}")
    if args.layers is not None:
        if not 0 < args.layers <= draft.config.layers or args.layers % len(draft.config.stacks):
            raise jitney.JitneyError(
                f"--layers must be a multiple of {len(draft.config.stacks)}, up to {draft.config.layers}"
            )
        draft = shortened(draft, args.layers)
    ids, length = target.tokenizer.encode(args.text.read_text(encoding="utf-8")), args.window + 1
    windows = np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)
    training, reserved = np.split(windows, [len(windows) * 9 // 10])
    if len(reserved) < args.held_out:
        raise jitney.JitneyError(f"the text's last tenth has {len(reserved)} windows, too few for --held-out")
    held_out = reserved[:: len(reserved) // args.held_out][: args.held_out]

    session = jitney.Session(target, precision="fast")
    save(draft, train(session, draft, training, args), args.output, args.type)
    wanted = served_logprobs(session, held_out, shared_vocabulary(target, draft))
    before, after = (acceptance(wanted, model, held_out) for model in (draft, jitney.load(args.output)))
    print(f"\n| Acceptance on {wanted[..., 0].size} held-out tokens | Before | After | Change |\n|---|---|---|---|")
    for name, old, new in zip(("At temperature 1", "Greedy"), before, after, strict=True):
        error = (new - old).std(ddof=1) / np.sqrt(len(old))
        print(f"| {name} | {old.mean():.3f} | {new.mean():.3f} | {(new - old).mean():+.3f} ± {error:.3f} |")


if __name__ == "__main__":
    main()
