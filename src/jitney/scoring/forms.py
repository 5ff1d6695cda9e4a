"""The four forms of a row (a text, a continuation, a conversation and ids), each as the spans that score it."""

import logging
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from jitney.data.records import Record, as_list, as_text
from jitney.engine.results import Span
from jitney.engine.settings import checked_ids
from jitney.jobs.templates import template_arguments
from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import Offsets, TooManyTokens
from jitney.model.text.tokenizer import Tokenizer
from jitney.scoring.options import Options
from jitney.scoring.rows import EncodedPair, PairEncoder, after_prefix, rolling_windows, truncated

FORMS = ("text", "continuation", "messages", "tokens")
COUNTED_PAST = 20_000  # tokens past the context, so that a row which is somewhat too long is told its length

_log = logging.getLogger("jitney")


@dataclass(frozen=True)
class Encoded:
    spans: list[Span]
    n_bytes: int  # of what is scored
    offsets: Offsets | None  # of each scored token, where the row is text and they are wanted
    truncated: bool
    text: str | None = None  # that the offsets count in, if words are wanted
    start: int = 0  # of the part of it that is to be scored


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    vocabulary: int  # the model's, which may be padded
    options: Options  # settled
    day: date | None = None  # for the chat template
    format_1: bool = False

    def encode(self, record: Record) -> Encoded:
        form = self._form(record)
        name = self.options.text_column or form
        if not self.format_1:
            self._check_unused(record, form)
        value, context = record.get(name), "" if form == "text" else record.get("context")
        if form == "text" or (form == "continuation" and isinstance(context, str) and isinstance(value, str)):
            if not as_text(name, value):
                raise JitneyError("the text to score is empty")
            text = context + value if self.options.word_logprobs else ""
            return self._fitted(self._pairs.encode(context, value), text, len(context.rstrip()))
        if self.options.word_logprobs:
            raise JitneyError("--word-logprobs needs a text, or a context and a continuation that are texts")
        return self._fitted(EncodedPair(self._span_of_ids(record, form), [], None))

    @cached_property
    def _pairs(self) -> PairEncoder:
        o = self.options
        assert o.context and o.prefix_token != "auto"
        counts_all = o.long == "rolling" or (o.long == "error" and self.format_1)
        return PairEncoder(
            self.tokenizer,
            o.prefix_token,
            o.parse_special,
            prefix_contexts=bool(o.prefix_contexts),
            keeps_join=not self.format_1,
            most_context=o.context + 2,
            most_scored=None if counts_all else o.context + (COUNTED_PAST if o.long == "error" else 2),
            with_offsets=o.token_logprobs or o.word_logprobs,
        )

    def _span_of_ids(self, record: Record, form: str) -> Span:
        value, context = record.get(form), record.get("context")
        if form != "continuation" and self.options.prefix_contexts:
            _log.warning("--prefix-token does not apply to rows of %s, which are scored as they are", form)
        if form == "tokens":
            return Span(as_list(form, value))
        if form == "messages":
            told = Record(0, {}) if self.format_1 else record
            arguments = template_arguments(told, self.options.chat_template_kwargs, self.day)
            arguments["most" if self.options.long == "error" else "limit"] = self._pairs.most_scored
            try:
                return Span(*self.tokenizer.encode_reply(as_list(form, value), **arguments))
            except TooManyTokens as error:
                raise self._too_long(error.count) from None
        if isinstance(context, str) or isinstance(value, str) or context is None:
            raise JitneyError("a row needs both context and continuation, as two texts or as two lists of ids")
        before, after = as_list("context", context), as_list(form, value)
        if not before:
            return after_prefix(self.tokenizer, after, self._pairs.prefix)
        if self.options.prefix_contexts:
            before = after_prefix(self.tokenizer, before, self._pairs.prefix).tokens
        return Span(before + after, len(before))

    def _fitted(self, pair: EncodedPair, text: str | None = None, start: int = 0) -> Encoded:
        context, long, count = self.options.context, self.options.long, len(pair.span.tokens) - pair.span.first
        assert context
        if count < 1:
            raise JitneyError("the row has no token to score")
        span = Span(checked_ids(pair.span.tokens, self.vocabulary), pair.span.first)
        spans, is_long = [span], len(span.tokens) > context + 1
        if is_long and long == "error":
            is_counted = text is None or count < (self._pairs.most_scored or count + 2) - 1
            raise self._too_long(f"{'at least ' * (not is_counted)}{pair.dropped + len(span.tokens):,}")
        if is_long:
            spans = [truncated(span, context)] if long == "truncate" else rolling_windows(span, context)
        scored = [token for part in spans for token in part.tokens[part.first :]]
        if pair.text and len(scored) == count:
            n_bytes = len(pair.text.encode())
        else:
            n_bytes = sum(map(len, map(self.tokenizer.token_bytes, scored)))
        offsets = pair.offsets[: len(scored)] or None
        is_cut = is_long and long == "truncate"
        if is_cut and text and offsets:
            text = text[: offsets[-1][1] + 1]  # one character more tells whether the last word is whole
        return Encoded(spans, n_bytes, offsets, is_cut, text, start)

    def _too_long(self, count: str) -> JitneyError:
        return JitneyError(
            f"the row has {count} tokens, too many for a context of {self.options.context:,}; "
            "--long truncate or --long rolling scores it"
        )

    def _form(self, record: Record) -> str:
        column = self.options.text_column
        if column and record.has(column):
            return "text"
        found = [] if column else record.filled(FORMS)
        if len(found) > 1:
            raise JitneyError(f"the row has both {found[0]} and {found[1]}; keep one, or pass --text-column")
        if not found:
            wanted = repr(column) if column else "text, context and continuation, messages or tokens"
            raise JitneyError(
                f"the row has no field {wanted}; it has {record.listed()}, and --text-column names the one to score"
            )
        return found[0]

    def _check_unused(self, record: Record, form: str) -> None:
        """A field that was meant to be seen by the model must not be passed over in silence."""
        column, beside = self.options.text_column, {"continuation": "context", "messages": "tools"}.get(form)
        for name, notice in record.unseen(column or form, beside).items():
            if name == "context" and not column:
                remedy = (
                    "name it continuation to score it after the context, or pass --text-column text to score it alone"
                )
                raise JitneyError(
                    f"the row has a context beside its {form}: {remedy if form == 'text' else 'keep one'}"
                )
            if name == "system" and form == "messages":
                raise JitneyError('the row has system beside its messages: make it the first, with the role "system"')
            _log.warning("%s", notice)
