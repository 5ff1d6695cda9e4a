"""Tokens a second of Jitney and of transformers, and the device's ceilings."""

import math
import statistics
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from devices import rehearsal
from devices.shapes import SHAPES, random_model, random_rows

import jitney
from jitney.engine.device import guard
from jitney.model.weights.unread import Unread, stored_bytes

REPEATS = 3
PROMPT = 16  # of a row in a batch

Actions = dict[str, Callable[[], None]]


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    batch: int  # the rows of batched decoding, and of scoring
    prefill: int  # the tokens before one row decodes
    row: int  # the tokens that scoring feeds a row
    side: int  # of the square matrices that find the ceilings


FULL, TRIAL = Workload(128, 32, 1536, 512, 8192), Workload(16, 2, 128, 32, 512)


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
        "bandwidth": 16 * 2 * block.nbytes / seconds(lambda: often(copy, block)),
        "peak": 16 * 2 * work.side**3 / seconds(lambda: often(times, square, square)),
    }


def token_costs(shape: str, weights: str, work: Workload) -> dict[str, float]:
    """The bytes that decoding reads for a token, and the operations of the matmuls that feed and score one."""
    model = random_model(shape, weights)
    used = {name: tree for name, tree in model.weights.items() if name != "token_embd"}
    (pool,) = model.network().state_spec.pools
    position = 2 * pool.layers * pool.kv_heads * (pool.key_size + pool.value_size)  # in bytes of a 16-bit cache

    def operations(tree: Any) -> int:
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Unread))
        return sum(2 * math.prod(leaf.shape) * len(leaf.places) for leaf in leaves if isinstance(leaf, Unread))

    return {
        "decode": stored_bytes(used) + position * (work.prefill + work.new_tokens / 2),
        "batched decode": stored_bytes(used) / work.batch + position * (PROMPT + work.new_tokens / 2),
        "prefill": operations(used["blocks"]),
        "score": operations(used),
    }


def compile_jitney(shape: str, weights: str, work: Workload, where: dict[str, Any], folder: str) -> None:
    """Leaves `time_jitney`'s programs in the folder."""
    with _jitney(shape, weights, work, where, folder) as actions:
        rehearsal.rehearse(actions.values())


def time_jitney(shape: str, weights: str, work: Workload, where: dict[str, Any], folder: str) -> dict[str, float]:
    with _jitney(shape, weights, work, where, folder) as actions:
        return _rates(actions, work)


@contextmanager
def _jitney(shape: str, weights: str, work: Workload, where: dict[str, Any], folder: str) -> Iterator[Actions]:
    session = jitney.Session(random_model(shape, weights), precision="fast", **where)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        session.forget_prefix()
        session.generate_many(prompts, batch_size=len(prompts), max_tokens=tokens, ignore_eos=True)

    def score(rows: list[list[int]]) -> None:
        session.forget_prefix()
        session.score_many(rows, batch_size=len(rows))

    # The guard would run the whole model on the CPU. `agreement` compares two of its layers, in all these types.
    with rehearsal.keep_programs(folder), mock.patch.object(guard, "judge"), mock.patch.object(guard, "on_the_cpu"):
        yield _actions(generate, score, work, batched=weights == "BF16")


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
        return _rates(_actions(generate, score, work, batched=True), work)


def seconds(action: Callable[[], object]) -> float:
    """The median, after a run that warms up."""
    return statistics.median(timeit.repeat(action, repeat=1 + REPEATS, number=1)[1:])


def _actions(generate: Callable[..., None], score: Callable[..., None], work: Workload, batched: bool) -> Actions:
    """The longer of two turns comes first, so that the other finds the cache large enough and shares its programs."""
    long, short = random_rows(1, work.prefill + 1), random_rows(work.batch, PROMPT)
    actions = {"turn": partial(generate, long, 1 + work.new_tokens), "first token": partial(generate, long, 1)}
    if batched:
        actions["turns"] = partial(generate, short, 1 + work.new_tokens)
        actions["first tokens"] = partial(generate, short, 1)
        actions["score"] = partial(score, random_rows(work.batch, work.row + 1))
    return actions


def _rates(actions: Actions, work: Workload) -> dict[str, float]:
    taken = {name: seconds(action) for name, action in actions.items()}
    rates = {
        "decode": work.new_tokens / (taken["turn"] - taken["first token"]),
        "prefill": work.prefill / taken["first token"],
    }
    if "score" in taken:
        rates["batched decode"] = work.batch * work.new_tokens / (taken["turns"] - taken["first tokens"])
        rates["score"] = work.batch * work.row / taken["score"]
    return rates
