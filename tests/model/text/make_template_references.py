"""Writes data/templates.json: digests of what transformers renders with each real template, or null if it fails.

PYTHONPATH=tests python tests/model/text/make_template_references.py
"""

import json
from datetime import date
from types import SimpleNamespace

from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from support import templates, text


def rendered(tokenizer, name, messages, arguments):
    try:
        found = tokenizer.apply_chat_template(
            messages,
            chat_template=templates.source(name),
            add_generation_prompt=True,
            tokenize=False,
            **arguments,
        )
    except Exception:  # a template refuses a conversation in any way it likes
        return None
    return text.digest(found)


if __name__ == "__main__":
    chat_template_utils.datetime = SimpleNamespace(now=lambda: date(2025, 1, 2))
    tokenizer = AutoTokenizer.from_pretrained(text.BPE_FOLDER, bos_token="<s>", eos_token="</s>")
    found = {name: [rendered(tokenizer, name, *chat) for chat in templates.CONVERSATIONS] for name in templates.NAMES}
    (text.DATA / "templates.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
