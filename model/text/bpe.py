"""Encoding through the `tokenizers` library: byte-level BPE from GGUF metadata, and any tokenizer.json."""

import json
import re
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import Offsets
from jitney.model.text.pretokenizers import PreTokenizer
from jitney.model.text.vocabulary import BYTE_OF_CHARACTER, SPACE

_BAD_MERGE = "does not join two tokens of the vocabulary into a third"


class PipelineEncoder:
    """Takes over a `tokenizers` pipeline, and turns off whatever would add, drop or randomize tokens."""

    def __init__(self, pipeline: tokenizers.Tokenizer, byte_level: bool, definition: Callable[[], bytes]) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        pipeline.post_processor = None
        pipeline.encode_special_tokens = True
        if isinstance(pipeline.model, tokenizers.models.BPE):
            pipeline.model.dropout = None
        self._pipeline = pipeline
        self._definition = definition
        missing = b"".join(byte for key, byte in BYTE_OF_CHARACTER.items() if pipeline.token_to_id(key) is None)
        self._missing_bytes = re.compile(b"[%b]" % re.escape(missing)) if byte_level and missing else None
        # Metaspace can put its space before the first fragment only. Later ones are encoded behind a token that no
        # text contains, which is then dropped.
        self._lead = ""
        if any(step.get("prepend_scheme") == "first" for step in steps(pipeline.pre_tokenizer)):
            self._lead = uuid.uuid4().hex
            pipeline.add_tokens([tokenizers.AddedToken(self._lead, normalized=False)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._pipeline.encode_special_tokens = True  # The library leaves this out of a pickle.

    def ids(self, text: str, first: bool) -> list[int]:
        lead = "" if first else self._lead
        return self._encode(self._pipeline.encode_batch_fast, lead + text).ids[bool(lead) :]

    def ids_and_spans(self, text: str, first: bool) -> tuple[list[int], Offsets]:
        lead = "" if first else self._lead
        encoding = self._encode(self._pipeline.encode_batch, lead + text)
        spans = [(start - len(lead), end - len(lead)) for start, end in encoding.offsets]
        return encoding.ids[bool(lead) :], spans[bool(lead) :]

    def definition(self) -> bytes:
        return self._definition()

    def pipeline(self) -> tokenizers.Tokenizer:
        """A copy."""
        return tokenizers.Tokenizer.from_str(self._pipeline.to_str())

    def _encode(self, method: Callable[..., list[tokenizers.Encoding]], text: str) -> tokenizers.Encoding:
        if self._missing_bytes and (found := self._missing_bytes.search(text.encode())):
            warnings.warn(f"the vocabulary has no token for the byte 0x{found[0].hex()} in this text", stacklevel=1)
        try:
            return method([text], add_special_tokens=False)[0]
        except Exception as error:  # The library has no narrower class.
            raise JitneyError(f"the tokenizer cannot encode this text: {error}") from error


def steps(component: Any) -> list[dict[str, Any]]:
    """The settings of each step in a pipeline's normalizer, pre-tokenizer, post-processor or decoder."""
    return [] if component is None else flattened(json.loads(component.__getstate__()))


def flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of one such part, as tokenizer.json writes it."""
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    children: list[Any] = next(
        (step[key] for key in ("normalizers", "pretokenizers", "processors", "decoders") if key in step), []
    )
    return [leaf for child in children for leaf in flattened(child)]


def byte_level_encoder(
    pieces: Sequence[str], merges: Sequence[str], rules: PreTokenizer, composes: bool = False
) -> PipelineEncoder:
    """The encoder for a GGUF vocabulary, whose merges are written "left right". `composes` applies NFC first."""
    pipeline = tokenizers.Tokenizer(_merger(pieces, merges, ignore_merges=rules.whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    if composes:
        pipeline.normalizer = normalizers.NFC()
    return PipelineEncoder(pipeline, True, partial(_as_json, pieces, merges, rules, *["NFC"] * composes))


def character_encoder(pieces: Sequence[str], merges: Sequence[str]) -> PipelineEncoder:
    """The encoder for Gemma 4's GGUF vocabulary: SentencePiece's spelling, but merges in place of scores."""
    pipeline = tokenizers.Tokenizer(_merger(pieces, merges, byte_fallback=True))
    pipeline.normalizer = normalizers.Replace(" ", SPACE)
    return PipelineEncoder(pipeline, False, partial(_as_json, pieces, merges))


def _as_json(*parts: Any) -> bytes:
    return json.dumps(parts).encode()


def _merger(pieces: Sequence[str], merges: Sequence[str], **options: Any) -> tokenizers.models.BPE:
    # The library finds the other faults itself, and much sooner than Python could, but it panics on this one.
    longest = max(map(str.encode, merges), key=len, default=b"")
    if len(longest.replace(b" ", b"", 1)) > max(map(len, map(str.encode, pieces))):
        raise JitneyError(f"the merge {longest.decode()[:80]!r} {_BAD_MERGE}")
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    pairs = [merge.partition(" ")[::2] for merge in dict.fromkeys(merges)]
    try:
        return tokenizers.models.BPE(ids, pairs, **options)
    except Exception as error:  # The library has no narrower class.
        raise JitneyError(f"a merge {_BAD_MERGE}: {str(error)[:160]!r}") from error
