"""Turns what a user gives as `draft` into the drafter of each burst."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.model.errors import JitneyError
from jitney.model.files.draft_heads import holds_draft_head
from jitney.model.files.locate import locate
from jitney.model.files.shards import shard_names
from jitney.model.heads.eagle3 import read_eagle3
from jitney.model.heads.head import LoadedHead
from jitney.model.heads.mtp import read_mtp
from jitney.model.model import Model
from jitney.spec import Drafter, ModelDrafter, PromptLookup, SpecSettings
from jitney.spec.head_drafter import HeadDrafter
from jitney.spec.suffix import EarlierTurns, SuffixLookup
from jitney.spec.trimming import trimmed
from jitney.spec.watching import DRAFTER

GivenDraft = str | os.PathLike | Model | Drafter
NAMES = ("lookup", "suffix", "mtp")


class DraftSource:
    def __init__(self, engine: Engine, draft: GivenDraft, settings: SpecSettings) -> None:
        self._settings, self._earlier = settings, EarlierTurns()
        self._drafter: Drafter | None = None  # unless the engine places it, as it does a model or a head
        self._ids: np.ndarray | None = None  # that a draft model has been trimmed to
        self.limit = engine.context  # the longest text that the drafter can continue
        suffix = isinstance(draft, str) and draft == "suffix"
        self.only_copies = suffix
        self.copies = suffix or settings.copy_match > 0
        self.width = max(settings.max_draft * (not suffix), settings.max_copy * self.copies)
        for name, reason in _idle(draft, self.copies).items():
            if getattr(settings, name) != getattr(SpecSettings(), name):
                engine.notify(f"{name} has no effect, since {reason}")
        if isinstance(draft, Model):
            self._add_model(engine, draft)
        elif not suffix:
            drafter = _drafter_of(engine, draft)
            if drafter.taps:
                engine.add_watcher(drafter)
            elif drafter.pools:
                raise JitneyError("a drafter with pools must name at least one tap")
            else:
                self._drafter = drafter.placed(engine.placement.put)

    def drafter(self, runner: Runner) -> Drafter:
        own: Any = runner.weights.get(DRAFTER, self._drafter)
        if runner.draft:
            own = ModelDrafter(runner.draft.network, runner.draft.weights, self._ids)  # type: ignore[arg-type]
        if not self.copies:
            return own
        least, most = np.int32(max(1, self._settings.copy_match)), np.int32(self._settings.max_copy)
        return SuffixLookup(self._earlier.tokens, least, most, own)  # type: ignore[arg-type]

    def remember(self, turn: list[int]) -> None:
        if self.copies:
            self._earlier.add(turn)

    def forget(self) -> None:
        self._earlier = EarlierTurns()

    def _add_model(self, engine: Engine, draft: Model) -> None:
        if difference := engine.model.tokenizer.disagreement(draft.tokenizer):
            raise JitneyError(f"the draft's tokenizer is not the model's: {difference}")
        self.limit = min(engine.context, draft.default_context)
        if count := self._settings.draft_vocab:
            special = filter(draft.tokenizer.is_special, range(count, draft.tokenizer.size))
            draft, self._ids = trimmed(draft, count, list(special))
        engine.add_draft(draft)


def _idle(draft: GivenDraft, copies: bool) -> dict[str, str]:
    """The settings that this draft does not read, and why."""
    named, idle = draft if isinstance(draft, str) else None, {}
    if not isinstance(draft, Model):
        idle["draft_vocab"] = "the draft is not a model"
    if named in ("lookup", "suffix"):
        idle["min_confidence"] = "the draft is neither a model nor a head"
    if named == "suffix":
        idle["max_draft"] = "max_copy limits suffix's drafts"
    if not copies:
        idle["max_copy"] = "nothing is copied without suffix or copy_match"
    return idle


def names_a_model(draft: str) -> bool:
    """Whether a name on the command line is for `jitney.load`, rather than for `Session`."""
    return draft not in NAMES and not holds_draft_head(locate(draft))


def files_of(draft: str | None) -> list[Path]:
    """The weights and configuration that a name on the command line stands for, besides the target's."""
    if draft is None or draft in NAMES:
        return []
    path = locate(draft)
    if path.is_dir():
        return sorted([*path.glob("*.safetensors"), *path.glob("config.json")])
    return [path.with_name(name) for name in shard_names(path.name)]


def _drafter_of(engine: Engine, draft: GivenDraft) -> Drafter:
    if isinstance(draft, Drafter) and not isinstance(draft, ModelDrafter):
        return draft
    if isinstance(draft, str) and draft == "lookup":
        return PromptLookup()
    if head := _head_of(engine.model, draft):
        for notice in head.notices:
            engine.notify(f"the draft: {notice}")
        return HeadDrafter(head.design, head.weights, head.ids)  # type: ignore[arg-type]
    raise _refusal(draft)


def _head_of(model: Model, draft: GivenDraft) -> LoadedHead | None:
    if isinstance(draft, str) and draft == "mtp":
        return read_mtp(model.path, model.config)
    if not isinstance(draft, str | os.PathLike):
        return None
    try:
        path = locate(os.fspath(draft))
    except JitneyError as error:
        if "/" in os.fspath(draft):  # The error says which file is missing, or how to pull it.
            raise
        raise _refusal(draft) from error
    return read_eagle3(path, model.config) if holds_draft_head(path) else None


def _refusal(draft: GivenDraft) -> JitneyError:
    given = repr(os.fspath(draft)) if isinstance(draft, str | os.PathLike) else f"a {type(draft).__name__}"
    return JitneyError(
        f"draft is {given}; it must be {', '.join(map(repr, NAMES))}, the path of an EAGLE-3 head, "
        "a model from jitney.load, or your own Drafter"
    )
