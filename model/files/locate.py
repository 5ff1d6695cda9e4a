"""Finds the model that a user names, on disk or in the Hugging Face cache. Nothing here downloads."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

from jitney.model.errors import JitneyError
from jitney.model.files.draft_heads import holds_draft_head
from jitney.model.files.hf_folder import ADAPTER, CONFIG, weight_files
from jitney.model.files.hub_cache import MAIN, HubName
from jitney.model.files.palette import PALETTE
from jitney.model.files.shards import gguf_models, shard_names

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")  # The first that is there counts.
_BESIDE_THE_WEIGHTS = (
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
MORE_TEMPLATES = "additional_chat_templates"
_OTHER_TOOLS_NAME = re.compile(r"^hf:|\b(hf|huggingface)\.co/|:[\w.-]+$")  # a URL, or Ollama's and llama.cpp's tag


def beside_the_weights(names: Collection[str]) -> list[str]:
    """Those of a folder's files that loading reads, apart from the weights."""
    unread = (*TOKENIZERS[2:], "merges.txt") if TOKENIZERS[0] in names else ()
    return [name for name in _BESIDE_THE_WEIGHTS if name in names and name not in unread]


def locate(model: str | Path) -> Path:
    """The GGUF file or Hugging Face folder for a path, a palette alias, `owner/repo` or `owner/repo/file.gguf`.

    All but a path may end in `@REVISION`: a branch, a tag or a commit.
    """
    name = str(model)
    path = os.path.expanduser(name)
    return Path(path) if os.path.exists(path) else locate_cached(name)


def locate_cached(name: str) -> Path:
    hub = HubName.parse(name)
    if hub is None:
        raise _unknown(name)
    snapshots = hub.snapshots()
    if not snapshots:
        if hub.repository.endswith(".gguf"):
            raise _unknown(name)
        raise _not_pulled(name, hub, hub.file or CONFIG)
    file = hub.file or _only_gguf(hub, snapshots)
    for folder in snapshots:
        if not _missing(folder, file):
            if folder != snapshots[0]:
                _note_earlier(hub, folder.name)
            return folder / shard_names(file)[0] if file else folder
    raise _not_pulled(name, hub, _missing(snapshots[0], file)[0])


def _missing(folder: Path, file: str | None) -> list[str]:
    if file:
        needed = shard_names(file)
    elif (folder / ADAPTER[0]).exists() and not (folder / CONFIG).exists():
        needed = list(ADAPTER)
    else:
        needed = [CONFIG, *weight_files(folder)]
        if not (any((folder / name).exists() for name in TOKENIZERS) or holds_draft_head(folder)):
            needed.append(TOKENIZERS[0])
    return [part for part in needed if not os.path.exists(folder / part)]


def _only_gguf(hub: HubName, snapshots: list[Path]) -> str | None:
    if any(any(folder.glob("*.safetensors")) for folder in snapshots):
        return None
    models = gguf_models([path.relative_to(one).as_posix() for one in snapshots for path in one.rglob("*.gguf")])
    if len(models) > 1:
        choices = ", ".join(str(replace(hub, file=model)) for model in models)
        raise JitneyError(f"several files of {hub} are here. Name one: {choices}")
    return models[0] if models else None


@cache  # A command looks its model up more than once.
def _note_earlier(hub: HubName, commit: str) -> None:
    message = "%s is from commit %s, and %s has moved on since: `jitney pull %s` updates it"
    logging.getLogger("jitney").warning(message, hub, commit[:12], MAIN, hub)


def _unknown(name: str) -> JitneyError:
    if _OTHER_TOOLS_NAME.search(name):
        return JitneyError(
            f"there is no file or folder {name}. A model on the hub is named owner/repo, and one of its quantizations "
            "owner/repo/file.gguf"
        )
    if "/" in name or name.endswith(".gguf"):
        return JitneyError(f"there is no file or folder {name}")
    return JitneyError(
        f"{name!r} is not a file, a folder, a hub id (owner/repo) or an alias. The aliases are {', '.join(PALETTE)}."
    )


def _not_pulled(name: str, hub: HubName, file: str) -> JitneyError:
    lead = "" if name.partition("@")[0] in PALETTE else f"there is no file or folder {name}, and "
    absent = f"{file} of {replace(hub, file=None)} is not in the Hugging Face cache"
    return JitneyError(f"{lead}{absent}. To download it, run `jitney pull {name}`.")
