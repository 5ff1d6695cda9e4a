"""A tokenizer's parts, from a tokenizer.json or a tokenizer.model."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import tokenizers

from jitney.model.errors import JitneyError
from jitney.model.files.locate import TOKENIZERS
from jitney.model.text.bpe import PipelineEncoder, steps
from jitney.model.text.decoders import Decoding, decoding_of
from jitney.model.text.markers import Marker
from jitney.model.text.settings import AddedToken, FolderSettings
from jitney.model.text.specs import read_spec
from jitney.model.text.tokenizer import Encoder
from jitney.model.text.vocabulary import BYTE_PIECE, SPACE, SPECIAL, Conventions, Kind, Vocabulary, padding_piece

# Some models leave their turn markers unflagged. llama.cpp's converter also takes this shape to mean a control token.
_LOOKS_SPECIAL = re.compile("<[|\uff5c].+[|\uff5c]>")
_MAX_UNUSED_IDS = 100_000


class TokenizerParts(NamedTuple):
    vocabulary: Vocabulary
    conventions: Conventions
    encoder: Encoder


def tokenizer_file(folder: Path) -> Path:
    for name in TOKENIZERS:
        if (folder / name).is_file():
            return folder / name
    raise JitneyError(f"{folder} holds neither tokenizer.json nor tokenizer.model: add one, or pass --tokenizer")


def read_parts(file: Path, settings: FolderSettings) -> TokenizerParts:
    return _from_json(file, settings) if file.suffix == ".json" else _from_model(file, settings)


def _from_json(file: Path, settings: FolderSettings) -> TokenizerParts:
    text = read_spec(file, settings)
    pipeline = _parse_pipeline(file, text)
    declared = {
        token: AddedToken(*(getattr(entry, field) for field in AddedToken._fields))
        for token, entry in pipeline.get_added_tokens_decoder().items()
    }
    # Only a full entry in the configuration replaces one of the file's own; added_tokens.json has no flags.
    configured = settings.added_tokens()
    added = declared | configured if settings.lists_added_tokens else configured | declared
    pieces = {token: piece for piece, token in pipeline.get_vocab(with_added_tokens=False).items()}
    added = _with_special(added, pieces, settings.special_spellings())
    for token, entry in sorted(added.items()):
        if entry != declared.get(token):
            pipeline.add_tokens([tokenizers.AddedToken(**entry._asdict())])
        if entry.content and pipeline.token_to_id(entry.content) != token:
            raise JitneyError(f"{file} and its configuration disagree on the id of {entry.content!r}")

    byte_level, space_prefix = _spelling_of(file, pipeline)
    bytes_at = () if byte_level else [token for token, piece in pieces.items() if BYTE_PIECE.fullmatch(piece)]
    # The pipeline finds the other added tokens itself, after its normalizer where they ask for that.
    markers = [_marker(token, entry) for token, entry in sorted(added.items()) if entry.special]
    table = _table(pieces, dict.fromkeys(bytes_at, Kind.BYTE), added)
    try:
        decoding = (
            decoding_of(steps(pipeline.decoder), byte_level, SPACE) if pipeline.decoder else Decoding(space_prefix)
        )
        leading, trailing = _surrounding_tokens(pipeline, len(table[0]))
    except JitneyError as error:
        raise JitneyError(f"{file} cannot be used: {error}") from error
    vocabulary = Vocabulary(*table, markers, byte_level, space_prefix, decoding)
    notices = list(_unapplied(pipeline, settings, added, bool(leading), bool(trailing)))
    conventions = settings.conventions(vocabulary, {"bos": leading[0]} if leading else {}, bool(leading), notices)
    if leading and settings.flag("add_bos_token", True) and conventions.named.get("bos") != leading[0]:
        # transformers starts a text with this token, whichever one the configuration calls BOS.
        named = {**conventions.named, "bos": leading[0]}
        conventions = replace(conventions, named=named, adds_bos=True, format_1=conventions)
    definition = hashlib.sha256(text.encode() + json.dumps(sorted(added.items())).encode()).digest()
    return TokenizerParts(vocabulary, conventions, PipelineEncoder(pipeline, byte_level, partial(bytes, definition)))


def _from_model(file: Path, settings: FolderSettings) -> TokenizerParts:
    from jitney.model.text.spm import SentencePieceEncoder, read_model  # Most models never need these libraries.

    model = read_model(file)
    if model.denormalizer_spec.precompiled_charsmap or model.trainer_spec.treat_whitespace_as_suffix:
        raise JitneyError(f"{file} cannot be decoded: it has a denormalizer, or treats whitespace as a suffix")
    pieces = {token: entry.piece for token, entry in enumerate(model.pieces)}
    kinds = {token: entry.type for token, entry in enumerate(model.pieces)}
    built_in = {pieces[token] for token, kind in kinds.items() if kind in SPECIAL}
    added = _with_special(settings.added_tokens(), pieces, built_in | settings.special_spellings())
    for token, entry in added.items():
        if entry.special and token in kinds and kinds[token] not in SPECIAL:
            model.pieces[token].type = Kind.CONTROL  # Otherwise the library would find it in plain text.
    spec = model.normalizer_spec
    spec.add_dummy_prefix = spaced = settings.flag("add_prefix_space", spec.add_dummy_prefix)
    encoder = SentencePieceEncoder(model, range(len(pieces)), space_after_markers=settings.flag("legacy", True))
    markers = [_marker(token, entry) for token, entry in sorted(added.items())]
    vocabulary = Vocabulary(*_table(pieces, kinds, added), markers, False, spaced, Decoding(spaced))
    usual = {name: getattr(model.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk")}
    usual = {name: token for name, token in usual.items() if token in pieces}
    return TokenizerParts(vocabulary, settings.conventions(vocabulary, usual, True), encoder)


def _parse_pipeline(file: Path, text: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the library is no Exception.
        reason = "it is a Git LFS pointer" if text.startswith("version https://git-lfs") else error
        raise JitneyError(f"{file} is not a valid tokenizer: {reason}") from error


def _spelling_of(file: Path, pipeline: tokenizers.Tokenizer) -> tuple[bool, bool]:
    """Whether the pieces are byte-level, and whether encoding puts a SentencePiece space before the text."""
    encoding = steps(pipeline.normalizer) + steps(pipeline.pre_tokenizer)
    if any(step["type"] == "ByteLevel" for step in encoding):
        return True, False
    if not any(SPACE in (step.get("replacement"), step.get("content")) for step in encoding):
        raise JitneyError(f"{file} is neither a byte-level nor a SentencePiece tokenizer, the two supported kinds")
    return False, any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in encoding)


def _surrounding_tokens(pipeline: tokenizers.Tokenizer, size: int) -> tuple[list[int], list[int]]:
    """The ids that the file's post-processor puts before a text, at most one, and those that it puts after it."""
    sides: tuple[list[int], list[int]] = [], []
    for step in steps(pipeline.post_processor):
        if step["type"] == "TemplateProcessing":
            side = sides[0]
            for part in step["single"]:
                if "SpecialToken" in part:
                    side += step["special_tokens"].get(part["SpecialToken"]["id"], {}).get("ids", [])
                else:
                    side = sides[1]
        elif step["type"] != "ByteLevel":
            raise JitneyError(f"its post_processor {step['type']} is not supported")
    if len(sides[0]) > 1 or any(token >= size for token in sides[0]):
        raise JitneyError(f"its post_processor starts a text with the ids {sides[0]}, and only one BOS is supported")
    return sides


