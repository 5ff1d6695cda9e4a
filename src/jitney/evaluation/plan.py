"""The windows of a corpus as they stream to the models, with their totals and what the user should know of them."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

import numpy as np

from jitney import receipts
from jitney.evaluation.corpus import Corpus
from jitney.evaluation.protocols import Protocol, Window, windows_of
from jitney.evaluation.statistics import FEW_PASSAGES
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.model.text.tokenizer import Tokenizer
from jitney.receipts import JsonObject
from jitney.session import Session

# A corpus of up to so many tokens is read before any is scored, so its total is known and its faults show at once.
READ_AHEAD = 2**20
NOTABLE_TAIL = 0.01  # of the scored tokens


class WindowPlan:
    """Iterate it once. All the models get the same windows, which start as the first model's would."""

    def __init__(self, corpus: Corpus, asked: Protocol, models: Sequence[Model | Session]) -> None:
        for model in models:
            if not isinstance(model, Model | Session):
                raise JitneyError(f"expected a model from jitney.load, or a session, not {type(model).__name__}")
        usual = min(model.context if isinstance(model, Session) else model.default_context for model in models)
        most = min(model.context if isinstance(model, Session) else model.config.context_length for model in models)
        self.corpus = corpus
        self._base, *others = (model.model if isinstance(model, Session) else model for model in models)
        self._tokenizer = self._tokenizer_of(self._base)
        self.protocol = asked.settled(self._tokenizer, usual=usual, most=most)
        self._prefix = asked.prefix(self._tokenizer)
        self.windows = self.passages = self.tokens = self.words = self.bytes = 0
        self._digest, self._is_read = receipts.IdsDigest(), False
        self._others = [other for other in others if self._tokenizer_of(other).digest != self._tokenizer.digest]
        for other in self._others:
            if reason := self._tokenizer.disagreement(self._tokenizer_of(other)):
                raise self._unpaired(other, reason)
            if (own := asked.prefix(self._tokenizer_of(other))) != self._prefix:
                self.corpus.note(
                    f"by itself {other.path} would start from {self._named(own)}; here all models start from "
                    f"{self._named(self._prefix)}, as the base does"
                )

    def __iter__(self) -> Iterator[Window]:
        ahead, held = deque[Window](), 0
        for window in self._counted(self._shared_windows()):
            ahead.append(window)
            held += len(window.ids)
            while held > READ_AHEAD:
                held -= len(ahead[0].ids)
                yield ahead.popleft()
        yield from ahead

    @property
    def expected_tokens(self) -> int:
        """An estimate, until the last window has been read."""
        if self._is_read:
            return self.tokens
        by_size = self.tokens / self.corpus.share_read
        by_count = self.tokens * self.protocol.windows / self.passages if self.protocol.windows else by_size
        return round(min(by_size, by_count) if self.corpus.share_read < 1 else by_count)

    def receipt(self, kind: str) -> JsonObject:
        """The part of a receipt that does not depend on the model's weights."""
        prefix = self._prefix
        return {
            "format": 1 if self.corpus.format_1 else receipts.FORMAT,
            "kind": kind,
            "text": self.corpus.record(),
            "protocol": asdict(self.protocol) | {"prefix_text": None if prefix is None else self._spelled(prefix)},
            "scored": {"ids": self._digest.hexdigest(), "windows": self.windows, "tokens": self.tokens},
        }

    def _shared_windows(self) -> Iterator[Window]:
        """A tokenizer that differs from the base's has to cut this text into the same ids."""
        own, *copies = itertools.tee(self.corpus.texts, 1 + len(self._others))
        theirs = [
            windows_of(self.protocol, self._tokenizer_of(m), t) for m, t in zip(self._others, copies, strict=True)
        ]
        for window, *others in itertools.zip_longest(windows_of(self.protocol, self._tokenizer, own), *theirs):
            for model, other in zip(self._others, others, strict=True):
                if not (window and other and np.array_equal(window.ids, other.ids)):
                    raise self._unpaired(model, "the text gets other ids")
            yield window

    def _counted(self, windows: Iterable[Window]) -> Iterator[Window]:
        protocol, latest = self.protocol, None
        loses_bos = self._tokenizer.adds_bos and protocol.prefix_token is not None and not protocol.bos_every_window
        for window in windows:
            self._digest.add(window.ids, window.first)
            self.windows, self.passages = self.windows + 1, self.passages + (window.passage != latest)
            self.tokens, self.words = self.tokens + window.scored, self.words + window.words
            self.bytes, latest = self.bytes + window.bytes, window.passage
            if loses_bos and window.ids[0] != protocol.prefix_token:
                self.corpus.note(
                    f"this model expects a BOS, and the {protocol.name} protocol gives one only to a text's first "
                    "window. Models that rely on it, such as Gemma, then score far worse: see --bos-every-window"
                )
            if window.dropped > NOTABLE_TAIL * self.tokens:
                self.corpus.note(
                    f"the text's last {window.dropped:,} tokens fill no window, and are not scored; the sliding "
                    "protocol scores them all"
                )
            yield window
        if not self.windows:
            raise JitneyError("no document has a token to score")
        if self.passages < FEW_PASSAGES:
            count = f"{self.passages} {'document' if protocol.name == 'documents' else 'window'}"
            self.corpus.note(
                f"{count} gives no 95% interval"
                if self.passages == 1
                else f"{count}s are few, so the 95% interval is wide and rough; it is Student's t below {FEW_PASSAGES}"
            )
        self._is_read = True

    def _tokenizer_of(self, model: Model) -> Tokenizer:
        return model.tokenizer.format_1() if self.corpus.format_1 else model.tokenizer

    def _spelled(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")

    def _named(self, token: int | None) -> str:
        return "no prefix token" if token is None else f"{self._spelled(token)!r} (id {token})"

    def _unpaired(self, other: Model, reason: str) -> JitneyError:
        return JitneyError(
            f"{self._base.path} and {other.path} have different tokenizers ({reason}), so their tokens cannot be "
            "paired. Run `jitney perplexity` on each, and compare their bits per byte."
        )
