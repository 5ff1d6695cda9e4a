"""A Hugging Face folder's tokenizer as GGUF metadata."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jitney.model.errors import JitneyError
from jitney.model.text.bpe import flattened
from jitney.model.text.decoders import Decoding
from jitney.model.text.from_folder import read_parts, tokenizer_file
from jitney.model.text.from_gguf import NAMED_KEYS, NFC_KEY, PHI3_KEEP_SPACES, PREFIX, TEMPLATE_KEY
from jitney.model.text.pretokenizers import (
    CJK,
    CJK_RANGES,
    CONTRACTION,
    DEEPSEEK_PUNCTUATION,
    DIGIT,
    GPT2,
    PRE_TOKENIZERS,
)
from jitney.model.text.settings import FolderSettings
from jitney.model.text.specs import read_spec
from jitney.model.text.vocabulary import SPACE, Conventions, Kind, Vocabulary, padding_piece, spelled_endings

# How a tokenizer.json writes parts of the patterns, and how llama.cpp does.
_RESPELLINGS = {
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)": CONTRACTION,
    f"[{CJK_RANGES}]+": CJK,
    DEEPSEEK_PUNCTUATION.replace("\u3001", "\u3000-"): DEEPSEEK_PUNCTUATION,
    r"\s+$": r"\s+\z",
    "\r": r"\r",
    "\n": r"\n",
}
_NEVER_MERGED = -1e9


def gguf_vocabulary(folder: str | Path, rows: int, notice: Callable[[str], object] = str) -> dict[str, Any]:
    """The tokenizer's keys for a model with `rows` embeddings.

    A tokenizer that GGUF cannot express is refused. `notice` hears of the rules that no converter can carry over.
    """
    file = tokenizer_file(Path(folder))
    settings = FolderSettings(file.parent)
    vocabulary, conventions, _ = read_parts(file, settings)
    if vocabulary.decoding != Decoding(vocabulary.space_prefix):
        raise _inexpressible("its decoder changes the text")
    pieces, kinds = _rows(vocabulary, rows)
    keys: dict[str, Any] = {"tokens": pieces, "token_type": kinds, "add_bos_token": conventions.adds_bos}
    spec = json.loads(read_spec(file, settings)) if file.suffix == ".json" else {}
    if vocabulary.byte_level:
        merges = [" ".join(pair) for pair in _merges(spec)]
        keys |= {"model": "gpt2", "pre": _pre_tokenizer_name(spec, vocabulary), "merges": merges}
        keys |= {NFC_KEY: True} if flattened(spec.get("normalizer")) else {}
    else:
        scores = _scores_from_merges(spec, vocabulary) if spec else _stored_scores(file)
        keys |= {"model": "llama", "pre": "default", "add_space_prefix": vocabulary.space_prefix}
        keys["scores"] = np.array((scores + [_NEVER_MERGED] * rows)[:rows], np.float32)
    keys |= {key: token for key, token in _special_ids(pieces, conventions).items() if token < rows}
    for sentence in (*conventions.notices, *_lost_rules(spec, settings, vocabulary)):
        notice(sentence)
    name = {"general.name": "Phi-3"} if _swallows_as_phi3(vocabulary) else {}
    return {PREFIX + key: value for key, value in keys.items()} | _templates(conventions) | name


def _templates(conventions: Conventions) -> dict[str, Any]:
    """GGUF has no keys for a model's own special tokens, so a template that names them begins by defining them."""
    spellings = conventions.further_spellings().items()
    prelude = "".join(f"{{% set {name} = {text!r} %}}" for name, text in spellings if name.isidentifier())
    # Jinja drops the line break that follows a tag.
    named = {name: prelude + "\n" * bool(prelude) + text for name, text in conventions.chat_templates.items()}
    keys: dict[str, Any] = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    others = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in named.items()}
    keys |= {f"{TEMPLATE_KEY}.{name}": text for name, text in others.items()}
    return keys | ({f"{TEMPLATE_KEY}s": list(others)} if others else {})


def _lost_rules(spec: dict[str, Any], settings: FolderSettings, vocabulary: Vocabulary) -> Iterator[str]:
    entries = [*spec.get("added_tokens", ()), *(entry._asdict() for entry in settings.added_tokens().values())]
    for rule in ("lstrip", "single_word", *["rstrip"] * (not _swallows_as_phi3(vocabulary))):
        if content := next((entry["content"] for entry in entries if entry.get(rule)), None):
            yield f"GGUF has no place for the {rule} rule of added tokens such as {content!r}, so the file ignores it"
    schemes = [step.get("prepend_scheme") for step in flattened(spec.get("pre_tokenizer"))]
    if vocabulary.space_prefix and ("first" in schemes if spec else not settings.flag("legacy", True)):
        yield "in a GGUF file a SentencePiece space follows every special token; in the folder it only starts a text"
    if vocabulary.byte_level and flattened(spec.get("normalizer")):
        yield "Jitney applies the tokenizer's NFC normalizer to this file, but llama.cpp does not"


def _swallows_as_phi3(vocabulary: Vocabulary) -> bool:
    """Only a model of that name can have markers that swallow whitespace, and llama.cpp then looks up four tokens."""
    swallows = [marker.swallows_after for marker in vocabulary.markers]
    phi3 = [marker.text not in PHI3_KEEP_SPACES for marker in vocabulary.markers]
    return any(swallows) and swallows == phi3 and {*PHI3_KEEP_SPACES, "</s>"} <= set(vocabulary.pieces)


