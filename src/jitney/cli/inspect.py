"""`jitney inspect`."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jitney.cli import options, output
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.model.config import Config
    from jitney.model.files.checkpoint import Checkpoint
    from jitney.model.footprint import Footprint


def inspect(
    model: options.ModelName,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor too.")] = False,
    tokenizer: options.TokenizerPath = None,
    context: options.Context = None,
    json: options.Json = False,
) -> None:
    """Describe a model: whether it would load, and the memory it needs. A config.json is enough."""
    from jitney.model.files.locate import locate

    found = _describe(locate(model), tokenizer, context)
    if not tensors:
        del found["tensors"]
    if json:
        output.print_json(found)
    else:
        _print(found)


def _describe(path: Path, tokenizer: str | None, context: int | None) -> dict[str, Any]:
    """A model that Jitney cannot run is described as far as it can be, and `problems` says why."""
    from jitney.model import footprint
    from jitney.model.text.loading import tokenizer_for

    checkpoint = footprint.open_without_reading(path)
    is_folder, whole = checkpoint.files[0].suffix == ".json", not footprint.is_configuration_alone(checkpoint)
    problems, config, memory, text = [], None, None, None
    types = _types(checkpoint)
    parameters = sum(kind["parameters"] for kind in types.values())
    try:
        needs = footprint.footprint(checkpoint)
    except JitneyError as error:
        problems.append(str(error))
    else:
        config, parameters = _settings(needs.config), parameters or needs.parameters
        memory = _memory(needs, context)
    try:
        if whole or tokenizer:
            found = tokenizer_for(path, None if is_folder else checkpoint.metadata, tokenizer)
            names = ("size", "bos_id", "eos_id", "adds_bos", "digest", "chat_template")
            text = {name: getattr(found, name) for name in names} | {"stop_ids": sorted(found.stop_ids)}
    except JitneyError as error:
        problems.append(str(error))
    declared = checkpoint.metadata.get("model_type" if is_folder else "general.architecture")
    return {
        "path": path,
        "architecture": config["architecture"] if config else declared,
        "parameters": parameters,
        "bytes": sum(file.stat().st_size for file in checkpoint.files),
        "loads": not problems,
        "from_configuration_alone": not whole,
        "memory": memory,
        "config": config,
        "types": types,
        "tensors": [
            {"name": name, "type": tensor.type.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for name, tensor in checkpoint.tensors.items()
        ],
        "tokenizer": text,
        "problems": problems,
    }


def _memory(needs: "Footprint", context: int | None) -> dict[str, int]:
    from jitney.engine.cache.footprint import session_bytes

    most = needs.config.context_length
    if context is not None and context > most:
        raise JitneyError(f"--context is {context:,}, but the model's context is {most:,}")
    fast, exact = (session_bytes(needs.config.state_spec, context or most, size) for size in (2, 4))
    return {"weights": needs.weight_bytes, "context": context or most, "cache_fast": fast, "cache_exact": exact}


def _settings(config: "Config") -> dict[str, Any]:
    """The configuration, with each kind of layer given once. The usual sizes of attention are repeated at the top."""
    found, layers = asdict(config), {}  # type: ignore[var-annotated]
    for number, (spec, fields) in enumerate(zip(config.layer_specs, found.pop("layer_specs"), strict=True)):
        layers.setdefault(spec, fields | {"biases": sorted(spec.biases), "layers": []})["layers"].append(number)
    mixers = [layer["mixer"] for layer in layers.values()]
    sizes = {key: mixer[key] for mixer in mixers[::-1] for key in ("heads", "kv_heads", "head_size") if key in mixer}
    return found | sizes | {"layer_kinds": config.layer_kinds, "layer_specs": list(layers.values())}


def _types(checkpoint: "Checkpoint") -> dict[str, dict[str, int]]:
    types: dict[str, dict[str, int]] = {}
    for tensor in checkpoint.tensors.values():
        total = types.setdefault(tensor.type.name, {"tensors": 0, "parameters": 0, "bytes": 0})
        total["tensors"] += 1
        total["parameters"] += math.prod(tensor.shape)
        total["bytes"] += tensor.nbytes
    return types


def _print(found: dict[str, Any]) -> None:
    text = dict(found["tokenizer"] or {})
    template = text.pop("chat_template", None)
    facts = {name: found[name] for name in ("path", "architecture", "parameters", "bytes")}
    output.print_table(_facts(facts | (found["config"] or {}) | {"tokenizer": text}))
    if types := [(name, *(f"{count:,}" for count in counts.values())) for name, counts in found["types"].items()]:
        output.write("\n")
        output.print_table(types, ("type", "tensors", "parameters", "bytes"), right=(1, 2, 3))
    if "tensors" in found:
        output.write("\n")
        rows = [(t["name"], t["type"], " x ".join(map(str, t["shape"])), f"{t['bytes']:,}") for t in found["tensors"]]
        output.print_table(rows, ("tensor", "type", "shape", "bytes"), right=(3,))
    if found["tokenizer"]:
        output.write(f"\nchat template:\n{template}\n" if template else "\nno chat template\n")
    if memory := found["memory"]:
        weights, fast, exact = (f"{memory[key] / 1e9:,.3f} GB" for key in ("weights", "cache_fast", "cache_exact"))
        output.write(f"\nThe weights take about {weights}. For one sequence of {memory['context']:,} tokens, a ")
        output.write(f"session's cache takes up to {fast} in fast precision and {exact} in exact.\n")
    if found["loads"]:
        alone = ", as far as its configuration shows" if found["from_configuration_alone"] else ""
        output.write(f"\nJitney can run this model{alone}.\n")
    for problem in found["problems"]:
        output.write(f"\nJitney cannot run this model: {problem}\n")


def _facts(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _facts(value, f"{prefix}{name}.")
        elif name == "layer_kinds":
            yield "layers", ", ".join(f"{value.count(kind)} {kind}" for kind in dict.fromkeys(value))
        elif name == "layer_specs":
            for layer in value:
                yield from _facts(layer, f"layer {layer['layers'][0]}: ")
        elif isinstance(value, tuple | list):
            yield from [(prefix + name, shorten(", ".join(map(str, value)), 60))] * any(x is not None for x in value)
        elif value is not None:
            yield prefix + name, f"{value:,}" if name in ("parameters", "bytes") else value
