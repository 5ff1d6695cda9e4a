"""Finding and building a model's tokenizer."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.locate import locate
from jitney.model.text.from_folder import read_parts, tokenizer_file
from jitney.model.text.from_gguf import GgufTokenizer
from jitney.model.text.settings import FolderSettings
from jitney.model.text.tokenizer import Tokenizer


def load_tokenizer(model: str | Path, *, tokenizer: str | Path | None = None) -> Tokenizer:
    """The tokenizer of a GGUF file, a Hugging Face folder or a pulled model. No weights are read.

    `tokenizer` takes the place of the model's own: a tokenizer.json, a tokenizer.model, or another model.
    """
    path = locate(model)
    loaded = _located(path, tokenizer)
    for notice in loaded.notices:
        warnings.warn(f"{path}: {notice}", stacklevel=2)
    return loaded


def tokenizer_for(path: Path, metadata: Mapping[str, Any] | None, override: str | Path | None = None) -> Tokenizer:
    """As `load_tokenizer`, for a model that is already located: a GGUF file with its metadata, or a folder."""
    if override is not None:
        return _overridden(path, metadata, locate(override))
    if metadata is None:
        file = tokenizer_file(path) if path.is_dir() else path
        return Tokenizer(*read_parts(file, FolderSettings(file.parent)))
    try:
        return _from_gguf(path, GgufTokenizer(metadata))
    except JitneyError as error:
        raise JitneyError(f"{path}: {error}") from error


def _located(path: Path, override: str | Path | None) -> Tokenizer:
    metadata = open_gguf(path).metadata if path.is_file() and not _is_tokenizer_file(path) else None
    return tokenizer_for(path, metadata, override)


def _from_gguf(path: Path, source: GgufTokenizer) -> Tokenizer:
    reason = source.unsupported()
    if reason is None:
        vocabulary = source.vocabulary()
        conventions = source.conventions(vocabulary)
        conventions = replace(conventions, notices=source.guesses() + conventions.notices)
        return Tokenizer(
            vocabulary, conventions, source.encoder(vocabulary, conventions), source.format_1_encoder(vocabulary)
        )
    beside = path.with_name("tokenizer.json")
    if not beside.is_file():
        raise JitneyError(f"{reason}. Put the model's tokenizer.json beside the file, or pass --tokenizer")
    vocabulary, conventions, encoder = read_parts(beside, FolderSettings(path.parent))
    if source.has_vocabulary():
        # A folder of downloads can hold several models, and the tokenizer of only one.
        if difference := source.vocabulary().disagreement(vocabulary):
            raise JitneyError(f"{reason}, and the tokenizer.json beside it is another model's: {difference}")
        conventions = source.conventions(vocabulary, conventions.adds_bos)
    return Tokenizer(vocabulary, conventions, encoder)


def _overridden(path: Path, metadata: Mapping[str, Any] | None, override: Path) -> Tokenizer:
    file = tokenizer_file(override) if override.is_dir() else override
    if not _is_tokenizer_file(file) or file.with_name("tokenizer_config.json").is_file():
        return _located(override, None)
    # A lone file names no stop token and no chat template, so those remain the model's.
    vocabulary, conventions, encoder = read_parts(file, FolderSettings(path if path.is_dir() else file.parent))
    if metadata is not None:
        conventions = GgufTokenizer(metadata).conventions(vocabulary, conventions.adds_bos)
    return Tokenizer(vocabulary, conventions, encoder)


def _is_tokenizer_file(path: Path) -> bool:
    return path.suffix in (".json", ".model") and path.is_file()
