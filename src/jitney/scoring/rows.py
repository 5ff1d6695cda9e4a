"""Texts as spans of ids, and spans cut to fit a context. The rules are lm-evaluation-harness's."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from jitney.engine.results import Span
from jitney.engine.settings import whole
from jitney.model.text.piecewise import Offsets
from jitney.model.text.tokenizer import Tokenizer


def prefix_token(tokenizer: Tokenizer, choice: int | Literal["auto"] | None = "auto") -> int | None:
    """What a text's first token is conditioned on: by default BOS if the tokenizer defines one, else EOS."""
    if choice == "auto":
        return tokenizer.prefix_id
    return None if choice is None else whole("the prefix token", choice, 0, tokenizer.size - 1)


def text_span(tokenizer: Tokenizer, text: str, prefix: int | None, *, parse_special: bool = False) -> Span:
    """Every token of the text after `prefix`, or without one, every token but the first."""
    return after_prefix(tokenizer, tokenizer.encode(text, bos=False, parse_special=parse_special), prefix)


def truncated(span: Span, context: int) -> Span:
    """Drops the start of the span's context, and only if that is not enough, the end of what is scored.

    Here and below a span fits with `context + 1` tokens, since its last is never fed.
    """
    start = max(0, min(span.first - 1, len(span.tokens) - context - 1))
    return Span(span.tokens[start : start + context + 1], span.first - start)


def rolling_windows(span: Span, context: int) -> list[Span]:
    """Windows that score each of the span's tokens once. They overlap by one token; the last reaches further back."""
    windows, done = [], span.first
    while done < len(span.tokens):
        end = min(len(span.tokens), context + (1 if done <= context else done))
        start = max(0, end - context - 1)
        windows.append(Span(span.tokens[start:end], done - start))
        done = end
    return windows


def after_prefix(tokenizer: Tokenizer, ids: list[int], prefix: int | None) -> Span:
    has_it = ids[:1] == [prefix] and prefix in (tokenizer.bos_id, tokenizer.eos_id)
    return Span(ids if prefix is None or has_it else [prefix, *ids])


@dataclass(frozen=True)
class EncodedPair:
    span: Span
    offsets: Offsets  # of the scored tokens, in context + continuation
    text: str | None  # that those spell, unless the first token of it is not scored
    dropped: int = 0  # tokens before the span
    is_lossy: bool = False  # a token across the join is not scored, so the ids do not spell the text


@dataclass(frozen=True)
class PairEncoder:
    """Encodes a continuation after its context. The defaults are the harness's.

    The context's trailing whitespace moves to the continuation, whose ids are those that it adds.
    """

    tokenizer: Tokenizer
    prefix: int | None
    parse_special: bool = False
    prefix_contexts: bool = False  # whether a context follows `prefix`, in place of the tokenizer's own BOS
    keeps_join: bool = False  # whether to encode the two apart wherever one token would span them
    most_context: int | None = None  # tokens to keep of the context's end
    most_scored: int | None = None  # tokens to encode of the continuation
    with_offsets: bool = False

    def encode(self, context: str, continuation: str) -> EncodedPair:
        text, kept = context + continuation, context.rstrip()
        bos = False if self.prefix_contexts else None
        counted = deque(enumerate(token for token, _ in self._tokens(kept, bos)) if kept else (), self.most_context)
        if not counted:
            ids, offsets = self._taken(self._tokens(text, False))
            span = after_prefix(self.tokenizer, ids, self.prefix)
            is_whole = len(span.tokens) > len(ids)
            return EncodedPair(span, offsets[not is_whole :], text if is_whole else None)
        dropped, before = counted[0][0], [token for _, token in counted]
        together = islice(self._tokens(text, bos), dropped, None)
        is_clean = [token for token, _ in islice(together, len(before))] == before
        ids, offsets = self._taken(together)
        if not ids or (self.keeps_join and not is_clean):
            (ids, offsets), is_clean = self._apart(text, len(kept)), True
        if self.prefix_contexts and not dropped:
            before = after_prefix(self.tokenizer, before, self.prefix).tokens
        return EncodedPair(Span(before + ids, len(before)), offsets, text[len(kept) :], dropped, not is_clean)

    def _apart(self, text: str, start: int) -> tuple[list[int], Offsets]:
        # SentencePiece puts a space before a text. A line break takes it, unless it would join the first token.
        anchor = self.tokenizer.encode("\n", bos=False) if self.keeps_join else []
        lead, tokens = 1, self._tokens("\n" + text[start:], False)
        if not anchor or [token for token, _ in islice(tokens, len(anchor))] != anchor:
            lead, tokens = 0, self._tokens(text[start:], False)
        ids, offsets = self._taken(tokens)
        return ids, [(left + start - lead, right + start - lead) for left, right in offsets]

    def _tokens(self, text: str, bos: bool | None) -> Iterator[tuple[int, tuple[int, int]]]:
        stretches = self.tokenizer.encode_piecewise(text, bos=bos, parse_special=self.parse_special)
        return chain.from_iterable(zip(stretch.ids, stretch.spans, strict=True) for stretch in stretches)

    def _taken(self, tokens: Iterator[tuple[int, tuple[int, int]]]) -> tuple[list[int], Offsets]:
        if not self.with_offsets:
            return [token for token, _ in islice(tokens, self.most_scored)], []
        taken = list(islice(tokens, self.most_scored))
        return [token for token, _ in taken], [offset for _, offset in taken]
