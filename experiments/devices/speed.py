"""Tokens a second of Jitney and of transformers, and the device's ceilings."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from devices.shapes import SHAPES, random_model, random_rows

import jitney
from jitney.engine.device import guard
from jitney.model.weights.unread import Unread, stored_bytes

REPEATS = 3
PROMPT = 16


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    batch: int  # the rows of batched decoding, and of scoring
    prefill: int
    row: int  # the tokens that scoring feeds a row
    side: int  # of the square matrices that find the ceilings


FULL, TRIAL = Workload(128, 32, 2048, 512, 8192), Workload(4, 2, 64, 32, 512)


def ceilings(work: Workload) -> dict[str, Any]:
    """The bytes a second that a copy reads and writes, and the operations a second of a bfloat16 matmul."""
    if jax.default_backend() == "cpu" and work != TRIAL:
        raise RuntimeError("JAX finds no GPU or TPU. Install the cuda or tpu extra, or try --shape tiny")
    square = jax.random.normal(jax.random.key(0), (work.side, work.side), jnp.bfloat16)
    block, copy, times = jnp.zeros(4 * square.size), jax.jit(jnp.negative), jax.jit(jnp.matmul)

    def often(function: Callable[..., jax.Array], first: jax.Array, *rest: jax.Array) -> None:
        for _ in range(16):  # so that starting and waiting count for little
            last = function(first, *rest)
        last.block_until_ready()

    (device,) = square.devices()
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "bandwidth": per_second(16 * 2 * block.nbytes, lambda: often(copy, block)),
        "peak": per_second(16 * 2 * work.side**3, lambda: often(times, square, square)),
    }


def token_costs(shape: str, weights: str) -> dict[str, int]:
    """The bytes that decoding reads for a token, and the operations of the matmuls that feed and score one."""
    used = {name: tree for name, tree in random_model(shape, weights).weights.items() if name != "token_embd"}

    def operations(tree: Any) -> int:
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Unread))
        return sum(2 * math.prod(leaf.shape) * len(leaf.places) for leaf in leaves if isinstance(leaf, Unread))

    return {"decode": stored_bytes(used), "prefill": operations(used["blocks"]), "score": operations(used)}


def time_jitney(shape: str, weights: str, work: Workload, where: dict[str, Any]) -> dict[str, float]:
    session = jitney.Session(random_model(shape, weights), precision="fast", **where)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        session.forget_prefix()
        session.generate_many(prompts, batch_size=len(prompts), max_tokens=tokens, ignore_eos=True)

    def score(rows: list[list[int]]) -> None:
        session.forget_prefix()
        session.score_many(rows, batch_size=len(rows))

    # The guard would run the whole model on the CPU. `agreement` has done its work.
    with mock.patch.object(guard, "judge"):
        return _rates(generate, score, work, batched=weights == "BF16")


def time_transformers(shape: str, work: Workload, platform: str) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    if platform == "tpu":
        raise RuntimeError("torch has no TPU to run on")
    config, device = SHAPES[shape], torch.device("cuda" if platform == "gpu" else "cpu")
    attention, feed_forward = config.layer_specs[0].mixer, config.layer_specs[0].feed_forward
    sizes = {"hidden_size": config.width, "intermediate_size": feed_forward.width, "num_hidden_layers": config.layers}
    sizes |= {"num_attention_heads": attention.heads, "num_key_value_heads": attention.kv_heads}
    theirs = LlamaConfig(vocab_size=config.vocab_size, max_position_embeddings=config.context_length, **sizes)
    with device:
        model = AutoModelForCausalLM.from_config(theirs, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], tokens: int) -> None:
        ids, lengths = torch.tensor(prompts, device=device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).cpu()

    def score(rows: list[list[int]]) -> None:
        for ids in torch.tensor(rows, device=device).split(8):  # the logits of more may not fit
            model(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).cpu()

    with torch.inference_mode():
        return _rates(generate, score, work, batched=True)


def per_second(amount: int, action: Callable[[], object]) -> float:
    """The median, after a run that warms up."""
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return amount / statistics.median(seconds[1:])


def _rates(
    generate: Callable[..., None], score: Callable[..., None], work: Workload, batched: bool
) -> dict[str, float]:
    prompts, long = random_rows(work.batch, PROMPT), random_rows(1, work.prefill)
    rates = {
        "decode": per_second(work.new_tokens, lambda: generate(prompts[:1], work.new_tokens)),
        "prefill": per_second(work.prefill, lambda: generate(long, 1)),
    }
    if batched:
        rows = random_rows(work.batch, work.row + 1)
        rates["batched decode"] = per_second(work.batch * work.new_tokens, lambda: generate(prompts, work.new_tokens))
        rates["score"] = per_second(work.batch * work.row, lambda: score(rows))
    return rates
