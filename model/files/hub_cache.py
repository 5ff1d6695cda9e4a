"""Names of models on the Hugging Face hub, and their places in its cache.

This follows the cache's documented layout, since the hub's own look-up imports its whole HTTP client: a repository has
a folder in `snapshots/` for each commit, and a file in `refs/` for each branch or tag that names one.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jitney.model.files.palette import PALETTE

MAIN = "main"
_PART = r"\w[\w.+-]*"
_REVISION = rf"{_PART}(?:/{_PART})*"
_NAME = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[^/]*/)*[^/]+\.gguf))?(?:@({_REVISION}))?", re.ASCII)
_FILE_AFTER_REVISION = re.compile(rf"([^@]+)@({_PART})(/.+\.gguf)", re.ASCII)  # as the hub's own URLs have it
_COMMIT = re.compile("[0-9a-f]{7,40}")


@dataclass(frozen=True)
class HubName:
    """A repository, or one GGUF file in it, at a branch, a tag or a commit."""

    repository: str
    file: str | None = None
    revision: str = MAIN

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        if moved := _FILE_AFTER_REVISION.fullmatch(name):
            name = moved.expand(r"\1\3@\2")
        alias, at, revision = name.partition("@")
        match = _NAME.fullmatch(PALETTE.get(alias, alias) + at + revision)
        return cls(match[1], match[2], match[3] or MAIN) if match else None

    def __str__(self) -> str:
        return self.repository + f"/{self.file}" * bool(self.file) + f"@{self.revision}" * (self.revision != MAIN)

    def current_snapshot(self) -> Path | None:
        """The folder of the commit that the revision stood for when it was last looked up."""
        ref, snapshots = self._root / "refs" / self.revision, self._root / "snapshots"
        if os.path.isfile(ref):
            return snapshots / ref.read_text().strip()
        found = list(snapshots.glob(f"{self.revision}*")) if _COMMIT.fullmatch(self.revision) else []
        return found[0] if len(found) == 1 else None

    def snapshots(self) -> list[Path]:
        """Where the revision's files may be, the newest first.

        Any download moves `main` to the latest commit, and leaves earlier ones in a folder that nothing names. A
        folder that another revision names holds another model, such as a checkpoint from training.
        """
        current = self.current_snapshot()
        if current is None or self.revision != MAIN:
            return [current] if current else []
        named = {ref.read_text().strip() for ref in (self._root / "refs").rglob("*") if ref.is_file()}
        earlier = [folder for folder in current.parent.glob("*") if folder.name not in named]
        return [current, *sorted(earlier, key=os.path.getmtime, reverse=True)]

    def record(self, commit: str) -> None:
        """Makes the revision stand for `commit`. A commit gets a name too, so that it never passes for an old main."""
        if self.revision == commit and (main := HubName(self.repository).current_snapshot()) and main.name == commit:
            return
        ref = self._root / "refs" / self.revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = self._root / f"ref-{os.getpid()}"
        draft.write_text(commit)
        draft.replace(ref)

    @property
    def _root(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repository.replace('/', '--')}"


@dataclass(frozen=True)
class Origin:
    """Where on the hub a model came from."""

    repository: str
    revision: str  # as it was asked for
    commit: str
    file: str | None  # of a GGUF model

    @classmethod
    def of(cls, name: str | Path, path: Path) -> "Origin | None":
        """Of the model that `name` was found at `path`. A path into the cache tells its repository and commit too."""
        found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)(?:/(.+))?\Z", path.absolute().as_posix())
        if found is None:
            return None
        hub = None if os.path.exists(os.path.expanduser(name)) else HubName.parse(str(name))
        return cls(f"{found[1]}/{found[2]}", hub.revision if hub else found[3], found[3], found[4])

    def pinned(self) -> str:
        """The name of this very model, wherever its branch has moved since."""
        return str(HubName(self.repository, self.file, self.commit))