def _rows(vocabulary: Vocabulary, rows: int) -> tuple[list[str], np.ndarray]:
    size = len(vocabulary.pieces)
    # Added tokens past the last row, such as a multimodal model's image marker, are of no use to the text model.
    if Kind.NORMAL in vocabulary.kinds[rows:]:
        raise JitneyError(f"the tokenizer has {size} tokens, but the model has embeddings for only {rows}")
    # A user-defined token is matched against the text as it stands, spaces and all.
    pieces = [
        piece.replace(SPACE, " ") if kind == Kind.USER_DEFINED and not vocabulary.byte_level else piece
        for piece, kind in zip(vocabulary.pieces[:rows], vocabulary.kinds, strict=False)
    ]
    pieces += map(padding_piece, range(size, rows))
    return pieces, np.array([*vocabulary.kinds[:rows], *[Kind.UNUSED] * (rows - size)], np.int32)


def _special_ids(pieces: list[str], conventions: Conventions) -> dict[str, int]:
    unspelled = sorted(conventions.stop_ids - {conventions.named.get("eos"), *spelled_endings(pieces).values()})
    if len(unspelled) > 2:
        raise JitneyError(f"GGUF has room for two stop tokens besides EOS, but the model has {unspelled}")
    named = {NAMED_KEYS[name]: token for name, token in conventions.named.items()}
    return named | dict(zip(("eot_token_id", "eom_token_id"), unspelled, strict=False))


def _merges(spec: dict[str, Any]) -> list[list[str]]:
    if "merges" not in spec["model"]:
        raise _inexpressible("it is not a BPE tokenizer")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]


def _pre_tokenizer_name(spec: dict[str, Any], vocabulary: Vocabulary) -> str:
    if others := [step["type"] for step in flattened(spec.get("normalizer")) if step["type"] != "NFC"]:
        raise _inexpressible(f"it normalizes text ({others[0]})")
    patterns = tuple(pattern for step in flattened(spec.get("pre_tokenizer")) for pattern in _patterns(step))
    spellings = {patterns}
    # DeepSeek's name keeps numbers whole, which is the same while no token has two digits.
    if patterns[-1:] == (DIGIT,) and not any(
        len(one) > 1 and one.isascii() and one.isdigit() for one in vocabulary.pieces
    ):
        spellings.add((*patterns[:-1], DIGIT + "+"))
    names = [name for name, rules in PRE_TOKENIZERS.items() if rules.patterns in spellings]
    if not names:
        raise _inexpressible("its pre-tokenizer is none of those that GGUF has a name for")
    whole_words = spec["model"].get("ignore_merges", False)
    if fitting := [name for name in names if PRE_TOKENIZERS[name].whole_words == whole_words]:
        return fitting[0]
    if word := _unreachable_word(spec, vocabulary):
        raise _inexpressible(f"its ignore_merges is not that of {names[0]}, which matters for the token {word!r}")
    return names[0]


def _unreachable_word(spec: dict[str, Any], vocabulary: Vocabulary) -> str | None:
    """A token that can be a whole word of a text, but that merging its bytes does not arrive at."""
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec | {"model": spec["model"] | {"ignore_merges": False}}))
    merger, splitter = pipeline.model, pipeline.pre_tokenizer
    for token, piece in enumerate(vocabulary.pieces):
        if vocabulary.kinds[token] == Kind.NORMAL and len(merger.tokenize(piece)) > 1:
            word = vocabulary.token_bytes(token).decode(errors="replace")
            if [part for part, _ in splitter.pre_tokenize_str(word)] == [piece]:
                return word
    return None


def _patterns(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [DIGIT if step["individual_digits"] else DIGIT + "+"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _isolates(step):
            for theirs, ours in _RESPELLINGS.items():
                pattern = pattern.replace(theirs, ours)
            return [pattern]
    raise _inexpressible(f"its pre-tokenizer has the step {step}")


def _isolates(split: dict[str, Any]) -> bool:
    """Phi-4 keeps only the matches. That is the same for the known patterns that end so, which match all of a text."""
    keeps_matches = split["behavior"] == "Removed" and split["invert"]
    return split["behavior"] == "Isolated" or (keeps_matches and split["pattern"]["Regex"].endswith(r"|\s+"))


def _scores_from_merges(spec: dict[str, Any], vocabulary: Vocabulary) -> list[float]:
    """Such a file lists its merges in the order of the scores of the pieces that they make."""
    steps = flattened(spec.get("normalizer")) + flattened(spec.get("pre_tokenizer"))
    if not all(map(_only_marks_spaces, steps)) or not spec["model"].get("byte_fallback"):
        raise _inexpressible("it normalizes text, or has no byte fallback")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(spec))))}
    return [-float(ranks[piece]) if piece in ranks else _NEVER_MERGED for piece in vocabulary.pieces]


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":  # Gemma splits at spaces after it has replaced them all.
        return step["pattern"] == {"String": " "}
    mark = (
        step.get("prepend") or step.get("replacement") or (step.get("pattern") == {"String": " "} and step["content"])
    )
    return mark == SPACE


def _stored_scores(file: Path) -> list[float]:
    from jitney.model.text.spm import read_model  # Most models never need SentencePiece.

    model = read_model(file)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
        raise _inexpressible("it is not a BPE tokenizer with byte fallback")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise _inexpressible("it normalizes text")
    return [entry.score for entry in model.pieces]


def _inexpressible(reason: str) -> JitneyError:
    return JitneyError(f"a GGUF file would not tokenize as this model does, because {reason}. Use the folder as it is")
