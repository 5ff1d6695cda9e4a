"""A tokenizer's parts, from GGUF metadata. Every value is checked before a native library sees it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jitney.model.errors import JitneyError
from jitney.model.text.decoders import Decoding
from jitney.model.text.markers import Marker
from jitney.model.text.pretokenizers import PRE_TOKENIZERS, format_1_rules
from jitney.model.text.tokenizer import Encoder
from jitney.model.text.vocabulary import SPECIAL, Conventions, Kind, Vocabulary, false_endings, spelled_endings

PREFIX = "tokenizer.ggml."
NAMED_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
TEMPLATE_KEY = "tokenizer.chat_template"
NFC_KEY = "normalizer.nfc"
# Tokens that only a chat template has a use for. The first key is spelled so in the format.
SPELLED_KEYS = {"sep": "seperator_token_id", "cls": "cls_token_id", "mask": "mask_token_id"}
# Phi-3's other markers swallow the whitespace after them, which only the model's name tells.
PHI3_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_ENDING_KEYS = ("eot_token_id", "eom_token_id", "fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id")
_DEFAULT_IDS = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_NO_TOKEN = (-1, 2**32 - 1)
_APPLIED = ("model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token")
# What these hold is not about single texts, or is the same as the other keys say.
_HARMLESS = ("token_type_count", "added_tokens", "tokenizer.huggingface.json")


class GgufTokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._model = self._value(PREFIX + "model", str, "none")
        self._pre = self._value(PREFIX + "pre", str, "") or "default"

    def unsupported(self) -> str | None:
        """Why the metadata alone is not enough to encode text, if it is not."""
        if self._model in ("none", "no_vocab"):
            return "it holds no tokenizer"
        if self._model not in _DEFAULT_IDS:
            return f"its tokenizer model {self._model[:80]!r} is not supported ({', '.join(_DEFAULT_IDS)} are)"
        if self._model == "gpt2" and self._pre not in PRE_TOKENIZERS:
            return f"its pre-tokenizer {self._pre[:80]!r} is not known"
        return None

    def guesses(self) -> tuple[str, ...]:
        if self._model != "gpt2" or self._metadata.get(PREFIX + "pre"):
            return ()
        return (
            f"the file names no pre-tokenizer ({PREFIX}pre), so text is split by llama.cpp's default rule, which may "
            "not be the model's: to be sure, pass its tokenizer.json with --tokenizer",
        )

    def has_vocabulary(self) -> bool:
        return PREFIX + "tokens" in self._metadata

    def vocabulary(self) -> Vocabulary:
        pieces = self._strings("tokens")
        if not pieces:
            raise JitneyError(f"{PREFIX}tokens is empty")
        types = self._numbers("token_type", "iu", len(pieces), Kind.NORMAL)
        if types.min() < min(Kind) or types.max() > max(Kind):
            raise JitneyError(f"{PREFIX}token_type holds a type outside {min(Kind)} to {max(Kind)}")
        types = types.copy()
        types[list(spelled_endings(pieces).values())] = Kind.CONTROL
        if self._model == "gemma4":  # llama.cpp's converter demotes the markers that its own parser has to see.
            types[types == Kind.USER_DEFINED] = Kind.CONTROL
        kinds, name = types.tolist(), self._value("general.name", str, "").lower()
        phi3 = "phi-3" in name or "phi3" in name
        markers = [
            Marker(pieces[at], at, kinds[at] in SPECIAL, swallows_after=phi3 and pieces[at] not in PHI3_KEEP_SPACES)
            for at in np.flatnonzero(np.isin(types, (*SPECIAL, Kind.USER_DEFINED))).tolist()
        ]
        byte_level = self._model == "gpt2"
        space_prefix = self._model == "llama" and self._value(PREFIX + "add_space_prefix", bool, True)
        return Vocabulary(pieces, kinds, markers, byte_level, space_prefix, Decoding(space_prefix))

    def conventions(self, vocabulary: Vocabulary, adds_bos: bool = False) -> Conventions:
        """`adds_bos` holds where neither the metadata nor the kind of tokenizer says otherwise."""
        size = len(vocabulary.pieces)
        # The format's default ids mean something only where they point at special tokens.
        named = {
            name: token for name, token in _DEFAULT_IDS.get(self._model, {}).items() if vocabulary.is_special(token)
        }
        named |= {name: token for name, key in NAMED_KEYS.items() if (token := self._token(key, size)) is not None}
        spelled = spelled_endings(vocabulary.pieces)
        keyed = (token for key in _ENDING_KEYS if (token := self._token(key, size)) is not None)
        endings = [named.get("eos"), *spelled.values()]
        endings += [token for token in keyed if vocabulary.pieces[token] not in false_endings(spelled)]
        rules = PRE_TOKENIZERS.get(self._pre)
        usual = adds_bos or self._model == "llama" or (rules is not None and rules.adds_bos)
        adds_bos = self._value(PREFIX + "add_bos_token", bool, usual and "bos" in named)
        adds_bos |= self._model == "gemma4" and "bos" in named  # Its first files say otherwise by mistake.
        if adds_bos and "bos" not in named:
            raise JitneyError(f"{PREFIX}add_bos_token is set, but there is no {PREFIX}bos_token_id")
        stop_ids = frozenset(token for token in endings if token is not None)
        ids = {name: self._token(key, size) for name, key in SPELLED_KEYS.items()} | named
        spellings = {f"{name}_token": vocabulary.pieces[token] for name, token in ids.items() if token is not None}
        return Conventions(named, adds_bos, stop_ids, self._templates(), spellings, self._unapplied())

    def encoder(self, vocabulary: Vocabulary, conventions: Conventions) -> Encoder:
        # Only the library that this vocabulary needs is imported.
        if self._model != "llama":
            from jitney.model.text.bpe import byte_level_encoder, character_encoder

            if self._model == "gemma4":
                return character_encoder(vocabulary.pieces, self._strings("merges"))
            composes = self._value(PREFIX + NFC_KEY, bool, False)
            return byte_level_encoder(vocabulary.pieces, self._strings("merges"), PRE_TOKENIZERS[self._pre], composes)
        from jitney.model.text.spm import scored_encoder

        scores = self._numbers("scores", "fiu", len(vocabulary.pieces), 0)
        if np.isnan(scores).any():
            raise JitneyError(f"{PREFIX}scores holds NaN")
        return scored_encoder(vocabulary, scores.tolist(), conventions.named.get("unk"))

    def format_1_encoder(self, vocabulary: Vocabulary) -> Callable[[], Encoder] | None:
        """Makes the encoder of results of format 1, if that was another."""
        if self._model != "gpt2":
            return None
        from jitney.model.text.bpe import byte_level_encoder

        rules = format_1_rules(self._pre)
        same = rules == PRE_TOKENIZERS[self._pre] and PREFIX + NFC_KEY not in self._metadata
        return None if same else partial(byte_level_encoder, vocabulary.pieces, self._strings("merges"), rules)

    def _templates(self) -> dict[str, str]:
        keys = {key.removeprefix(f"{TEMPLATE_KEY}."): key for key in self._metadata if f"{TEMPLATE_KEY}." in key}
        templates = {name: self._value(key, str, "") for name, key in (keys | {"default": TEMPLATE_KEY}).items()}
        return {name: template for name, template in templates.items() if template}

    def _unapplied(self) -> tuple[str, ...]:
        known = {*_APPLIED, *_HARMLESS, {"llama": "add_space_prefix", "gpt2": NFC_KEY}.get(self._model)}
        keys = [
            key
            for key, value in self._metadata.items()
            if key.startswith(("tokenizer.", "general.sampling.")) and not key.startswith(TEMPLATE_KEY)
            if not (key.removeprefix(PREFIX) in known or key.endswith("_token_id") or value is False)
        ]
        return (f"Jitney does not apply these settings of the file: {', '.join(map(repr, keys[:12]))}",) * bool(keys)

    def _value(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(key, default)
        if type(value) is not kind:
            raise JitneyError(f"{key} must be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def _token(self, key: str, size: int) -> int | None:
        token = self._value(PREFIX + key, int, -1)
        if token in _NO_TOKEN:
            return None
        if not 0 <= token < size:
            raise JitneyError(f"{PREFIX}{key} is {token}, but the vocabulary has {size} tokens")
        return token

    def _strings(self, key: str) -> list[str]:
        values = self._metadata.get(PREFIX + key)
        if not isinstance(values, list) or not set(map(type, values)) <= {str}:
            raise JitneyError(f"{PREFIX}{key} is missing, or is not a list of strings")
        try:
            "".join(values).encode()
        except UnicodeEncodeError:
            raise JitneyError(f"{PREFIX}{key} holds a string that is not UTF-8") from None
        return values

    def _numbers(self, key: str, dtype_kinds: str, size: int, default: int) -> np.ndarray:
        values = self._metadata.get(PREFIX + key, np.full(size, default))
        if not isinstance(values, np.ndarray) or values.dtype.kind not in dtype_kinds or values.shape != (size,):
            raise JitneyError(f"{PREFIX}{key} must hold one number for each of the {size} tokens")
        return values
