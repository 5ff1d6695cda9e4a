"""The pre-tokenizers that a GGUF file names in `tokenizer.ggml.pre`, with the patterns that llama.cpp gives them.

For `tekken` and `gpt-4o` llama.cpp only approximates the classes of upper and lower case. These are the models' own.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Applied in order: each cuts up the pieces that the ones before it left.
    whole_words: bool = False  # A piece that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False


CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{CONTRACTION}|{_LEAD}\p{{L}}+|{DIGIT}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{CONTRACTION}|{_LEAD}\p{{L}}+|{DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{CONTRACTION}?"
    rf"|{DIGIT}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
# llama.cpp does not match wide spaces, such as U+3000, through these two sets of ranges.
CJK_RANGES = "\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff"
CJK = rf"[{CJK_RANGES}&&\S]+"
DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V3 = (
    f"{DIGIT}{{1,3}}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

_FAMILIES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling", "exaone4"): PreTokenizer((GPT2,)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"): PreTokenizer((_LLAMA3,), True, True),
    ("dbrx", "smaug-bpe"): PreTokenizer((_LLAMA3,)),  # OLMo 2 and 3, Granite 4, Phi-4, and many files of Llama 3.1
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): PreTokenizer((_QWEN2,)),
    ("qwen35",): PreTokenizer((_QWEN35,)),
    ("smollm", "starcoder", "refact", "command-r"): PreTokenizer((DIGIT, GPT2)),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    ("deepseek-llm",): PreTokenizer(
        (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", DEEPSEEK_PUNCTUATION, r"\s+\z", CJK, r"\p{N}+")
    ),
    ("deepseek-v3",): PreTokenizer(_DEEPSEEK_V3),
    ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), True, True),
    ("gpt-4o", "llama4"): PreTokenizer((_GPT4O,)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names}


def format_1_rules(name: str) -> PreTokenizer:
    """As results of format 1 split text: with llama.cpp's approximations, which cut words at combining marks."""
    rules = PRE_TOKENIZERS["llama-bpe" if name == "pixtral" else name]
    upper, lower = r"(?:(?=\p{L})[^a-z])", r"(?:(?=\p{L})[^A-Z])"
    return rules._replace(patterns=tuple(one.replace(_UPPER, upper).replace(_LOWER, lower) for one in rules.patterns))
