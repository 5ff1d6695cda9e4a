"""The names of a split GGUF file: `PREFIX-00001-of-00003.gguf`, counting from 1."""

import re

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# Files that go with a model: a projector for images, an importance matrix, a head that predicts further tokens.
_COMPANION = re.compile(r"mmproj[^/]*$|(^|/)(imatrix|mtp-)[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every file of the model that the file `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if not match or int(match[2]) == 0:
        return [name]
    return [f"{match[1]}-{number:05d}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def gguf_models(names: list[str]) -> list[str]:
    """The file to open for each GGUF model among `names`."""
    return sorted({shard_names(name)[0] for name in names if name.endswith(".gguf") and not _COMPANION.search(name)})
