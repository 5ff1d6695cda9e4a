"""The tokenizer's settings in a Hugging Face folder, as transformers 4 and 5 write them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitney.model.errors import JitneyError
from jitney.model.files.hf_folder import read_json
from jitney.model.files.locate import MORE_TEMPLATES
from jitney.model.text.vocabulary import Conventions, Vocabulary, spelled_endings

_NAMES = ("bos", "eos", "unk", "pad")
_NOT_APPLIED = ("auto_map", "do_lower_case", "fix_mistral_regex", "sp_model_kwargs", "split_special_tokens")
# Of generation_config.json: keys that say nothing about how tokens are chosen, and values that change nothing.
_NOT_SAMPLING = re.compile(
    r"_.*|.*_version|(bos|eos|pad)_token_id|output_.*|return_.*|.*cache.*|.*compile.*|max_length"
)
_NEUTRAL: dict[str, Any] = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "length_penalty": 1, "num_beams": 1}


class AddedToken(NamedTuple):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class FolderSettings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = self._json("tokenizer_config.json")
        # Once the configuration lists the added tokens, transformers no longer reads the two older files.
        self.lists_added_tokens = "added_tokens_decoder" in self._config
        if not self.lists_added_tokens:
            self._config |= self._json("special_tokens_map.json")

    def assume(self, defaults: dict[str, Any]) -> None:
        self._config = defaults | self._config

    def tokenizer_class(self) -> str:
        return str(self._config.get("tokenizer_class") or "").removesuffix("Fast")

    def model_type(self) -> str:
        return str(self._json("config.json").get("model_type"))

    def flag(self, key: str, default: bool) -> bool:
        value = self._config.get(key)
        if not isinstance(value, bool | None):
            raise JitneyError(f"{key} in tokenizer_config.json must be true or false, got {value!r}")
        return default if value is None else value

    def added_tokens(self) -> dict[int, AddedToken]:
        try:
            if not self.lists_added_tokens:
                added = {int(token): AddedToken(text) for text, token in self._json("added_tokens.json").items()}
            else:
                added = {
                    int(token): AddedToken(entry["content"], *(bool(entry.get(key)) for key in AddedToken._fields[1:]))
                    for token, entry in self._config["added_tokens_decoder"].items()
                }
            for entry in added.values():
                entry.content.encode()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise JitneyError(f"the list of added tokens in {self._folder} is malformed") from error
        return added

    def special_spellings(self) -> set[str]:
        entries = [self._config.get(f"{name}_token") for name in _NAMES]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = self._config.get(key)
            entries += extra.values() if isinstance(extra, dict) else _as_list(extra)
        return {spelling for entry in entries if (spelling := _spelling(entry))}

    def conventions(
        self, vocabulary: Vocabulary, usual: dict[str, int], adds_bos: bool, notices: Sequence[str] = ()
    ) -> Conventions:
        """`usual` and `adds_bos` are what the tokenizer's own file says; the configuration overrides them."""
        model, generation = self._json("config.json"), self._json("generation_config.json")
        configs = [generation, model, model.get("text_config")]
        size = len(vocabulary.pieces)
        named = {}
        for name in _NAMES:
            if f"{name}_token" in self._config:
                candidates = self._spelled_id(name, vocabulary)
            else:
                candidates = _as_list(usual.get(name)) + _configured_ids(configs, name, size)
            if candidates:
                named[name] = candidates[0]
        endings = [token for token in spelled_endings(vocabulary.pieces).values() if vocabulary.is_special(token)]
        # config.json often keeps the EOS of an earlier model, so it counts only where generation_config.json is silent.
        endings += _configured_ids([generation], "eos", size) or _configured_ids(configs, "eos", size)
        return Conventions(
            named,
            self.flag("add_bos_token", adds_bos) and "bos" in named,
            frozenset(_as_list(named.get("eos")) + endings),
            self._templates(),
            self._spellings() | {f"{name}_token": vocabulary.pieces[token] for name, token in named.items()},
            (*notices, *self._unapplied(vocabulary, generation)),
        )

    def _spellings(self) -> dict[str, str]:
        """Every `NAME_token` that the configuration has, a model's own included."""
        entries = dict(self._config)
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            entries |= entries[key] if isinstance(entries.get(key), dict) else {}
        named = {
            key: entry for key, entry in entries.items() if key.endswith("_token") and isinstance(entry, str | dict)
        }
        return {key: spelling for key, entry in named.items() if (spelling := _spelling(entry))}

    def _unapplied(self, vocabulary: Vocabulary, generation: dict[str, Any]) -> Iterator[str]:
        if self.flag("add_eos_token", False):
            yield "tokenizer_config.json's add_eos_token is not applied: EOS is never added to a text"
        for key in _NOT_APPLIED:
            if self._config.get(key):
                yield f"tokenizer_config.json's {key} is not applied: text is encoded as the tokenizer's own file says"
        if absent := sorted({*self.special_spellings(), *self._spellings().values()}.difference(vocabulary.pieces)):
            yield f"these special tokens are not in the vocabulary, and stay text: {', '.join(map(repr, absent[:8]))}"
        sampling = [
            f"{key}={value!r:.40}"
            for key, value in generation.items()
            if value and value != _NEUTRAL.get(key) and not _NOT_SAMPLING.fullmatch(key)
        ]
        if sampling:
            yield f"generation follows Jitney's settings, not generation_config.json's {', '.join(sampling[:12])}"

    def _spelled_id(self, name: str, vocabulary: Vocabulary) -> list[int]:
        spelling = _spelling(self._config[f"{name}_token"])
        if spelling in vocabulary.pieces:
            return [vocabulary.pieces.index(spelling)]
        if spelling and name in ("bos", "eos"):
            raise JitneyError(f"the {name}_token {spelling!r} named in {self._folder} is not in the vocabulary")
        return []

    def _templates(self) -> dict[str, str]:
        files = {file.stem: file for file in (self._folder / MORE_TEMPLATES).glob("*.jinja")}
        if (self._folder / "chat_template.jinja").is_file():
            files["default"] = self._folder / "chat_template.jinja"
        templates: Any = {name: read_text(file) for name, file in files.items()}
        if not templates:
            templates = self._config.get("chat_template") or self._json("chat_template.json").get("chat_template")
        if isinstance(templates, list):
            templates = {str(one.get("name")): one.get("template") for one in templates if isinstance(one, dict)}
        elif not isinstance(templates, dict):
            templates = {"default": templates}
        if not all(isinstance(template, str | None) for template in templates.values()):
            raise JitneyError(f"the chat_template in {self._folder} is not text")
        return {name: template for name, template in templates.items() if template}

    def _json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json(path) if path.is_file() else {}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise JitneyError(f"cannot read {path}: {error}") from error


def _spelling(entry: Any) -> str | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    if not isinstance(spelling, str | None):
        raise JitneyError(f"a special token in the tokenizer's configuration is not text: {entry!r}")
    return spelling


def _configured_ids(configs: list[Any], name: str, size: int) -> list[int]:
    """Ids outside the vocabulary are passed over: transformers saves a class's defaults whether they fit or not."""
    values = [config.get(f"{name}_token_id") for config in configs if isinstance(config, dict)]
    return [token for value in values for token in _as_list(value) if type(token) is int and 0 <= token < size]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
