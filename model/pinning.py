"""Loads a model together with the hashes of the very bytes that it was made from.

Hashing files and then loading them would read each twice, and they could be swapped in between. So they are read once,
into a private folder, and the model is loaded from there.
"""

import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path

from jitney.model.errors import JitneyError
from jitney.model.files.hf_folder import INDEX
from jitney.model.files.hub_cache import Origin
from jitney.model.files.locate import beside_the_weights, locate
from jitney.model.files.source import Source
from jitney.model.loading import load, open_checkpoint
from jitney.model.model import Model
from jitney.model.text.from_gguf import GgufTokenizer

_CHUNK = 1 << 20


def load_pinned(model: str | Path) -> tuple[Model, dict[str, str]]:
    """The model, and the SHA-256 of each file of its weights, configuration and tokenizer, by the file's name."""
    path = locate(model)
    folder = path if path.is_dir() else path.parent
    # All are noted before any is read, so that a swap cannot pair one model's weights with another's tokenizer.
    sources = [Source.at(file) for file in _files(path, folder)]
    with tempfile.TemporaryDirectory(prefix="jitney-") as private:
        hashes = {source.path.name: _copy(source, Path(private)) for source in sources}
        try:
            loaded = load(Path(private) / path.relative_to(folder))
        except JitneyError as error:
            raise JitneyError(str(error).replace(private, str(folder))) from error
    files = tuple(folder / file.name for file in loaded.files)
    return replace(loaded, path=path, files=files, origin=Origin.of(model, path)), hashes


def _files(path: Path, folder: Path) -> list[Path]:
    checkpoint = open_checkpoint(path)
    if not path.is_dir() and GgufTokenizer(checkpoint.metadata).unsupported() is None:
        return list(checkpoint.files)
    beside = (folder / name for name in (*beside_the_weights([file.name for file in folder.iterdir()]), INDEX))
    return sorted({*checkpoint.files, *filter(Path.is_file, beside)})


def _copy(source: Source, folder: Path) -> str:
    digest = hashlib.sha256()
    with source.open() as file:
        try:
            with (folder / source.path.name).open("wb") as copy:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
                    copy.write(chunk)
        except OSError as error:
            raise JitneyError(
                f"cannot copy {source.path} to {folder.parent} to pin it: {error.strerror}. TMPDIR chooses the folder."
            ) from error
    return digest.hexdigest()
