"""Admission for scoring."""

from collections.abc import Mapping, Sequence

from jitney.engine.device.engine import Engine
from jitney.engine.results import Span
from jitney.engine.settings import checked_ids, whole
from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import TooManyTokens


def span_of(engine: Engine, sequence: str | Sequence[int] | Span) -> Span:
    """Text is conditioned on BOS if the tokenizer defines one, else on EOS, as in lm-eval."""
    if isinstance(sequence, bytes | Mapping) or not (isinstance(sequence, Span) or hasattr(sequence, "__len__")):
        raise JitneyError(f"a sequence is text, a list of ids or a Span, not {type(sequence).__name__}")
    if isinstance(sequence, str):
        tokenizer = engine.model.tokenizer
        prefix = tokenizer.prefix_id
        try:
            # A text that is only a little too long is counted to its end, for the message.
            ids = tokenizer.encode(sequence, bos=False, most=2 * engine.context)
        except TooManyTokens:
            raise _misfit(engine, f"over {2 * engine.context}", engine.context) from None
        sequence = [prefix, *ids] if ids and prefix is not None else ids
    return checked_span(engine, sequence if isinstance(sequence, Span) else Span(sequence), engine.context)  # type: ignore[arg-type]


def checked_span(engine: Engine, span: Span, most: int) -> Span:
    if not 0 < len(span.tokens) <= most:
        raise _misfit(engine, len(span.tokens), most)
    tokens = checked_ids(span.tokens, engine.network.vocab_size)
    return Span(tokens, whole("the first scored index", span.first, 1, len(tokens)))


def _misfit(engine: Engine, count: object, most: int) -> JitneyError:
    return JitneyError(
        f"the sequence has {count} tokens; with a context of {engine.context} it must have from 1 to {most}"
    )
