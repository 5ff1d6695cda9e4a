"""Writes a folder in Hugging Face's manner."""

import json
import math
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor


@contextmanager
def writing_folder(path: Path, clashing: Collection[str]) -> Iterator[Path]:
    """Gives a folder to write to, whose files then move into `path`. After a failure `path` is as it was.

    `clashing` files would change what the new ones mean, so `path` may hold them only if they are replaced.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as name:
            partial = Path(name)
            yield partial
            if left := [each for each in clashing if (path / each).exists() and not (partial / each).exists()]:
                raise JitneyError(f"{path} holds {left[0]}, which would be read too: choose another folder")
            files = [file for file in partial.rglob("*") if file.is_file()]
            for file in files:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            for file in files:
                target = path / file.relative_to(partial)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
    except OSError as error:
        raise JitneyError(f"cannot write {path}: {error.strerror or error}") from error


def write_safetensors(path: Path, tensors: Sequence[Tensor]) -> int:
    """Writes the tensors as float32, in order and one at a time. Returns where in the file the first begins."""
    ends = accumulate((4 * math.prod(tensor.shape) for tensor in tensors), initial=0)
    table = {
        tensor.name: {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        for tensor, offsets in zip(tensors, pairwise(ends), strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **table}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor.dense()).data)
    return 8 + len(header)
