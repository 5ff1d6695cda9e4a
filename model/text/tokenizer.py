"""The tokenizer that every verb uses."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Protocol

from jitney.model.errors import JitneyError
from jitney.model.text.chat import CHATML, Chat, ChatPrompt, Message
from jitney.model.text.detokenizer import Detokenizer, checked_id
from jitney.model.text.markers import Splitter
from jitney.model.text.piecewise import BLOCK, Offsets, Stretch, checked_text, collected, stretches
from jitney.model.text.vocabulary import Conventions, Vocabulary


class Encoder(Protocol):
    """Encodes the plain text between markers. `first` says that nothing comes before it."""

    def ids(self, text: str, first: bool) -> list[int]: ...

    def ids_and_spans(self, text: str, first: bool) -> tuple[list[int], Offsets]: ...

    def definition(self) -> bytes:
        """Everything that its results depend on."""


class Tokenizer:
    """Text to token ids and back. It never changes, so threads can share one. `load_tokenizer` makes it."""

    def __init__(self, vocabulary: Vocabulary, conventions: Conventions, encoder: Encoder) -> None:
        self._vocabulary = vocabulary
        self._conventions = conventions
        self._encoder = encoder
        self._all_markers = Splitter(vocabulary.markers)
        self._special_markers = Splitter(marker for marker in vocabulary.markers if marker.special)
        self._plain_markers = Splitter(marker for marker in vocabulary.markers if not marker.special)
        self.size = len(vocabulary.pieces)
        self.bos_id = conventions.named.get("bos")
        self.eos_id = conventions.named.get("eos")
        # What a scored text's first token is conditioned on, as in lm-eval.
        self.prefix_id = self.eos_id if self.bos_id is None else self.bos_id
        self.adds_bos = conventions.adds_bos
        self.stop_ids = conventions.stop_ids
        self.chat_template = conventions.chat_template

    @cached_property
    def digest(self) -> str:
        """SHA-256 of everything that decides the ids of a text or a chat."""
        settings = [self._vocabulary.markers, dict(self._conventions.named), self.adds_bos, self.chat_template]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + self._encoder.definition()).hexdigest()

    def format_1(self) -> "Tokenizer":
        """This tokenizer under the rules by which results of format 1 were computed, to reproduce or resume them."""
        return self

    def disagreement(self, other: "Tokenizer") -> str | None:
        """None if each id means the same in both, padding apart; otherwise a sentence on the first difference."""
        return self._vocabulary.disagreement(other._vocabulary)

    def encode(
        self,
        text: str,
        *,
        bos: bool | None = None,
        parse_special: bool = False,
        limit: int | None = None,
        most: int | None = None,
    ) -> list[int]:
        """The ids of `text`, after one BOS if `bos` (by default, if the model expects one).

        Special tokens spelled in the text stay text unless `parse_special` is set. `limit` keeps the first so many
        ids, and `most` refuses a text that has more, with `TooManyTokens`. Neither tokenizes further than it must.
        """
        parts = self._with_bos(self._parts(text, self._splitter(parse_special), True), bos)
        return collected(parts if limit is None else [list(islice(chain.from_iterable(parts), limit))], most)

    def encode_with_offsets(
        self, text: str, *, bos: bool | None = None, parse_special: bool = False, limit: int | None = None
    ) -> tuple[list[int], Offsets]:
        """The ids of `encode`, and for each its characters `start:end` in `text`.

        An added BOS has the span (0, 0). Tokens that each hold part of a character all span that character.
        """
        ids: list[int] = []
        spans: Offsets = []
        for stretch in self.encode_piecewise([text], bos=bos, parse_special=parse_special):
            ids += stretch.ids
            spans += stretch.spans
            if limit is not None and len(ids) >= limit:
                return ids[:limit], spans[:limit]
        return ids, spans

    def encode_piecewise(
        self, text: str | Iterable[str], *, bos: bool | None = None, parse_special: bool = False
    ) -> Iterator[Stretch]:
        """`encode_with_offsets` a stretch at a time, for a text that may arrive in parts, cut anywhere."""
        found = stretches(text, partial(self._window, self._splitter(parse_special), True))
        first = next(found)
        prefix = self._missing_bos(first.ids, bos)
        yield Stretch(first.text, prefix + first.ids, [(0, 0)] * len(prefix) + first.spans)
        yield from found

    def control_id(self, text: str) -> int | None:
        """The special token that is spelled so, if there is one."""
        return next((m.token for m in self._vocabulary.markers if m.special and m.text == text), None)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of `ids`. Special tokens are spelled out only if `special`; ids past `size` give nothing."""
        stream = Detokenizer(self._vocabulary, special=special)
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, after: Sequence[int] = ()) -> Detokenizer:
        """A decoder for the tokens that follow the prompt `after`."""
        return Detokenizer(self._vocabulary, after)

    def is_special(self, token: int) -> bool:
        """Whether it is a control token, which `decode` leaves out."""
        return self._vocabulary.is_special(checked_id(token))

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for: its spelling if it is special, and none if it is padding."""
        return self._vocabulary.token_bytes(checked_id(token))

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        fallback_chatml: bool = False,
        **template_variables: Any,
    ) -> str:
        """The conversation as the chat template writes it. To tokenize one, use `encode_chat`."""
        return self._chat(messages, fallback_chatml, template_variables).text(add_generation_prompt)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        fallback_chatml: bool = False,
        most: int | None = None,
        **template_variables: Any,
    ) -> ChatPrompt:
        """The ids of a conversation. Only the template can write special tokens: in a message they stay text."""
        return self._chat(messages, fallback_chatml, template_variables).prompt(add_generation_prompt, most)

    def encode_reply(
        self, messages: Sequence[Message], *, fallback_chatml: bool = False, **template_variables: Any
    ) -> tuple[list[int], int]:
        """The ids of a conversation that ends in an assistant message, and the index at which that message begins."""
        return self._chat(messages, fallback_chatml, template_variables).reply()

    def _chat(self, messages: Sequence[Message], fallback_chatml: bool, variables: Mapping[str, Any]) -> Chat:
        template = self.chat_template or (CHATML if fallback_chatml else None)
        if template is None:
            raise JitneyError("this model has no chat template: give it a plain prompt, or use an instruction model")
        spellings = {f"{name}_token": self._vocabulary.pieces[token] for name, token in self._conventions.named.items()}
        return Chat(template, messages, variables, spellings, self._special_markers, self._encode_rendered)

    def _encode_rendered(self, text: str, reveal: Callable[[str], str], most: int | None = None) -> list[int]:
        parts = (
            self._parts(reveal(text[start:end]), self._plain_markers, start == 0) if token is None else [[token]]
            for start, end, token in self._special_markers.split(text)
        )
        return collected(self._with_bos(chain.from_iterable(parts), None), most)

    def _parts(self, text: str, splitter: Splitter, first: bool) -> Iterable[list[int]]:
        """The ids, lazily. A short text needs no offsets, and is quicker without."""
        if isinstance(text, str) and len(text) > BLOCK:
            return (stretch.ids for stretch in stretches(text, partial(self._window, splitter, first)))
        ids: list[int] = []
        for start, end, token in splitter.split(checked_text(text)):
            ids += self._encoder.ids(text[start:end], first and start == 0) if token is None else [token]
        return [ids]

    def _window(self, splitter: Splitter, first: bool, text: str, at_start: bool) -> tuple[list[int], Offsets]:
        # The space that SentencePiece adds would shift every token in a run such as "aaaa", so a line break takes it.
        lead = "\n" * (self._vocabulary.space_prefix and not at_start)
        text = lead + text
        ids: list[int] = []
        spans: Offsets = []
        for start, end, token in splitter.split(text):
            if token is None:
                new_ids, new_spans = self._encoder.ids_and_spans(text[start:end], first and at_start and start == 0)
            else:
                new_ids, new_spans = [token], [(0, end - start)]
            ids += new_ids
            shift = start - len(lead)
            spans += [(shift + left, shift + right) for left, right in new_spans] if shift else new_spans
        return ids, spans

    def _with_bos(self, parts: Iterable[list[int]], bos: bool | None) -> Iterator[list[int]]:
        rest = filter(None, parts)
        first = next(rest, [])
        yield self._missing_bos(first, bos) + first
        yield from rest

    def _splitter(self, parse_special: bool) -> Splitter:
        return self._all_markers if parse_special else self._plain_markers

    def _missing_bos(self, ids: list[int], bos: bool | None) -> list[int]:
        if not (self.adds_bos if bos is None else bos):
            return []
        if self.bos_id is None:
            raise JitneyError("a BOS token was asked for, but this tokenizer defines none")
        return [] if ids[:1] == [self.bos_id] else [self.bos_id]
