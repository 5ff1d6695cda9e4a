"""Finds the model that a user names, on disk or in the Hugging Face cache. Nothing here downloads."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jitney.model.errors import JitneyError
from jitney.model.files.hf_folder import CONFIG, weight_files
from jitney.model.files.palette import PALETTE
from jitney.model.files.shards import gguf_models, shard_names

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")  # The first that is there counts.
BESIDE_THE_WEIGHTS = (
    CONFIG,
    "generation_config.json",
    *TOKENIZERS,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[^/]*/)*[^/]+\.gguf))?", re.ASCII)


@dataclass(frozen=True)
class HubName:
    """A repository, or one GGUF file in it."""

    repository: str
    file: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        if name in PALETTE:
            return cls(PALETTE[name])
        match = _HUB_NAME.fullmatch(name)
        return cls(match[1], match[2]) if match else None


def locate(model: str | Path) -> Path:
    """The GGUF file or Hugging Face folder for a path, a palette alias, `owner/repo` or `owner/repo/file.gguf`."""
    name = str(model)
    path = os.path.expanduser(name)
    return Path(path) if os.path.exists(path) else locate_cached(name)


def locate_cached(name: str) -> Path:
    hub = HubName.parse(name)
    if hub is None:
        raise _unknown(name)
    folder = _snapshot(hub.repository)
    if folder is None:
        if hub.repository.endswith(".gguf"):
            raise _unknown(name)
        raise _not_pulled(name, hub, hub.file or CONFIG)

    file = hub.file or _only_gguf(name, folder)
    if file:
        needed = shard_names(file)
    else:
        tokenizer = next((choice for choice in TOKENIZERS if (folder / choice).exists()), TOKENIZERS[0])
        needed = [CONFIG, *weight_files(folder), tokenizer]
    for part in needed:
        if not os.path.exists(folder / part):
            raise _not_pulled(name, hub, part)
    return folder / needed[0] if file else folder


def _snapshot(repository: str) -> Path | None:
    """Follows the cache's documented layout, since the hub's own look-up imports its whole HTTP client."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    if not os.path.isfile(root / "refs" / "main"):
        return None
    return root / "snapshots" / (root / "refs" / "main").read_text().strip()


def _only_gguf(name: str, folder: Path) -> str | None:
    if any(folder.glob("*.safetensors")):
        return None
    models = gguf_models([path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")])
    if len(models) > 1:
        raise JitneyError(f"several files of {name} are here. Name one: {', '.join(f'{name}/{m}' for m in models)}")
    return models[0] if models else None


def _unknown(name: str) -> JitneyError:
    if "/" in name or name.endswith(".gguf"):
        return JitneyError(f"there is no file or folder {name}")
    return JitneyError(
        f"{name!r} is not a file, a folder, a hub id (owner/repo) or an alias. The aliases are {', '.join(PALETTE)}."
    )


def _not_pulled(name: str, hub: HubName, file: str) -> JitneyError:
    lead = "" if name in PALETTE else f"there is no file or folder {name}, and "
    return JitneyError(
        f"{lead}{file} of {hub.repository} is not in the Hugging Face cache. To download it, run `jitney pull {name}`."
    )
