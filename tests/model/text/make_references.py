"""Writes data/: a small SentencePiece folder, and the ids that llama.cpp and transformers give the tests' inputs.

PYTHONPATH=tests JITNEY_TEST_DATA=FOLDER python tests/model/text/make_references.py path/to/llama-tokenize
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.integrations.mistral.tokenizer import MistralConverter

from jitney.model.files.locate import locate
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.pretokenizers import PRE_TOKENIZERS
from support import text

PUBLIC = Path(os.environ["JITNEY_TEST_DATA"])
WIKI = (PUBLIC / "wiki.test.raw").read_bytes().decode()


def llama_tokenize(model, content, *flags):
    command = [sys.argv[1], "-m", model, "--stdin", "--ids", "--no-escape", "--log-disable", *flags]
    return json.loads(subprocess.run(command, input=content.encode(), capture_output=True, check=True).stdout)


def make_spm_folder(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text.SAMPLE[:230], *["Hello world, hello the other world"] * 5]),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    for stale in folder.glob("*.json"):
        stale.unlink()
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)


def from_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return {
        "texts": [tokenizer.encode(content) for content in text.TEXTS],
        "marked": [tokenizer.encode(content, add_special_tokens=False) for content in text.MARKED_TEXTS],
        "chats": {
            name: [
                tokenizer.apply_chat_template(chat, chat_template=source, add_generation_prompt=True, return_dict=False)
                for chat in text.CHATS
            ]
            for name, source in text.TEMPLATES.items()
        },
    }


def from_llama_cpp(scratch):
    def tokenize(metadata, contents):
        return [llama_tokenize(text.write_vocabulary(scratch, metadata), content) for content in contents]

    return {
        "wiki": {
            name: text.digest(llama_tokenize(PUBLIC / "vocab" / f"ggml-vocab-{name}.gguf", WIKI, "--no-parse-special"))
            for name in text.VOCABULARIES
        },
        "pre": {
            pre: [text.digest(*tokenize(text.pair_vocabulary(pre, order), [text.SAMPLE])) for order in (1, -1)]
            for pre in PRE_TOKENIZERS
        },
        "exported bpe": tokenize(gguf_vocabulary(text.BPE_FOLDER, 400), text.TEXTS),
        "exported spm": tokenize(gguf_vocabulary(text.SPM_FOLDER, 416), text.TEXTS + text.MARKED_TEXTS),
        "phi-3": tokenize(text.phi3_vocabulary(), [text.PHI3_TEXT]),
    }


def from_other_files(scratch):
    found = {}
    for name in text.CLASSES:
        (scratch / name).mkdir()
        tokenizer = AutoTokenizer.from_pretrained(text.write_vocab_and_merges(scratch / name, name))
        found[name] = [text.digest(tokenizer.encode(text.SAMPLE)), tokenizer.bos_token_id, tokenizer.eos_token_id]
    tekken = MistralConverter(str(text.write_tekken(scratch) / "tekken.json")).converted()
    return found | {"tekken": text.digest(tekken.encode(text.SAMPLE, add_special_tokens=False).ids)}


def from_real_model(folder, scratch):
    # This class uses tokenizer.json as written. AutoTokenizer in transformers 5 drops SmolLM2's split at digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    exported = text.write_vocabulary(scratch, gguf_vocabulary(folder, len(tokenizer)))
    chats = text.CHATS if tokenizer.chat_template else []
    return {
        "wiki": text.digest(tokenizer.encode(WIKI)),
        "wiki in llama.cpp": text.digest(llama_tokenize(exported, WIKI, "--no-parse-special")),
        "chats": [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats],
    }


if __name__ == "__main__":
    make_spm_folder(text.SPM_FOLDER)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary) / "vocabulary.gguf"
        results = {
            "other files": from_other_files(Path(temporary)),
            "real": {name: from_real_model(locate(name), scratch) for name in text.REAL_MODELS},
            "llama.cpp": from_llama_cpp(scratch),
            "transformers": {"bpe": from_transformers(text.BPE_FOLDER), "spm": from_transformers(text.SPM_FOLDER)},
        }
    (text.DATA / "references.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")
