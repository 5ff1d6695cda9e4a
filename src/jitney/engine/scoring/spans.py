"""Admission for scoring."""

from collections.abc import Mapping, Sequence

from jitney.engine.device.engine import Engine
from jitney.engine.results import Span
from jitney.engine.settings import checked_ids, whole
from jitney.model.errors import JitneyError


def span_of(engine: Engine, sequence: str | Sequence[int] | Span) -> Span:
    """Text is conditioned on BOS if the tokenizer defines one, else on EOS, as in lm-eval."""
    if isinstance(sequence, bytes | Mapping) or not (isinstance(sequence, Span) or hasattr(sequence, "__len__")):
        raise JitneyError(f"a sequence is text, a list of ids or a Span, not {type(sequence).__name__}")
    if isinstance(sequence, str):
        tokenizer = engine.model.tokenizer
        prefix, ids = tokenizer.prefix_id, tokenizer.encode(sequence, bos=False)
        sequence = [prefix, *ids] if ids and prefix is not None else ids
    return checked_span(engine, sequence if isinstance(sequence, Span) else Span(sequence), engine.context)  # type: ignore[arg-type]


def checked_span(engine: Engine, span: Span, most: int) -> Span:
    if not 0 < len(span.tokens) <= most:
        raise JitneyError(
            f"the sequence has {len(span.tokens)} tokens; with a context of {engine.context} it must have "
            f"from 1 to {most}"
        )
    tokens = checked_ids(span.tokens, engine.network.vocab_size)
    return Span(tokens, whole("the first scored index", span.first, 1, len(tokens)))
