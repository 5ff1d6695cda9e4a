"""Trains an EAGLE-3 head on a target's own samples, and saves a folder that `--draft` loads.

    python experiments/train_head.py stories260K-f32.gguf stories-head
    python experiments/train_head.py TARGET OUT --prompts prompts.txt --samples 100000 --steps 50000 --mesh data=8

The loss is the cross-entropy with the target's distribution, at each of `UNROLL` depths. At a deeper one the head reads
its own output at every position, so it needs only a causal mask; EAGLE-3 itself mixes true and drafted features there.
The folder has the layout of EAGLE-3's authors. It needs the safetensors package.
"""

import argparse
import json
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from safetensors.numpy import save_file

import jitney
from jitney.model.config import Config, LayerSpec
from jitney.model.files.draft_heads import holds_draft_head
from jitney.model.heads.eagle3_layouts import LAYERS
from jitney.model.heads.head import DraftHead, HeadConfig, initial_weights
from jitney.model.layers.attention import Attention
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.network import Network, Weights
from jitney.model.ops.xla import XlaOps
from jitney.model.rope import Rope
from jitney.model.state import State

UNROLL, HEAD_SIZE, ROPE_BASE, EPSILON = 3, 32, 10000.0, 1e-5
NAMES = {
    **{"fc": "fc", "enorm": "midlayer.input_layernorm", "hnorm": "midlayer.hidden_norm", "output_norm": "norm"},
    **{"output": "lm_head", "ffn_norm": "midlayer.post_attention_layernorm"},
    **{f"attn_{part}": f"midlayer.self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{part}": f"midlayer.mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def settings_for(target: Config, outputs: int) -> dict[str, Any]:
    """The head's config.json. It reads a low, a middle and a high layer."""
    depth, heads = target.layers, max(4, target.width // HEAD_SIZE)
    layers = [2, depth // 2, depth - 3] if depth >= 8 else [depth // 4, depth // 2, depth - 1]
    return {
        **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1},
        **{"hidden_size": target.width, "intermediate_size": 4 * target.width, "head_dim": HEAD_SIZE},
        **{"num_attention_heads": heads, "num_key_value_heads": heads, "rms_norm_eps": EPSILON},
        **{"vocab_size": target.vocab_size, "draft_vocab_size": outputs, "rope_theta": ROPE_BASE},
        **{"max_position_embeddings": target.context_length, "tie_word_embeddings": False},
        **{LAYERS: layers, "eagle_config": {LAYERS: layers}},  # vLLM reads the first, and SGLang the second
    }


def design_of(settings: dict[str, Any]) -> HeadConfig:
    heads, width = settings["num_attention_heads"], settings["hidden_size"]
    attention = Attention(heads, heads, HEAD_SIZE, HEAD_SIZE**-0.5, Rope(HEAD_SIZE, ROPE_BASE, 0))
    layer = LayerSpec(attention, FeedForward(settings["intermediate_size"], "silu"))
    config = Config(
        "llama", settings["vocab_size"], settings["max_position_embeddings"], width, (layer,), EPSILON, False
    )
    taps = tuple(f"blocks.{n}.hook_resid_pre" for n in settings[LAYERS])
    return HeadConfig(HeadConfig.layer_of(config, eagle=True), taps, width, settings["draft_vocab_size"], eagle=True)


def loss_of(head: Weights, target: Weights, ids: Any, tokens: Any, *, network: Network, design: HeadConfig) -> Any:
    ops, live = XlaOps(), jnp.ones(tokens.shape, bool)
    empty = State.empty(network.state_spec, *tokens.shape)
    hidden, _, captured = network.capture(ops, target, tokens, empty, ("hook_resid_pre",))
    wanted = jax.nn.softmax(network.logits(ops, target, hidden)[..., ids])
    module = DraftHead(design.layer, ops, design=design).bind({"params": head | {"token_embd": target["token_embd"]}})
    features, losses = module.features([captured[tap] for tap in design.taps], live), []
    for depth in range(1, UNROLL + 1):
        state = State.empty(design.layer.state_spec, *tokens.shape)
        logits, features, _ = module.predict(features[:, :-1], tokens[:, depth:], state, live[:, depth:])
        losses.append(optax.softmax_cross_entropy(logits, wanted[:, depth:]).mean())
    return jnp.mean(jnp.stack(losses))


def sampled(session: jitney.Session, prompts: list[list[int]], args: argparse.Namespace) -> np.ndarray:
    """`[samples, length]`: each prompt with what the target adds."""
    options = {"max_tokens": args.length, "ignore_eos": True, "temperature": args.temperature, "seed": 0}
    chosen = list(islice(cycle(prompts), args.samples))
    turns = session.generate_many(chosen, batch_size=64, **options)
    return np.array(
        [(prompt + turn.tokens)[: args.length] for prompt, turn in zip(chosen, turns, strict=True)], np.int32
    )


def trained(model: jitney.Model, design: HeadConfig, ids: np.ndarray, texts: np.ndarray, args: Any) -> Weights:
    mesh = jax.make_mesh((args.devices,), ("data",), (AxisType.Auto,))
    everywhere, by_rows = (NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec("data")))
    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, args.steps // 20, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))
    loss = partial(loss_of, network=model.network(), design=design)

    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=everywhere)
    def step(head: Weights, moments: Any, *inputs: Any) -> tuple[Weights, Any, Any]:
        value, gradient = jax.value_and_grad(loss)(head, *inputs)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(head, updates), moments, value

    head = jax.jit(initial_weights, static_argnums=0)(design, jax.random.key(0))
    del head["token_embd"]
    head["output"] = {"kernel": model.weights.get("output", model.weights["token_embd"])["kernel"][ids]}
    head, moments, target, own = jax.device_put((head, optimizer.init(head), model.weights, ids), everywhere)
    random = np.random.default_rng(0)
    for number in range(1, args.steps + 1):
        tokens = jax.device_put(texts[random.integers(len(texts), size=args.batch_size)], by_rows)
        head, moments, value = jax.block_until_ready(step(head, moments, target, own, tokens))
        if number % max(1, args.steps // 10) == 0:
            print(f"step {number}: loss {value:.3f}", flush=True)
    return jax.device_get(head)


def save(folder: Path, head: Weights, ids: np.ndarray, settings: dict[str, Any]) -> None:
    modules = head | jax.tree.map(lambda stack: stack[0], head["blocks"])
    tensors = {f"{name}.weight": jax.tree.leaves(modules[module])[0] for module, name in NAMES.items()}
    tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(settings["vocab_size"]), ids)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings, indent=2))


