"""Finds the files that a user means by paths, folders, patterns and URLs."""

import glob
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from jitney.data.readers import named_format
from jitney.data.storage import File, Place, locate
from jitney.model.errors import JitneyError

MOST_NAMED = 5
# What `datasets` and scoring jobs keep beside their rows.
_BOOKKEEPING = re.compile(r"state\.json|dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}.*\.arrow|.*\.job")

_log = logging.getLogger("jitney")
JOB_FOLDER = ".jitney"  # in a folder of outputs


def find(places: Iterable[Place], format: str | None = None, *, excluding: File | None = None) -> list[File]:
    """The files in the order given, those of a folder or a pattern in the order of their names.

    A folder gives the files whose names say how to read them, or with a `format`, all. Neither it nor a pattern gives
    hidden files, or what is at `excluding`, where a command writes.
    """
    found: dict[str, File] = {}
    for place in map(locate, places):
        for file in _files(place, format, excluding):
            if found.setdefault(file.url, file) is not file:
                _log.warning("%s is among the inputs twice, and is read once", file)
    return list(found.values())


def refuse_file_name(text: str) -> None:
    """For a string that would be scored, where its author may have meant the file."""
    if _is_file_name(text):
        raise JitneyError(f"the text {text!r} is the name of a file; to read the file, pass pathlib.Path({text!r})")


def check_rows(rows: Any) -> None:
    """Refuses what can be iterated, but would give characters, the names of columns or files, or no fixed order."""
    if isinstance(rows, str | bytes | Mapping | Set) or hasattr(rows, "columns") or not isinstance(rows, Iterable):
        raise JitneyError(f"rows is a {type(rows).__name__}; give a list of dicts or texts, or a pathlib.Path")
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, str) and _is_file_name(row) for row in rows):
        refuse_file_name(rows[0])


def listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)


def _is_file_name(text: str) -> bool:
    if len(text) > 1024:
        return False
    if os.path.isfile(text) or (re.search(r"\w/", text) and os.path.isdir(text)):
        return True
    return not re.search(r"\s", text) and named_format(File(None, text, text, text)) is not None


def _files(place: File, format: str | None, excluding: File | None) -> list[File]:
    if place.is_stream:
        return [place]
    # A file's own name may look like a pattern. Asking a bucket for a pattern as a key only wastes a request.
    is_pattern = glob.has_magic(place.plain_path)
    info = None if is_pattern and not place.local else place.info()
    if info and info["type"] != "directory":
        return [place.described(info)]
    if not (info or is_pattern):
        raise JitneyError(f"cannot read {place}: No such file or directory")
    candidates = {file.name: file for file in (_walk(place, "") if info else _matches(place))}
    found = [file for _, file in sorted(candidates.items()) if not _is_within(file, excluding)]
    if candidates and not found:
        raise JitneyError(f"all of {place} lies within the output {excluding}, which is not read: write elsewhere")
    inside = [name for name, file in candidates.items() if _is_within(file, excluding) and file.path != excluding.path]  # type: ignore[union-attr]
    if inside and excluding and excluding.beneath(JOB_FOLDER).info() is None:
        _log.warning("left out of %s, as they lie within the output %s: %s", place, excluding, listed(sorted(inside)))
    if info and format is None and (unread := [file.name for file in found if not named_format(file)]):
        _log.warning("left out of %s, as their names say no format (see --format): %s", place, listed(unread))
        found = list(filter(named_format, found))
    if not found:
        raise JitneyError(f"there is no file to read in {place}" if info else f"no file matches {place}")
    return found


def _walk(root: File, name: str) -> Iterator[File]:
    """fsspec's own walk passes over symbolic links, of which a hub cache is made, and folders that it cannot list."""
    folder = root.beneath(name) if name else root
    for info in folder.attempt("list", folder.fs.ls, folder.path, detail=True):
        own = posixpath.basename(info["name"].rstrip("/"))
        if info["name"].rstrip("/") != folder.path.rstrip("/") and not _is_hidden(own):
            yield from _entry(root, posixpath.join(name, own), info)


def _matches(pattern: File) -> Iterator[File]:
    parts = pattern.path.split("/")
    fixed = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    head, chain, tail = pattern.label.partition("::")
    label = head.rstrip("/").removesuffix("/".join(parts[fixed:]).rstrip("/"))
    root = replace(pattern, path="/".join(parts[:fixed]) + "/" * bool(fixed), label=label + chain + tail)
    if pattern.local:
        matches: Mapping[str, Any] = dict.fromkeys(glob.glob(pattern.path, recursive=True))
    else:
        matches = pattern.attempt("list", pattern.fs.glob, pattern.path, detail=True)
    for path, info in matches.items():
        name = path.removeprefix(root.path).rstrip("/")
        # What a pattern spells out, such as the first character of `_part*`, is meant.
        if name and (parts[-1].startswith(("_", ".")) or not any(map(_is_hidden, name.split("/")))):
            yield from _entry(root, name, info)


def _entry(root: File, name: str, info: Mapping[str, Any] | None) -> Iterator[File]:
    file = root.beneath(name)
    if info is None or info.get("islink"):
        info = file.info() or {"type": "file"}  # reading a broken link says what is wrong
    yield from _walk(root, name) if info["type"] == "directory" else [file.described(info)]


def _is_hidden(name: str) -> bool:
    """As for Spark and pyarrow."""
    return name.startswith((".", "_")) or bool(_BOOKKEEPING.fullmatch(name))


def _is_within(file: File, other: File | None) -> bool:
    if other is None or other.fs is None or file.fs.protocol != other.fs.protocol:
        return False
    if file.path == other.path:  # rows that no job wrote are an input, which the output must not replace
        return not file.size or file.beside(".job").info() is not None
    return Path(file.path).is_relative_to(other.path)
