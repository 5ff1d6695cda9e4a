"""What a tokenizer knows about its tokens, whichever file it came from."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress, count

from jitney.model.text.decoders import Decoding
from jitney.model.text.markers import Marker

SPACE = "\u2581"
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")

# GPT-2's byte alphabet: a visible Latin-1 byte stands for itself, and the others take the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}

# The spellings that llama.cpp takes to end a generation: ends of turns and texts, then fill-in-the-middle separators.
_ENDINGS = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>"),
        *("<end_of_utterance>", "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)


class Kind(IntEnum):
    """Token types, numbered as in both GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


SPECIAL = (Kind.UNKNOWN, Kind.CONTROL)


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str]
    kinds: Sequence[int]
    markers: Sequence[Marker]
    byte_level: bool  # Pieces are spelled in GPT-2's byte alphabet; otherwise they are text with U+2581 for a space.
    space_prefix: bool  # Encoding puts a space before the text.
    decoding: Decoding

    def token_bytes(self, token: int) -> bytes:
        kind = self._kind(token)
        if kind == Kind.UNUSED:
            return b""
        piece = self.pieces[token]
        if kind in SPECIAL or (kind == Kind.USER_DEFINED and self.byte_level):
            return piece.encode()
        if self.byte_level:
            return b"".join([BYTE_OF_CHARACTER.get(character) or character.encode() for character in piece])
        if BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()

    def is_special(self, token: int) -> bool:
        return self._kind(token) in SPECIAL

    def disagreement(self, other: "Vocabulary") -> str | None:
        """A sentence naming the first id that stands for different text in the two, if there is one."""
        spelled_alike = self.byte_level == other.byte_level
        for token in range(max(len(self.pieces), len(other.pieces))):
            ours, theirs = self._used_piece(token), other._used_piece(token)
            if ours is None or theirs is None:
                # Related models put new markers in the rows that the others leave as padding.
                agree = ours == theirs or (self if theirs is None else other).kinds[token] != Kind.NORMAL
            else:
                agree = (spelled_alike and ours == theirs) or self.token_bytes(token) == other.token_bytes(token)
            if not agree:
                first, second = ("missing" if piece is None else repr(piece) for piece in (ours, theirs))
                return f"token {token} is {first} in one vocabulary and {second} in the other"
        return None

    def _kind(self, token: int) -> int:
        return self.kinds[token] if token < len(self.kinds) else Kind.UNUSED

    def _used_piece(self, token: int) -> str | None:
        if self._kind(token) == Kind.UNUSED or self.pieces[token] == padding_piece(token):
            return None
        return self.pieces[token]


@dataclass(frozen=True)
class Conventions:
    """How a model begins and ends its texts and lays out a chat."""

    named: Mapping[str, int]  # The ids of those among "bos", "eos", "unk" and "pad" that are defined.
    adds_bos: bool
    stop_ids: frozenset[int]
    chat_templates: Mapping[str, str]  # By name. "tool_use" serves when tools are offered, and otherwise "default".
    spellings: Mapping[str, str]  # Of the special tokens, by the names that a template knows them by: "sep_token".
    notices: tuple[str, ...] = ()  # On what the files ask for and Jitney does not do.
    format_1: "Conventions | None" = None  # As results of format 1 took them, where `named` or `adds_bos` differed.

    def further_spellings(self) -> dict[str, str]:
        """The special tokens that a chat template uses, beyond those in `named`."""
        usual = {f"{name}_token" for name in self.named}
        used = (name for name in self.spellings if any(name in text for text in self.chat_templates.values()))
        return {name: self.spellings[name] for name in used if name not in usual}


def padding_piece(token: int) -> str:
    return f"[PAD{token}]"


def spelled_endings(pieces: Sequence[str]) -> dict[str, int]:
    """The tokens whose spelling says that they end a generation."""
    found = {pieces[token]: token for token in compress(count(), map(_ENDINGS.__contains__, pieces))}
    for piece in false_endings(found):
        found.pop(piece, None)
    return found


def false_endings(found: Collection[str]) -> list[str]:
    """In some chat formats `<|end|>` only closes one message of a turn, and `</s>` is HTML."""
    calls = "<|call|>" in found or "<|calls|>" in found
    returns = "<|return|>" in found or "<|flush|>" in found
    return ["<|end|>"] * (calls and returns) + ["</s>"] * ("<|tool_response>" in found)
