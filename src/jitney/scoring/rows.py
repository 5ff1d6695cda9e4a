"""The forms of a row, as spans of ids. The rules are lm-evaluation-harness's wherever it has one."""

from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from jitney.data.records import Record, as_list, as_text
from jitney.engine.results import Span
from jitney.engine.settings import checked_ids, whole
from jitney.model.errors import JitneyError
from jitney.model.text.tokenizer import Tokenizer

LONG = ("error", "truncate", "rolling")
FORMS = ("text", "continuation", "messages", "tokens")
Offsets = list[tuple[int, int]]


def prefix_token(tokenizer: Tokenizer, choice: int | Literal["auto"] | None = "auto") -> int | None:
    """What a text's first token is conditioned on: by default BOS if the tokenizer defines one, else EOS."""
    if choice == "auto":
        return tokenizer.prefix_id
    return None if choice is None else whole("the prefix token", choice, 0, tokenizer.size - 1)


def template_date(tokenizer: Tokenizer, recorded: str | None = None) -> date | None:
    """The `recorded` day or else today, if the chat template reads the clock. One day serves for all rows of a job."""
    if "strftime_now" not in (tokenizer.chat_template or ""):
        return None
    try:
        return date.today() if recorded is None else date.fromisoformat(recorded)
    except (TypeError, ValueError):
        raise JitneyError(f"the recorded date, {recorded!r}, is damaged") from None


def text_span(tokenizer: Tokenizer, text: str, prefix: int | None, *, parse_special: bool = False) -> Span:
    """Every token of the text after `prefix`, or without one, every token but the first."""
    return _after_prefix(tokenizer, tokenizer.encode(text, bos=False, parse_special=parse_special), prefix)


def pair_span(
    tokenizer: Tokenizer, context: str, continuation: str, prefix: int | None, *, parse_special: bool = False
) -> Span:
    """The context's trailing whitespace moves to the continuation, whose ids are those that it adds."""
    return _pair(tokenizer, context, continuation, prefix, parse_special)[0]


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


@dataclass(frozen=True)
class Encoded:
    spans: list[Span]
    n_bytes: int  # of what is scored
    offsets: Offsets | None  # of each scored token, where the row is text
    truncated: bool


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    vocabulary: int  # the model's, which may be padded
    context: int
    prefix: int | None
    long: str = "error"
    parse_special: bool = False
    text_column: str | None = None
    day: date | None = None  # for the chat template

    def encode(self, record: Record) -> Encoded:
        span, text, offsets = self._whole(record)
        count = len(span.tokens) - span.first
        if count < 1:
            raise JitneyError("the row has no token to score")
        span = Span(checked_ids(span.tokens, self.vocabulary), span.first)
        spans = self._fitted(span)
        scored = [token for part in spans for token in part.tokens[part.first :]]
        all_of_it = text is not None and len(scored) == count
        n_bytes = len(text.encode()) if text and all_of_it else sum(map(len, map(self.tokenizer.token_bytes, scored)))
        cut = self.long == "truncate" and spans != [span]
        return Encoded(spans, n_bytes, offsets and offsets[-count:][: len(scored)], cut)

    def _fitted(self, span: Span) -> list[Span]:
        if len(span.tokens) <= self.context + 1:
            return [span]
        if self.long == "error":
            raise JitneyError(
                f"the row has {len(span.tokens):,} tokens, too many for a context of {self.context:,}; "
                "--long truncate or --long rolling scores it"
            )
        return [truncated(span, self.context)] if self.long == "truncate" else rolling_windows(span, self.context)

    def _whole(self, record: Record) -> tuple[Span, str | None, Offsets | None]:
        """The span, the scored text if it is known, and offsets that end with those of the scored tokens."""
        form = self._form(record)
        value = record.get(self.text_column or form)
        if form == "text":
            return self._pair("", as_text(self.text_column or form, value))
        if form == "tokens":
            return Span(as_list(form, value)), None, None
        if form == "messages":
            clock: dict[str, Any] = {"strftime_now": self.day.strftime} if self.day else {}
            return Span(*self.tokenizer.encode_reply(as_list(form, value), **clock)), None, None
        context = record.get("context")
        if isinstance(context, str) and isinstance(value, str):
            return self._pair(context, value)
        if isinstance(context, str) or isinstance(value, str) or context is None:
            raise JitneyError("a row needs both context and continuation, as two texts or as two lists of ids")
        before, after = as_list("context", context), as_list(form, value)
        span = Span(before + after, len(before)) if before else _after_prefix(self.tokenizer, after, self.prefix)
        return span, None, None

    def _pair(self, context: str, continuation: str) -> tuple[Span, str | None, Offsets]:
        if not continuation:
            raise JitneyError("the text to score is empty")
        span, offsets = _pair(self.tokenizer, context, continuation, self.prefix, self.parse_special)
        kept = len(context.rstrip())
        first_is_scored = kept or len(span.tokens) > len(offsets)
        return span, context[kept:] + continuation if first_is_scored else None, offsets

    def _form(self, record: Record) -> str:
        if self.text_column and record.has(self.text_column):
            return "text"
        found = [] if self.text_column else record.filled(FORMS)
        if len(found) > 1:
            raise JitneyError(f"the row has both {found[0]} and {found[1]}; keep one, or pass --text-column")
        if not found:
            wanted = (
                repr(self.text_column) if self.text_column else "text, context and continuation, messages or tokens"
            )
            raise JitneyError(
                f"the row has no field {wanted}; it has {record.listed()}, and --text-column names the one to score"
            )
        return found[0]


def _pair(
    tokenizer: Tokenizer, context: str, continuation: str, prefix: int | None, parse_special: bool
) -> tuple[Span, Offsets]:
    """Also returns where the ids that follow the context's are in `context + continuation`."""
    text, kept = context + continuation, context.rstrip()
    ids, offsets = tokenizer.encode_with_offsets(text, bos=None if kept else False, parse_special=parse_special)
    before = tokenizer.encode(kept, parse_special=parse_special) if kept else []
    if not before:
        return _after_prefix(tokenizer, ids, prefix), offsets
    if len(ids) > len(before):
        return Span(before + ids[len(before) :], len(before)), offsets[len(before) :]
    ids, offsets = tokenizer.encode_with_offsets(text[len(kept) :], bos=False, parse_special=parse_special)
    return Span(before + ids, len(before)), [(start + len(kept), end + len(kept)) for start, end in offsets]


def _after_prefix(tokenizer: Tokenizer, ids: list[int], prefix: int | None) -> Span:
    has_it = ids[:1] == [prefix] and prefix in (tokenizer.bos_id, tokenizer.eos_id)
    return Span(ids if prefix is None or has_it else [prefix, *ids])
