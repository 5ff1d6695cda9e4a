"""The probability of each word, from those of its tokens.

Tokenizers put the space before a word into that word's first token, so the product of a word's token probabilities
says nothing of whether the word ends there, and includes the chance that the word before did. Pimentel and Meister
(2024) and Oh and Schuler (2024) move that factor back:

    P(word) = P(its tokens) * P(a boundary after them) / P(a boundary before them)

A boundary is a token that starts with a space, or the end of the text. A text's first word has none before it, so its
divisor is the chance of no space. Where a line break or a tab follows a word, tokens that start so count too.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jitney.engine.results import Span
from jitney.model.text.tokenizer import Tokenizer
from jitney.scoring.forms import Encoded

SPACE, WHITESPACE, NO_SPACE, END = range(4)  # the groups of tokens whose probability is needed at each position


def token_groups(tokenizer: Tokenizer, vocabulary: int) -> Bool[np.ndarray, "4 V"]:
    groups, known = np.zeros((4, vocabulary), bool), min(vocabulary, tokenizer.size)
    starts = [tokenizer.token_bytes(token)[:1] for token in range(known)]
    groups[:END, :known] = np.array([(start == b" ", start.isspace(), start != b" ") for start in starts]).T
    if tokenizer.eos_id is not None:
        groups[:, tokenizer.eos_id] = True
    return groups


def one_further(spans: Sequence[Span], context: int) -> list[Span]:
    """The spans with any one token more, at whose position the last word's boundary is predicted."""
    *earlier, last = spans
    if len(last.tokens) <= context:
        return [*earlier, Span([*last.tokens, 0], last.first)]
    return [*spans, Span([*last.tokens[1:], 0], context)]


def word_scores(
    row: Encoded, tokenizer: Tokenizer, logprobs: Sequence[float], groups: Float[np.ndarray, "N+1 4"]
) -> list[dict[str, Any]]:
    """A word that has no scored token to start it, as the first has without a prefix token, has nulls."""
    assert row.text is not None and row.offsets is not None
    tokens = [token for span in row.spans for token in span.tokens[span.first :]]
    starts = [tokenizer.token_bytes(token)[:1] for token in tokens] + [b" "]
    words, reach = [], row.offsets[-1][1]
    for word in re.compile(r"\S+").finditer(row.text, row.start):
        if word.end() > reach and row.truncated:
            break
        words.append(word)
    # A token belongs to the first word that it reaches into, and whitespace to the word after it.
    ends = [word.end() for word in words]
    owners = [bisect_right(ends, start) for start, _ in row.offsets]
    first_scored = row.offsets[0][0]

    def boundary(at: int) -> float:
        if starts[at].isspace():
            return float(groups[at, SPACE if starts[at] == b" " else WHITESPACE])
        if at == row.start == first_scored == 0:
            # The authors' package, wordsprobability, counts the end of the text twice here. Published values come from
            # it, so this does too; on GPT-2 it is worth 0.003 bits.
            return float(np.logaddexp(groups[at, NO_SPACE], groups[at, END], dtype=np.float64))
        return 0.0

    found, end = [], 0
    for index, word in enumerate(words):
        start, end = end, bisect_right(owners, index)
        scores: dict[str, float | None] = dict.fromkeys(("logprob", "surprisal", "raw_logprob"))
        if start < end and first_scored <= word.start():
            raw = math.fsum(logprobs[start:end])
            logprob = raw + boundary(end) - boundary(start)
            scores = {"logprob": logprob, "surprisal": -logprob / math.log(2), "raw_logprob": raw}
        found.append({"word": word[0], **scores})
    return found
