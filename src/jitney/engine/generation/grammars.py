"""Structured output: llguidance turns a JSON Schema, a regular expression or a grammar into masks over the tokens."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

import llguidance
import numpy as np
from jaxtyping import Int, UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jitney.decode.constraints import RECENT, Constraints, Queries
from jitney.engine.cache.manager import common_prefix
from jitney.engine.generation.schemas import enforceable
from jitney.model.errors import JitneyError
from jitney.model.text.tokenizer import Tokenizer

Constraint = tuple[str, str]  # its kind and its text, as `Settings.constraint` has them
Mask = UInt32[np.ndarray, "words"]
_DEAD_END = "no token of this model can continue it"

# Sessions share compiled loops, so a loop names a matcher by a number.
_handles = itertools.count(1)
_matchers: WeakValueDictionary[int, "Matcher"] = WeakValueDictionary()


class Matcher:
    """One turn's place in its grammar. It follows whatever tokens it is asked about, drafts included."""

    def __init__(self, start: LLMatcher, prompt_length: int, stop_ids: frozenset[int]) -> None:
        self.handle, self.error = next(_handles), ""
        self._start, self._prompt_length, self._stop_ids = start, prompt_length, stop_ids
        self._parser: LLMatcher | None = None  # made on first use, since a job may wait among thousands
        self._tokens: list[int] = []  # those that the parser has taken
        self._masks: dict[int, Mask | None] = {}  # the latest, by the number of those tokens before each
        _matchers[self.handle] = self

    def allowed(self, length: int, recent: list[int]) -> Mask | None:
        """What may follow the row's first `length` tokens, which end in `recent`. None is nothing."""
        count = length - self._prompt_length
        first = max(0, count - RECENT)
        recent = recent[RECENT - (count - first) :]
        agreed = first + common_prefix(self._tokens[first:count], recent)
        if agreed < count or count not in self._masks:
            self._masks = {at: mask for at, mask in self._masks.items() if first <= at <= agreed}
            self._masks[count] = self._mask_after(agreed, recent[agreed - first :])
            if len(self._tokens) < count:
                return self._masks.pop(count)
        return self._masks[count]

    def forced(self, length: int, recent: list[int]) -> Iterator[int]:
        """The tokens that follow with no choice. A stop token is left for the loop to draw."""
        while (mask := self.allowed(length, recent)) is not None and np.count_nonzero(mask) == 1:
            index = int(mask.argmax())
            word = int(mask[index])
            token = 32 * index + word.bit_length() - 1
            if word.bit_count() > 1 or token in self._stop_ids:
                return
            yield token
            length, recent = length + 1, [*recent[1:], token]

    def _mask_after(self, kept: int, more: list[int]) -> Mask | None:
        parser, undone = self._parser, len(self._tokens) - kept
        del self._tokens[kept:]
        # A parser cannot roll back out of an error, or over a rule that has a stop or a budget of its own.
        if parser is None or parser.is_error() or (undone and not parser.rollback(undone)):
            parser = self._parser = self._start.deep_copy()
            parser.consume_tokens(self._tokens)
        taken = 0 if self._stop_ids.intersection(more) else parser.try_consume_tokens(more)
        self._tokens += more[:taken]
        mask = np.frombuffer(parser.compute_bitmask(), np.uint32) if taken == len(more) else None
        if parser.is_error() or (parser.is_stopped() and not parser.is_accepting()):
            self.error = _reason(parser.get_error()) or _DEAD_END
            return None
        return mask


def matcher_for(
    constraint: Constraint | None, tokenizer: Tokenizer, vocabulary: int, prompt_length: int, stop_ids: frozenset[int]
) -> Matcher | None:
    """Refuses a constraint that cannot be enforced. `stop_ids` are the turn's, the model's own among them."""
    if constraint is None:
        return None
    return Matcher(_compiled(*constraint, tokenizer, vocabulary), prompt_length, stop_ids)


def constraints_of(matchers: Sequence[Matcher | None], on_host: bool) -> Constraints | None:
    handles = np.array([matcher.handle if matcher else 0 for matcher in matchers], np.int32)
    return Constraints(handles, _allowed, _forced, on_host) if handles.any() else None  # type: ignore[arg-type]


def _allowed(queries: Queries, words: int) -> UInt32[np.ndarray, "N words"]:
    masks = np.full((len(queries), words), 2**32 - 1, np.uint32)
    for at, (handle, length, *recent) in enumerate(queries.tolist()):
        if handle:
            mask = _matchers[handle].allowed(length, recent)
            masks[at] = 0 if mask is None else mask[:words]
    return masks


def _forced(queries: Queries, width: int) -> Int[np.ndarray, "N K"]:
    tokens = np.full((len(queries), width), -1, np.int32)
    for at, (handle, length, *recent) in enumerate(queries.tolist()):
        if handle:
            found = list(itertools.islice(_matchers[handle].forced(length, recent), width))
            tokens[at, : len(found)] = found
    return tokens


@lru_cache(maxsize=64)
def _compiled(kind: str, text: str, tokenizer: Tokenizer, vocabulary: int) -> LLMatcher:
    """A parser at the start of the grammar, for turns to copy."""
    if kind == "json_schema":
        text = json.dumps(enforceable(json.loads(text)))
    try:
        grammar = llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
    except ValueError as error:
        raise JitneyError(f"the {kind} cannot be enforced: {error}") from None
    limits = LLParserLimits(verbose_errors=False)
    parser = LLMatcher(_vocabulary(tokenizer, vocabulary), grammar, log_level=0, limits=limits)
    # A warning says that part of a schema would be passed over.
    warnings = "; ".join(parser.get_grammar_warnings())
    parser.compute_bitmask()  # fails if no text at all fits
    if problem := parser.get_error() or warnings:
        raise JitneyError(f"the {kind} cannot be enforced: {_reason(problem)}")
    return parser


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    return _Spelling(tokenizer, size).vocabulary


class _Spelling:
    """A tokenizer as llguidance wants one: each token's bytes, and a call that encodes the text that is forced."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        stop_ids = sorted(token for token in tokenizer.stop_ids if token < size)
        if not stop_ids:
            raise JitneyError("structured output needs a model that has a stop token, with which to end the answer")
        self._tokenizer, self.eos_token_id = tokenizer, stop_ids[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted({*stop_ids, *filter(tokenizer.is_special, range(size))})
        self._ordinary = frozenset(range(size)).difference(self.special_token_ids)
        self.vocabulary = LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=stop_ids)

    def __call__(self, data: bytes) -> list[int]:
        """Ids that spell exactly `data`. A line break takes the space that SentencePiece puts before a text."""
        for lead in ("", "\n"):
            ids = self._tokenizer.encode(lead + data.decode(), bos=False)
            while len(spelled := b"".join(map(self._tokenizer.token_bytes, ids))) > len(data):
                ids = ids[1:]
            if spelled == data and self._ordinary.issuperset(ids):
                return ids
        return self.vocabulary.greedy_tokenize(data.decode())  # for a text that the tokenizer would normalize


def _reason(error: str) -> str:
    """llguidance's message, without its listing of the grammar that it made."""
    if error.startswith("NoExtension"):
        return _DEAD_END
    if error.startswith("oneOf"):  # its own advice is an option that would let invalid answers through
        return "the branches of a oneOf may overlap; use anyOf"
    return re.split(r"\n *\d+ \||\n<non-verbose/>", error, maxsplit=1)[0].strip()[:1000]
