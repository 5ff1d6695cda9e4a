"""Opens a Hugging Face model's folder, with its own configuration keys and tensor names."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint
from jitney.model.files.quantized import assemble
from jitney.model.files.safetensors_file import StoredArray, read_arrays
from jitney.model.files.shards import gguf_models
from jitney.model.files.source import Source

T = TypeVar("T")

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 << 20
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
# What torch.compile, FSDP, activation checkpointing and DistributedDataParallel put in the names of all that they wrap.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def open_folder(path: str | Path, *, own_adapter: bool = False) -> Checkpoint:
    """`metadata` is the content of config.json; `files` are that file, then the weights.

    `own_adapter` says that an adapter in the folder is not being overlooked.
    """
    folder = Path(path)
    names = _present_weights(folder)
    if (folder / ADAPTER[0]).exists() and not own_adapter:
        raise JitneyError(
            f"{folder} holds a model and also an adapter ({ADAPTER[0]}), which transformers would apply. "
            "To apply it, give the folder as --adapter too. To leave it out, move its files to another folder"
        )
    config = read_json(folder / CONFIG)
    if config.get("transformers_weights") not in (None, WEIGHTS if names == [WEIGHTS] else INDEX):
        raise JitneyError(
            f"transformers_weights in {folder / CONFIG} names other weights than {names[0]}. "
            f"Call the right ones {WEIGHTS} or {INDEX}, and remove that key"
        )
    arrays, files = folder_arrays(folder)
    tensors, notices = assemble(config, arrays, str(folder))
    return Checkpoint(config, tensors, files, notices)


def folder_arrays(folder: Path) -> tuple[dict[str, StoredArray], tuple[Path, ...]]:
    """The arrays of all shards, and the files: config.json, then the weights."""
    names, arrays = _present_weights(folder), dict[str, StoredArray]()
    for number, name in enumerate(names, 1):
        if not (folder / name).exists():
            raise JitneyError(f"shard {number} of {len(names)} is missing: {folder / name}")
        shard = unwrapped(read_arrays(folder / name), folder / name)
        if repeated := arrays.keys() & shard.keys():
            raise JitneyError(f"tensor {min(repeated)!r} is in {folder / name} and in an earlier shard too")
        arrays |= shard
    return arrays, tuple(folder / name for name in (CONFIG, *names))


def _present_weights(folder: Path) -> list[str]:
    names = weight_files(folder)
    if not (folder / names[0]).exists() and names == [WEIGHTS]:
        raise _no_weights(folder)
    return names


def unwrapped(tensors: Mapping[str, T], file: Path) -> dict[str, T]:
    """The tensors of a file, under the names that they have in the bare model."""
    bare: dict[str, T] = {}
    for name, tensor in tensors.items():
        if (key := _WRAPPERS.sub("", name)) in bare:
            raise JitneyError(f"{file} has {key!r} twice, both with and without a wrapper such as '_orig_mod.'")
        bare[key] = tensor
    return bare


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights. As in transformers, a whole file wins over an index."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not places or not isinstance(places, dict):
        raise JitneyError(f"{folder / INDEX} has no weight_map")
    for name in places.values():
        # Checked by name, since the hub's cache is made of links that do lead out of the folder.
        if not (isinstance(name, str) and name.isprintable() and Path(name).name == name and name != ".."):
            raise JitneyError(f"{folder / INDEX} refers to {name!r}, which is not a file in its own folder")
    return sorted(set(places.values()))


def read_json(path: Path) -> dict[str, Any]:
    source = Source.at(path)
    source.refuse_stand_ins()
    if source.size > MAX_JSON_BYTES:
        raise JitneyError(f"{path} has {source.size:,} bytes; the limit is {MAX_JSON_BYTES:,}")
    with source.open() as file:
        text = file.read()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JitneyError(f"{path} is incomplete or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise JitneyError(f"{path} does not hold a JSON object")
    return content


def _no_weights(folder: Path) -> JitneyError:
    names = sorted(path.name for path in folder.glob("*"))
    if models := gguf_models(names):
        return JitneyError(f"{folder} has no {WEIGHTS}. Give the path of one of its GGUF files: {', '.join(models)}")
    if ADAPTER[0] in names:
        base = read_json(folder / ADAPTER[0]).get("base_model_name_or_path")
        return JitneyError(
            f"{folder} holds an adapter, not a model. Give its base model{f' ({base!r:.200})' * bool(base)}, "
            "and this folder as --adapter"
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return JitneyError(
            f"{folder} has weights only as pickles ({', '.join(pickles)}), which can run code when read. "
            "Save the model as safetensors."
        )
    return JitneyError(f"{folder} is not a model's folder: it has neither {WEIGHTS} nor {INDEX}")
