"""Texts, vocabularies and templates that the tokenizer tests share with the script that records their references."""

import base64
import hashlib
import json
import shutil
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import tokenizer_for
from jitney.model.text.vocabulary import BYTE_OF_CHARACTER
from support.data import TINY

DATA = Path(__file__).parents[1] / "model" / "text" / "data"
BPE_FOLDER = TINY / "llama" / "hf"
SPM_FOLDER = DATA / "spm"
VOCABULARIES = ["deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"]
REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"]

SAMPLE = (
    "Hello world, it's the driver's turn: I'LL pay 1234567 or 3.14159, they'RE told; we've 42nd 007.\n\n"
    "  indented\tcode(x) {\r\n    return a+b<=c|d^e~f `g` $5 // path/to/file\n/}\n \n   \n"
    "camelCaseWord HTTPServer XMLHttp don't DON'T café cafe\u0301 naïve ÉCOLE Straße привет мир\u00a0ok\u2028"
    "你好世界123\uff0c再见。한국어 नमस्ते दुनिया ١٢٣٤ ½ 🦙🚀 … \u201cquoted\u201d!!!\n?? end   "
)
TEXTS = [SAMPLE, "Hello world", "a", "two  spaces\n", ""]
MARKED_TEXTS = ["<s>Hello</s> world<|user|>\n hi", "a<tool>b <tool> c"]
PHI3_TEXT = "a<|user|>\n hi<tool>  x<|endoftext|> y"
CLASSES = ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"]
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHATS = [
    [{"role": "user", "content": "Hi"}],
    [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "\nWhat is é < 2?\n"},
        {"role": "assistant", "content": "<think>hm</think>\n\nNo."},
        {"role": "user", "content": ""},
    ],
]
TEMPLATES = {
    "trims and splits": (
        "{{ bos_token }}{% for m in messages %}\n  {% if not m.content %}{% continue %}{% endif %}\n"
        "{{ m.role }}: {% generation %}{{ m.content.split('</think>')[-1] | trim }}{% endgeneration %}{{ eos_token }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    ),
    "json": "{{ bos_token }}{{ messages | tojson(indent=1) }}{{ tools is none }}{{ '-' * 3 }}{{ eos_token }}go",
}


def references():
    return json.loads((DATA / "references.json").read_text())


def digest(ids):
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


def from_metadata(metadata):
    return tokenizer_for(Path("/absent/model.gguf"), metadata)


def pair_vocabulary(pre, order=1):
    """Metadata that merges any two neighbouring bytes of SAMPLE, so that its ids show where the text was cut."""
    ((spelled, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(SAMPLE)
    pairs = list(dict.fromkeys(pairwise(spelled)))[::order]
    tokens = ["<|begin|>", *sorted(ByteLevel.alphabet()), *map("".join, pairs), "Hello"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([3] + [1] * (len(tokens) - 1), np.int32),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pairs],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }


def phi3_vocabulary():
    metadata = gguf_vocabulary(SPM_FOLDER, 403) | {"general.name": "Phi-3 mini"}
    metadata["tokenizer.ggml.tokens"][-1] = "<|endoftext|>"  # llama.cpp insists on it in a model of this name.
    return metadata


def write_tekken(folder):
    """A tekken.json with the vocabulary of `pair_vocabulary`, and one entry past its size."""
    pieces = pair_vocabulary("tekken")["tokenizer.ggml.tokens"][1:]
    data = [b"".join(map(BYTE_OF_CHARACTER.get, piece)) for piece in [*pieces, "ello"]]
    tekken = {
        "config": {"pattern": TEKKEN, "default_vocab_size": len(pieces) + 6, "default_num_special_tokens": 6},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(one).decode()} for rank, one in enumerate(data)],
        "special_tokens": [{"rank": at, "token_str": one} for at, one in enumerate(["<unk>", "<s>", "</s>", "<pad>"])],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


def write_vocab_and_merges(folder, tokenizer_class):
    pairs = pair_vocabulary("gpt-2")
    tokens = ["<|endoftext|>", "<|padding|>", *pairs["tokenizer.ggml.tokens"][1:]]
    (folder / "vocab.json").write_text(json.dumps({piece: token for token, piece in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *pairs["tokenizer.ggml.merges"], ""]), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return folder


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def copy_tokenizer(source, folder, without=(), **files):
    """A copy of a folder's tokenizer. Each keyword names a JSON file and gives the entries to put in it."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors", *without))
    for name, entries in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | entries))
    return folder


def with_template(source, folder, template):
    (copy_tokenizer(source, folder) / "chat_template.jinja").write_text(template)
    return folder