def _unapplied(
    pipeline: tokenizers.Tokenizer, settings: FolderSettings, added: Mapping[int, AddedToken], bos: bool, eos: bool
) -> Iterator[str]:
    if settings.flag("add_bos_token", bos) != bos:
        yield (
            f"BOS is {'not ' * bos}added, as add_bos_token in tokenizer_config.json says. tokenizer.json says "
            "otherwise, and transformers 5 follows that"
        )
    if eos and not settings.flag("add_eos_token", False):
        yield "the EOS that tokenizer.json's post_processor appends is never added to a text"
    spaces = any(
        step["type"] == "Prepend" or step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never"
        for step in steps(pipeline.normalizer) + steps(pipeline.pre_tokenizer)
    )
    if settings.flag("add_prefix_space", spaces) != spaces:
        yield "tokenizer_config.json's add_prefix_space is not applied: tokenizer.json says otherwise"
    patterns = [step.get("pattern", {}).get("Regex", "") for step in steps(pipeline.pre_tokenizer)]
    if pipeline.token_to_id("[INST]") is not None and any(pattern.startswith("(?i:'s") for pattern in patterns):
        yield (
            "tokenizer.json splits text by Llama 3's rule, which some of Mistral's models were published with by "
            "mistake. Their tekken.json has the right one: pass it as --tokenizer"
        )
    normalized = [entry.content for entry in added.values() if entry.special and entry.normalized]
    if pipeline.normalizer and (
        changed := [one for one in normalized if pipeline.normalizer.normalize_str(one) != one]
    ):
        yield f"special tokens such as {changed[0]!r} are flagged normalized, but are matched as they are spelled"


def _with_special(added: dict[int, AddedToken], pieces: Mapping[int, str], special: set[str]) -> dict[int, AddedToken]:
    """The added tokens, joined by the pieces that are named as special, with all that are special flagged so."""
    named = {token: AddedToken(piece) for token, piece in pieces.items() if piece in special}
    return {
        token: entry._replace(special=True)
        if entry.content in special or _LOOKS_SPECIAL.fullmatch(entry.content)
        else entry
        for token, entry in (named | added).items()
    }


def _marker(token: int, entry: AddedToken) -> Marker:
    return Marker(entry.content, token, entry.special, entry.lstrip, entry.rstrip, entry.single_word)


def _table(
    pieces: Mapping[int, str], kinds: Mapping[int, int], added: Mapping[int, AddedToken]
) -> tuple[list[str], list[int]]:
    """The piece and the kind of every id up to the highest."""
    ids = pieces.keys() | added.keys()
    if not ids or min(ids) < 0 or max(ids) > len(ids) + _MAX_UNUSED_IDS:
        raise JitneyError("the tokenizer's vocabulary is empty, or holds an id far outside its size")
    size = max(ids) + 1
    all_pieces = [pieces[token] if token in pieces else padding_piece(token) for token in range(size)]
    all_kinds: list[int] = [Kind.NORMAL] * size
    for token, kind in {**dict.fromkeys(filterfalse(pieces.__contains__, range(size)), Kind.UNUSED), **kinds}.items():
        all_kinds[token] = kind
    for token, entry in added.items():
        all_pieces[token] = entry.content
        if all_kinds[token] != Kind.UNKNOWN:
            all_kinds[token] = Kind.CONTROL if entry.special else Kind.USER_DEFINED
    return all_pieces, all_kinds
