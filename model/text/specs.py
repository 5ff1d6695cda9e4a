"""A tokenizer.json, from that file or from the older and other files that describe the same kind of tokenizer."""

import base64
import json
from pathlib import Path
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.files.hf_folder import read_json
from jitney.model.text.pretokenizers import GPT2, PRE_TOKENIZERS
from jitney.model.text.settings import FolderSettings, read_text
from jitney.model.text.vocabulary import BYTE_OF_CHARACTER

_END = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END)
_QWEN_TOKENS = {"bos_token": None, "eos_token": _END, "unk_token": _END, "pad_token": _END}
# vocab.json and merges.txt do not say how text is split; transformers knows that by the tokenizer's class.
# For each: the pattern, whether text is composed (NFC) first, and the special tokens unless the folder names others.
_CLASSES: dict[str, tuple[str, bool, dict[str, Any]]] = {
    "GPT2Tokenizer": (GPT2, False, _GPT2_TOKENS),
    "GPTNeoXTokenizer": (GPT2, True, _GPT2_TOKENS | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": (PRE_TOKENIZERS["qwen2"].patterns[0], True, _QWEN_TOKENS),
}
_CLASS_OF_MODEL = {"gpt2": "GPT2Tokenizer", "gpt_neox": "GPTNeoXTokenizer"}
_CLASS_OF_MODEL |= dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer")
_TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
_MOST_SPECIAL_TOKENS = 100_000


def read_spec(file: Path, settings: FolderSettings) -> str:
    """The text of the tokenizer.json. `settings` learns the special tokens that another kind of file implies."""
    build = {"vocab.json": _from_vocab_and_merges, "tekken.json": _from_tekken}.get(file.name)
    try:
        return read_text(file) if build is None else json.dumps(build(file, settings))
    except JitneyError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise JitneyError(f"{file} is not a valid tokenizer: {error!r}") from error


def _from_vocab_and_merges(file: Path, settings: FolderSettings) -> dict[str, Any]:
    name = settings.tokenizer_class() or _CLASS_OF_MODEL.get(settings.model_type(), "")
    if name not in _CLASSES:
        raise JitneyError(
            f"{file} does not say how text is split, and the tokenizer_class ({name or 'not given'}) is none of "
            f"{', '.join(_CLASSES)}. Add the model's tokenizer.json, or pass --tokenizer"
        )
    pattern, composes, tokens = _CLASSES[name]
    settings.assume(tokens)
    lines = read_text(file.with_name("merges.txt")).split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    if pattern == GPT2:
        steps = [_byte_level(settings.flag("add_prefix_space", False), True)]
    else:
        steps = [_split(pattern), _byte_level(settings.flag("add_prefix_space", False), False)]
    return _spec(read_json(file), merges, steps) | {"normalizer": {"type": "NFC"} if composes else None}


def _from_tekken(file: Path, settings: FolderSettings) -> dict[str, Any]:
    """Mistral's own format: special tokens, then byte strings in the order in which they are merged."""
    tekken = read_json(file)
    config = tekken["config"]
    if not tekken.get("special_tokens"):
        raise JitneyError(f"{file} does not list its special tokens. Add the model's tokenizer.json")
    named = {entry["rank"]: entry["token_str"] for entry in tekken["special_tokens"]}
    count = config.get("default_num_special_tokens", len(named))
    if count > _MOST_SPECIAL_TOKENS:
        raise JitneyError(f"{file} claims {count:,} special tokens; the limit is {_MOST_SPECIAL_TOKENS:,}")
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
    alphabet = {byte[0]: character for character, byte in BYTE_OF_CHARACTER.items()}
    used = tekken["vocab"][: config["default_vocab_size"] - count]
    pieces = [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(alphabet) for entry in used]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    merges = []
    for piece in pieces:
        halves = [
            (piece[:at], piece[at:]) for at in range(1, len(piece)) if piece[:at] in ranks and piece[at:] in ranks
        ]
        merges += sorted(halves, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))
    settings.assume(_TEKKEN_TOKENS | {"add_bos_token": True, "additional_special_tokens": special})
    ids = {piece: token for token, piece in enumerate([*special, *pieces])}
    return _spec(ids, merges, [_split(config["pattern"]), _byte_level(False, False)], whole_words=True)


def _spec(ids: Any, merges: list[Any], steps: list[dict[str, Any]], whole_words: bool = False) -> dict[str, Any]:
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": whole_words},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _byte_level(False, False),
    }


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(space: bool, splits: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": False, "use_regex": splits}
