"""The perplexity protocols: which windows of a text the model sees, and which of their tokens count."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int

from jitney.engine.results import Span
from jitney.engine.settings import whole
from jitney.model.errors import JitneyError
from jitney.model.text.tokenizer import Tokenizer
from jitney.scoring.rows import prefix_token, rolling_windows, text_span

PrefixChoice = int | Literal["auto"] | None

DEFAULT_CONTEXT = 2048
LLAMA_CPP_CONTEXT = 512

_WORD_ENDS = re.compile(r"(?<!\s)\s")


@dataclass(frozen=True)
class Protocol:
    name: str = "disjoint"
    context: int | None = None
    stride: int | None = None  # of `sliding`
    windows: int | None = None  # or documents; None for all
    prefix_token: PrefixChoice = "auto"  # before the text, or each document
    bos_every_window: bool = False  # whether the prefix also takes the place of each later window's first token

    def settled(self, tokenizer: Tokenizer, *, usual: int, most: int) -> "Protocol":
        """Checked, with the defaults in place. `usual` and `most` are the model's default context and its longest."""
        name, context, stride = self.name, self.context, self.stride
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
        windows, prefix = None if self.windows is None else whole("windows", self.windows, 1), self.prefix(tokenizer)
        every = bool(self.bos_every_window) or (name == "llama.cpp" and prefix is not None)
        return Protocol(name, context, stride, windows, prefix, every)

    def prefix(self, tokenizer: Tokenizer) -> int | None:
        """By default a text gets a BOS if the model expects one. A document always needs a token to start from."""
        needed = self.name == "documents" or self.bos_every_window
        if self.prefix_token == "auto" and not needed:
            return tokenizer.bos_id if tokenizer.adds_bos else None
        found = prefix_token(tokenizer, self.prefix_token)
        if found is None and needed:
            user = "--bos-every-window" if self.bos_every_window else "the documents protocol"
            raise JitneyError(f"{user} needs a token to start from, such as BOS or EOS: name one with --prefix-token")
        return found


@dataclass(frozen=True, eq=False)
class Window:
    """Ids to score from index `first` on."""

    ids: Int[np.ndarray, "T"]
    first: int
    passage: int  # what an interval takes to be independent: one window, or those of one document
    words: int  # in the text that the scored tokens cover; a document's are all counted in its first window
    bytes: int
    dropped: int = 0  # the tokens after it that no window holds

    @property
    def scored(self) -> int:
        return len(self.ids) - self.first

    def span(self) -> Span:
        return Span(self.ids.tolist(), self.first)


def windows_of(protocol: Protocol, tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[Window]:
    """For a settled protocol. It reads and tokenizes no more of `texts` than the windows so far need."""
    if protocol.name == "documents":
        return _of_documents(protocol, tokenizer, itertools.islice(texts, protocol.windows))
    return itertools.islice(_of_text(protocol, tokenizer, texts), protocol.windows)


def _of_documents(protocol: Protocol, tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[Window]:
    assert protocol.context and isinstance(protocol.prefix_token, int)
    for passage, text in enumerate(texts):
        covered = len(_WORD_ENDS.findall(text)) + 1, len(text.encode(errors="surrogatepass"))
        for span in rolling_windows(text_span(tokenizer, text, protocol.prefix_token), protocol.context):
            yield Window(_started(protocol, np.array(span.tokens, np.int32)), span.first, passage, *covered)
            covered = 0, 0


def _of_text(protocol: Protocol, tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[Window]:
    assert protocol.context and protocol.prefix_token != "auto"
    context, llama_cpp = protocol.context, protocol.name == "llama.cpp"
    stretches = _tokens(tokenizer, _without_last_newline(pieces) if llama_cpp else pieces, protocol.prefix_token)
    held = np.zeros((3, 0), np.int64)  # from the start of the next window
    first = context // 2 + 1 if llama_cpp else 1
    for passage in itertools.count():
        while held.shape[1] < 2 * context and (more := next(stretches, None)) is not None:
            held = np.concatenate([held, more], axis=1)
        left = held.shape[1]
        if not passage:
            _check_length(protocol, left)
        end = min(context, left)
        words, size = (held[1:, end - 1] - held[1:, first - 1]).tolist()
        is_last = left == end if protocol.stride else left < 2 * context
        ids = _started(protocol, held[0, :end].astype(np.int32))
        yield Window(ids, first, passage, words, size, left - end if is_last else 0)
        if is_last:
            return
        held = held[:, protocol.stride or context :]
        first = context - protocol.stride if protocol.stride else first


def _started(protocol: Protocol, ids: Int[np.ndarray, "T"]) -> Int[np.ndarray, "T"]:
    """A window's first token is never scored in it, so replacing it leaves the same tokens scored."""
    if protocol.bos_every_window:
        ids[0] = protocol.prefix_token
    return ids


def _tokens(tokenizer: Tokenizer, pieces: Iterable[str], prefix: int | None) -> Iterator[Int[np.ndarray, "3 T"]]:
    """For each token its id, and the words and the bytes of the text up to its end.

    A word counts where it ends, so that a whole text has as many as lm-eval finds in it.
    """
    start, words, size, before = 0, 0, 0, ""
    stretches = itertools.chain(tokenizer.encode_piecewise(pieces, bos=False), [None])
    for index, (stretch, following) in enumerate(itertools.pairwise(stretches)):
        assert stretch is not None
        text, ids, spans = stretch
        if not index and prefix is not None and ids[:1] != [prefix]:
            ids, spans = [prefix, *ids], [(0, 0), *spans]
        ends = np.maximum.accumulate([end - start for _, end in spans], dtype=np.int64).clip(0, len(text))
        ends[-1:] = ends[-1:] if following else len(text)
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        sizes = np.append(0, np.cumsum(1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")))
        word_ends = [found.start() - len(before) for found in _WORD_ENDS.finditer(before + text, len(before))]
        last_word = (ends == len(text)) & (following is None)
        yield np.array([ids, words + np.searchsorted(word_ends, ends) + last_word, size + sizes[ends]], np.int64)
        start, words, size, before = start + len(text), words + len(word_ends), size + sizes[-1], (before + text)[-1:]


def _without_last_newline(pieces: Iterable[str]) -> Iterator[str]:
    for piece, following in itertools.pairwise(itertools.chain(pieces, [None])):
        assert piece is not None
        yield piece if following is not None else piece.removesuffix("\n")


def _check_length(protocol: Protocol, tokens: int) -> None:
    assert protocol.context
    if protocol.name == "llama.cpp" and tokens < 2 * protocol.context:
        raise JitneyError(
            f"the text has {tokens} tokens, and the llama.cpp protocol needs {2 * protocol.context}, twice the context"
        )
    if tokens < 2:
        raise JitneyError(f"the text is too short to score: a perplexity needs 2 tokens or more, and it has {tokens}")
