"""A Hugging Face folder's tokenizer as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jitney.model.errors import JitneyError
from jitney.model.text.bpe import flattened
from jitney.model.text.from_folder import read_parts, tokenizer_file
from jitney.model.text.from_gguf import NAMED_KEYS, PHI3_KEEP_SPACES, PREFIX
from jitney.model.text.pretokenizers import CJK, CJK_RANGES, CONTRACTION, DIGIT, GPT2, LOWER, PRE_TOKENIZERS, UPPER
from jitney.model.text.settings import FolderSettings, read_text
from jitney.model.text.vocabulary import SPACE, Conventions, Kind, Vocabulary, padding_piece, spelled_endings

# How a tokenizer.json writes parts of the patterns, and how llama.cpp does.
_RESPELLINGS = {
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)": CONTRACTION,
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": UPPER,
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": LOWER,
    f"[{CJK_RANGES}]+": CJK,
    "\r": r"\r",
    "\n": r"\n",
}
_NEVER_MERGED = -1e9


def gguf_vocabulary(folder: str | Path, rows: int) -> dict[str, Any]:
    """The tokenizer's keys for a model with `rows` embeddings. A tokenizer that GGUF cannot express is refused."""
    file = tokenizer_file(Path(folder))
    vocabulary, conventions, _ = read_parts(file, FolderSettings(file.parent))
    pieces, kinds = _rows(vocabulary, rows)
    keys: dict[str, Any] = {"tokens": pieces, "token_type": kinds, "add_bos_token": conventions.adds_bos}
    if vocabulary.byte_level:
        spec = json.loads(read_text(file))
        merges = [" ".join(pair) for pair in _merges(spec)]
        keys |= {"model": "gpt2", "pre": _pre_tokenizer_name(spec), "merges": merges}
    else:
        scores = _scores_from_merges(file, vocabulary) if file.suffix == ".json" else _stored_scores(file)
        keys |= {"model": "llama", "pre": "default", "add_space_prefix": vocabulary.space_prefix}
        keys["scores"] = np.array((scores + [_NEVER_MERGED] * rows)[:rows], np.float32)
    keys |= {key: token for key, token in _special_ids(pieces, conventions).items() if token < rows}
    template = {"tokenizer.chat_template": conventions.chat_template} if conventions.chat_template else {}
    name = {"general.name": "Phi-3"} if _swallows_as_phi3(vocabulary) else {}
    return {PREFIX + key: value for key, value in keys.items()} | template | name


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


def _pre_tokenizer_name(spec: dict[str, Any]) -> str:
    # llama.cpp's converter also drops NFC, which changes nothing in text that is already composed.
    if any(step["type"] != "NFC" for step in flattened(spec.get("normalizer"))):
        raise _inexpressible("it normalizes text")
    patterns = tuple(pattern for step in flattened(spec.get("pre_tokenizer")) for pattern in _patterns(step))
    for name, rules in PRE_TOKENIZERS.items():
        if (rules.patterns, rules.whole_words) == (patterns, spec["model"].get("ignore_merges", False)):
            return name
    raise _inexpressible("its pre-tokenizer is none of those that GGUF has a name for")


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


def _scores_from_merges(file: Path, vocabulary: Vocabulary) -> list[float]:
    """Such a file lists its merges in the order of the scores of the pieces that they make."""
    spec = json.loads(read_text(file))
    steps = flattened(spec.get("normalizer")) + flattened(spec.get("pre_tokenizer"))
    if not all(map(_only_marks_spaces, steps)) or not spec["model"].get("byte_fallback"):
        raise _inexpressible("it normalizes text, or has no byte fallback")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(spec))))}
    return [-float(ranks[piece]) if piece in ranks else _NEVER_MERGED for piece in vocabulary.pieces]


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    return step["type"] in ("Prepend", "Metaspace") or step.get("pattern") == {"String": " "}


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