def report(model: jitney.Model, folder: Path, prompts: list[list[int]], length: int) -> None:
    session = jitney.Session(model, draft=folder, spec="throughput_gate=0")
    for temperature in (0.0, 1.0):
        turns = session.generate_many(prompts, max_tokens=length, temperature=temperature, seed=1)
        rate = sum(len(turn.tokens) for turn in turns) / sum(turn.speculation.rounds for turn in turns)
        print(f"{len(prompts)} fresh prompts at temperature {temperature:g}: {rate:.2f} tokens a round")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=Path, help="one a line; by default the target starts its own texts")
    for flag, default in {"samples": 1536, "length": 96, "steps": 1200, "batch-size": 8, "vocabulary": 32000}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--mesh", dest="devices", type=lambda text: int(text.removeprefix("data=")), default=1)
    args = parser.parse_args()
    if args.devices < 1 or args.batch_size % args.devices:
        parser.error("the mesh's devices must divide --batch-size")
    if min(args.samples - 1, args.steps, args.batch_size, args.vocabulary) < 1:
        parser.error("--samples must be at least 2, and --steps, --batch-size and --vocabulary at least 1")
    if (args.folder / "config.json").exists() and not holds_draft_head(args.folder):
        parser.error(f"{args.folder} holds a model, which the head would replace")

    start, model = time.perf_counter(), jitney.load(args.target, dtype="float32")
    if not UNROLL < args.length < model.default_context:
        parser.error(f"--length must be from {UNROLL + 1} to {model.default_context - 1}")
    if not args.prompts and model.tokenizer.prefix_id is None:
        parser.error("this tokenizer has no token to start a text with: give --prompts")
    lines = args.prompts.read_text("utf-8").splitlines() if args.prompts else []
    prompts = [model.tokenizer.encode(line)[: args.length // 2] for line in lines if line]
    session = jitney.Session(model, mesh=f"data={args.devices}" if args.devices > 1 else None)
    texts = sampled(session, prompts or [[model.tokenizer.prefix_id]], args)
    held_out, texts = np.split(texts, [min(32, len(texts) // 2)])
    counts = np.bincount(texts.ravel(), minlength=model.config.vocab_size)
    ids = np.sort(np.argsort(-counts, kind="stable")[: args.vocabulary])
    settings = settings_for(model.config, len(ids))
    save(args.folder, trained(model, design_of(settings), ids, texts, args), ids, settings)
    print(f"sampled and trained in {time.perf_counter() - start:.0f} s")
    report(model, args.folder, held_out[:, : args.length // 3].tolist(), args.length - args.length // 3)


if __name__ == "__main__":
    main()
