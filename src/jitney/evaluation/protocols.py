"""The perplexity protocols: which windows of a text the model sees, and which of their tokens count."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jitney.engine.results import Span
from jitney.engine.settings import whole
from jitney.model.errors import JitneyError
from jitney.model.text.tokenizer import Tokenizer
from jitney.receipts import IdsDigest
from jitney.scoring.rows import prefix_token, rolling_windows, text_span

DEFAULT_CONTEXT = 2048
LLAMA_CPP_CONTEXT = 512

_WORD_ENDS = re.compile(r"(?<!\s)\s")


@dataclass(frozen=True)
class Protocol:
    name: str
    context: int
    stride: int | None  # of `sliding`
    windows: int | None  # or documents; None for all

    @staticmethod
    def checked(
        name: str, context: int | None, stride: int | None, windows: int | None, *, usual: int, most: int
    ) -> "Protocol":
        """Fills in the defaults. `usual` and `most` are the model's default context and its longest."""
        if context is None:
            context = LLAMA_CPP_CONTEXT if name == "llama.cpp" else min(DEFAULT_CONTEXT, usual)
        context = whole("the context", context, 3 if name == "llama.cpp" else 2)
        if context > most:
            raise JitneyError(f"the context is {context}, but the model takes at most {most} tokens: set a smaller one")
        if name == "sliding":
            stride = context // 2 if stride is None else whole("the stride", stride, 1)
            if stride >= context:
                raise JitneyError(f"the stride is {stride}; it must be less than the context, {context}")
        elif stride is not None:
            raise JitneyError(f"a stride belongs to the sliding protocol, not to {name}")
        return Protocol(name, context, stride, None if windows is None else whole("windows", windows, 1))


@dataclass(frozen=True, eq=False)
class Window:
    """A `Span` whose ids are a view of the text's, since overlapping windows would otherwise fill memory."""

    ids: Int[np.ndarray, "T"]
    first: int

    @property
    def scored(self) -> int:
        return len(self.ids) - self.first

    def span(self) -> Span:
        return Span(self.ids.tolist(), self.first)


@dataclass(frozen=True)
class Plan:
    """A passage is what the bootstrap resamples: one window, or those of one document."""

    passages: list[list[Window]]
    words: int  # in the text that the scored tokens cover
    bytes: int

    @property
    def windows(self) -> list[Window]:
        return [window for passage in self.passages for window in passage]

    @property
    def tokens(self) -> int:
        return sum(window.scored for window in self.windows)

    def digest(self) -> str:
        digest = IdsDigest()
        for window in self.windows:
            digest.add(window.ids, window.first)
        return digest.hexdigest()


def plan(protocol: Protocol, tokenizer: Tokenizer, texts: list[str]) -> Plan:
    if protocol.name == "documents":
        return _plan_documents(protocol, tokenizer, texts)
    return _plan_text(protocol, tokenizer, *texts)


def _plan_documents(protocol: Protocol, tokenizer: Tokenizer, texts: list[str]) -> Plan:
    prefix = prefix_token(tokenizer)
    if prefix is None:
        raise JitneyError("the documents protocol needs a BOS or EOS token to start from, and this tokenizer has none")
    passages, words, size = [], 0, 0
    for text in texts[: protocol.windows]:
        if spans := rolling_windows(text_span(tokenizer, text, prefix), protocol.context):
            passages.append([Window(np.array(span.tokens, np.int32), span.first) for span in spans])
            words, size = words + _words(text, 0, len(text)), size + len(text.encode())
    if not passages:
        raise JitneyError("no document has a token to score")
    return Plan(passages, words, size)


def _plan_text(protocol: Protocol, tokenizer: Tokenizer, text: str) -> Plan:
    if protocol.name == "llama.cpp":
        text = text.removesuffix("\n")
    tokens, offsets = tokenizer.encode_with_offsets(text)
    ids, ends = np.array(tokens, np.int32), np.maximum.accumulate([end for _, end in offsets], dtype=np.int64)
    _check_length(protocol, len(ids))
    passages, words, size = [], 0, 0
    for start, first, end in itertools.islice(_bounds(protocol, len(ids)), protocol.windows):
        window = ids[start:end]
        if protocol.name == "llama.cpp" and tokenizer.adds_bos:
            window = np.concatenate([ids[:1], window[1:]])
        passages.append([Window(window, first - start)])
        left, right = int(ends[first - 1]), len(text) if end == len(ids) else int(ends[end - 1])
        words, size = words + _words(text, left, right), size + len(text[left:right].encode())
    return Plan(passages, words, size)


def _check_length(protocol: Protocol, tokens: int) -> None:
    if protocol.name == "llama.cpp" and tokens < 2 * protocol.context:
        raise JitneyError(
            f"the text has {tokens} tokens, and the llama.cpp protocol needs {2 * protocol.context}, twice the context"
        )
    if tokens < 2:
        raise JitneyError(f"the text is too short to score: a perplexity needs 2 tokens or more, and it has {tokens}")


def _bounds(protocol: Protocol, tokens: int) -> Iterator[tuple[int, int, int]]:
    """Where each window starts, where its scored tokens start, and where it ends."""
    context = min(protocol.context, tokens)
    if protocol.stride is None:
        unscored = context // 2 + 1 if protocol.name == "llama.cpp" else 1
        yield from ((start, start + unscored, start + context) for start in range(0, tokens - context + 1, context))
        return
    start, first = 0, 1
    while first < tokens:
        end = min(start + context, tokens)
        yield start, first, end
        start, first = start + protocol.stride, end


def _words(text: str, start: int, end: int) -> int:
    """Counts the words that end in a stretch, so that a whole text has as many as lm-eval finds in it."""
    return len(_WORD_ENDS.findall(text, start, end)) + (start < end == len(text))
