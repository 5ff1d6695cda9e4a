"""Where each of Jitney's taps is in a transformers model, and its values there, taken with forward hooks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

EAGER = {"attn_implementation": "eager", "use_kernels": False}  # for `from_pretrained`
_FUSED_QKV = ("c_attn", "qkv_proj", "query_key_value")


def hooked(model: nn.Module, tokens: list[int]) -> dict[str, np.ndarray]:
    """Every tap's value at every position, by the tap's name. The model must be loaded with `EAGER`."""
    found: dict[str, Tensor] = {}
    config, base, handles = model.config, model.base_model, []

    def watch(name: str, module: nn.Module | None, pick: Callable[[tuple, Any], Tensor]) -> None:
        if module is not None:
            handles.append(module.register_forward_hook(lambda _, *seen: found.update({name: pick(*seen).clone()})))

    watch("hook_embed", model.get_input_embeddings(), lambda _, y: y * getattr(config, "embedding_multiplier", 1))
    watch("ln_final.hook_normalized", _child(base, "norm", "ln_f", "final_layer_norm", "embedding_norm"), _output)
    for number, layer in enumerate(_child(base, "layers", "h")):
        _watch_layer(lambda kind, *rest, n=number: watch(f"blocks.{n}.{kind}", *rest), config, layer)
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False)
    for handle in handles:
        handle.remove()
    for name in [
        name for name in found if name.endswith("resid_pre") and not getattr(config, "use_parallel_residual", 0)
    ]:
        found[name.replace("_pre", "_mid")] = found[name] + found[name.replace("resid_pre", "attn_out")]
    return {name: value[0].numpy() for name, value in found.items()}


def _watch_layer(watch: Callable, config: Any, layer: nn.Module) -> None:
    mixer = _child(layer, "self_attn", "attn", "attention", "linear_attn", "conv")
    mlp = _child(layer, "mlp", "feed_forward")
    after = hasattr(layer, "post_feedforward_layernorm")  # the branches end in norms

    def added(_: tuple, y: Any) -> Tensor:
        return _output(_, y) * getattr(config, "residual_multiplier", 1)

    watch("hook_resid_pre", layer, _input)
    watch("hook_resid_post", layer, _output)
    watch("hook_attn_out", layer.post_attention_layernorm if after else mixer, added)
    watch("hook_mlp_out", layer.post_feedforward_layernorm if after else mlp, added)
    watch("mlp.hook_pre", _child(mlp, "gate_proj", "c_fc", "dense_h_to_4h", "w1"), _output)
    watch("mlp.hook_pre", _child(mlp, "gate_up_proj"), lambda _, y: y.chunk(2, -1)[0])
    watch("mlp.hook_post", _child(mlp, "down_proj", "c_proj", "dense_4h_to_h", "w2"), _input)
    if mixer is _child(layer, "self_attn", "attn", "attention"):
        _watch_attention(watch, config, mixer)


def _watch_attention(watch: Callable, config: Any, attention: nn.Module) -> None:
    heads = config.num_attention_heads
    size = getattr(attention, "head_dim", None) or getattr(attention, "head_size", None)

    def split(y: Tensor) -> Tensor:
        return y.unflatten(-1, (-1, size))

    watch("attn.hook_pattern", attention, lambda _, y: y[1].transpose(1, 2))
    output = _child(attention, "o_proj", "c_proj", "dense", "out_proj")
    watch("attn.hook_z", output, lambda x, _: x[0].unflatten(-1, (heads, -1)))
    if (fused := _child(attention, *_FUSED_QKV)) is None:
        # Qwen3.5 has each head's gate after its query.
        watch(
            "attn.hook_q",
            _child(attention, "q_proj", "q_b_proj"),
            lambda _, y: y.unflatten(-1, (heads, -1))[..., :size],
        )
        watch("attn.hook_k", _child(attention, "k_proj"), lambda _, y: split(y))
        watch("attn.hook_v", _child(attention, "v_proj", "k_proj"), lambda _, y: split(y))
        return

    def parts(y: Tensor) -> tuple[Tensor, ...]:
        if hasattr(attention, "query_key_value"):
            return y.unflatten(-1, (heads, -1)).chunk(3, -1)
        return split(y)[..., :heads, :], *split(y)[..., heads:, :].chunk(2, -2)

    for index, part in enumerate("qkv"):
        watch(f"attn.hook_{part}", fused, lambda _, y, index=index: parts(y)[index])


def _child(module: nn.Module, *names: str) -> Any:
    return next((child for name in names if isinstance(child := getattr(module, name, None), nn.Module)), None)


def _input(inputs: tuple, _: Any) -> Tensor:
    return inputs[0]


def _output(_: tuple, y: Any) -> Tensor:
    return y[0] if isinstance(y, tuple) else y
