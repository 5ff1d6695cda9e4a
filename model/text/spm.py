"""Encoding through the `sentencepiece` library: from GGUF metadata, and from a tokenizer.model."""

import json
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import Offsets
from jitney.model.text.vocabulary import Kind, Vocabulary


class SentencePieceEncoder:
    """Encodes with `model`, whose piece i has the token id `tokens[i]` (None for a piece that has no token)."""

    def __init__(self, model: ModelProto, tokens: Sequence[int | None], space_after_markers: bool) -> None:
        self._tokens = tokens
        self._space_after_markers = space_after_markers
        self._serialized = model.SerializeToString()
        self._first = self._later = _processor(self._serialized)
        if model.normalizer_spec.add_dummy_prefix and not space_after_markers:
            # Concatenating two serialized messages merges them.
            without_space = ModelProto(normalizer_spec={"add_dummy_prefix": False})
            self._later = _processor(self._serialized + without_space.SerializeToString())

    def ids(self, text: str, first: bool) -> list[int]:
        return self._token_ids((self._first if first else self._later).encode(text))

    def ids_and_spans(self, text: str, first: bool) -> tuple[list[int], Offsets]:
        encoding = (self._first if first else self._later).encode_as_offset_mapping(text)
        spans = list(encoding["offsets"])
        # The library gives a character's span to the last of its bytes only.
        for index in reversed(range(len(spans) - 1)):
            if spans[index][0] == spans[index][1] and self._first.is_byte(encoding["ids"][index]):
                spans[index] = spans[index + 1]
        return self._token_ids(encoding["ids"]), spans

    def definition(self) -> bytes:
        return json.dumps([list(self._tokens), self._space_after_markers]).encode() + self._serialized

    def _token_ids(self, indices: list[int]) -> list[int]:
        ids = [token for index in indices if (token := self._tokens[index]) is not None]
        if len(ids) < len(indices):
            raise JitneyError("the text holds a character that this vocabulary has no token for")
        return ids


def read_model(file: Path) -> ModelProto:
    try:
        model = ModelProto.FromString(file.read_bytes())
    except OSError as error:
        raise JitneyError(f"cannot read {file}: {error}") from error
    except DecodeError:
        raise JitneyError(f"{file} is not a SentencePiece model, or is incomplete") from None
    if not all(isinstance(entry.piece, str) for entry in model.pieces):
        raise JitneyError(f"{file} holds a piece that is not UTF-8")
    return model


def scored_encoder(vocabulary: Vocabulary, scores: Sequence[float], unknown: int | None) -> SentencePieceEncoder:
    """The encoder for a GGUF vocabulary: merge the pair with the best score, and spell what is left in bytes.

    The library is stricter than GGUF files are (one unknown piece, all 256 bytes, no repeats), so it gets a model
    of its own with just the pieces that merging can reach.
    """
    mergeable = (Kind.NORMAL, Kind.USER_DEFINED, Kind.BYTE)
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces) if vocabulary.kinds[token] in mergeable}
    model = ModelProto(
        trainer_spec={"model_type": TrainerSpec.BPE, "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": vocabulary.space_prefix, "remove_extra_whitespaces": False},
    )
    model.pieces.add(piece="no piece", type=Kind.UNKNOWN)
    tokens = [unknown]
    for byte in range(256):
        piece = f"<0x{byte:02X}>"
        model.pieces.add(piece=piece, type=Kind.BYTE)
        tokens.append(ids.pop(piece, unknown))
    for piece, token in ids.items():
        if piece and " " not in piece and "\0" not in piece:
            model.pieces.add(piece=piece, score=scores[token])
            tokens.append(token)
    return SentencePieceEncoder(model, tokens, space_after_markers=True)


def _processor(serialized: bytes) -> SentencePieceProcessor:
    processor = SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(serialized)
    except (RuntimeError, ValueError) as error:
        raise JitneyError(f"the SentencePiece vocabulary is invalid: {error}") from error
    return processor
