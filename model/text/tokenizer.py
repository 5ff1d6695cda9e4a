"""The tokenizer that every verb uses."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol

from jitney.model.errors import JitneyError
from jitney.model.text.chat import CHATML, Chat, ChatPrompt, Notices, checked_arguments, shared_length
from jitney.model.text.detokenizer import Detokenizer, checked_id
from jitney.model.text.markers import Splitter
from jitney.model.text.messages import Message, as_json, checked_messages, has_null_parameter, normalized
from jitney.model.text.piecewise import BLOCK, Offsets, Stretch, checked_text, collected, stretches
from jitney.model.text.reply_format import THINK, ReplyFormat
from jitney.model.text.reply_reader import ReplyReader
from jitney.model.text.scored_reply import format_1_reply, scored_reply
from jitney.model.text.vocabulary import Conventions, Vocabulary


class Encoder(Protocol):
    """Encodes the plain text between markers. `first` says that nothing comes before it."""

    def ids(self, text: str, first: bool) -> list[int]: ...

    def ids_and_spans(self, text: str, first: bool) -> tuple[list[int], Offsets]: ...

    def definition(self) -> bytes:
        """Everything that its results depend on."""


class Tokenizer:
    """Text to token ids and back. It never changes, so threads can share one. `load_tokenizer` makes it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        conventions: Conventions,
        encoder: Encoder,
        format_1_encoder: Callable[[], Encoder] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._conventions = conventions
        self._encoder, self._format_1_encoder = encoder, format_1_encoder
        # Goes before text that continues other text, to take the space that SentencePiece would put there.
        self._lead = "\n" * vocabulary.space_prefix
        self._chat_notices = Notices()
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
        self.chat_template = conventions.chat_templates.get("default")
        self.notices = conventions.notices

    @cached_property
    def digest(self) -> str:
        """SHA-256 of everything that decides the ids of a text or a chat."""
        markers = [marker if marker.single_word else marker[:-1] for marker in self._vocabulary.markers]
        settings = [markers, dict(self._conventions.named), self.adds_bos, self.chat_template]
        # Left out where there are none, so that most tokenizers keep the digest that older receipts have.
        if any(more := (self._conventions.further_spellings(), self._conventions.chat_templates.get("tool_use"))):
            settings.append(more)
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + self._encoder.definition()).hexdigest()

    def format_1(self) -> "Tokenizer":
        """This tokenizer under the rules by which results of format 1 were computed, to reproduce or resume them."""
        then = self._conventions.format_1 or self._conventions
        spellings = {f"{name}_token": self._vocabulary.pieces[token] for name, token in then.named.items()}
        templates = {"default": self.chat_template} if self.chat_template else {}
        markers = [marker._replace(single_word=False) for marker in self._vocabulary.markers]
        return _Format1Tokenizer(
            replace(self._vocabulary, markers=markers),
            replace(then, chat_templates=templates, spellings=spellings),
            self._format_1_encoder() if self._format_1_encoder else self._encoder,
        )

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
        return collected(self._with_bos(self._parts(text, self._splitter(parse_special), True), bos), most, limit)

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

    def reader(self, prompt: ChatPrompt) -> ReplyReader:
        """A decoder for the answer to `prompt`. It keeps reasoning and calls of tools apart if the prompt says so."""
        if prompt.reply is None or not prompt.reply.apart:
            return ReplyReader(self.stream(prompt.tokens), None, ())
        controls = (marker for marker in self._vocabulary.markers if marker.special)
        return ReplyReader(self.stream(prompt.tokens), prompt.reply, controls)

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
        chat = self._chat(messages, fallback_chatml, template_variables)
        return chat.reveal(self._rendered(chat, add_generation_prompt))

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
        chat = self._chat(messages, fallback_chatml, template_variables)
        text = self._rendered(chat, add_generation_prompt)
        tokens = self._encode_rendered(chat, text, most)
        if not add_generation_prompt:
            return ChatPrompt(tokens, len(tokens))
        history = self._encode_rendered(chat, chat.render(chat.messages, False))
        reply = ReplyFormat.after(text, chat.template, template_variables.get("tools"), self._has_think_token)
        return ChatPrompt(tokens, shared_length(history, tokens), reply)

    def encode_reply(
        self,
        messages: Sequence[Message],
        *,
        fallback_chatml: bool = False,
        limit: int | None = None,
        most: int | None = None,
        **template_variables: Any,
    ) -> tuple[list[int], int]:
        """The ids for scoring a conversation's last message, the assistant's, and the index at which that begins.

        They are the prompt that generation would see, then the message's content and the marker that closes it.
        `limit` keeps only so many ids of the reply, and `most` is as for `encode`.
        """
        chat = self._chat(messages, fallback_chatml, template_variables)
        reply = scored_reply(chat, self.stop_ids)
        notices = *chat.omissions(chat.messages[:-1], True), chat.misquoting(reply.context + reply.text), reply.notice
        for notice in filter(None, notices):
            self._chat_notices.give(notice)
        context = self._encode_rendered(chat, reply.context, limit=None if most is None else most + 1)
        end = None if limit is None else len(context) + limit
        tokens = self._encode_rendered(chat, reply.context + reply.text, most, end)
        if tokens[: len(context)] != context:
            # A token spans the join, but a model can only continue the ids that it is given.
            lead = len(self._encode_rendered(chat, self._lead, bos=False))
            apart = self._encode_rendered(chat, self._lead + reply.text, None, limit and lead + limit, bos=False)
            tokens = context + apart[lead:]
        return tokens, len(context)

    def template_for(self, tools: Sequence[Any] | None = None, *, fallback_chatml: bool = False) -> str:
        """The chat template that serves a conversation with these tools."""
        templates = self._conventions.chat_templates
        template = templates.get("tool_use") if tools is not None else None
        template = template or self.chat_template or (CHATML if fallback_chatml else None)
        if template is None and templates:
            raise JitneyError(f"this model has no default chat template, only {', '.join(map(repr, templates))}")
        if template is None:
            raise JitneyError("this model has no chat template: give it a plain prompt, or use an instruction model")
        return template

    def _chat(self, messages: Sequence[Message], fallback_chatml: bool, variables: Mapping[str, Any]) -> Chat:
        template = self.template_for(variables.get("tools"), fallback_chatml=fallback_chatml)
        try:
            messages, variables = as_json([messages, variables], has_null_parameter(as_json(variables.get("tools"))))
            given = self._for_template(messages), checked_arguments(variables)
            return Chat(template, *given, self._conventions.spellings, self._special_markers)
        except RecursionError:
            raise JitneyError("the conversation's messages or tools are nested too deeply") from None

    @cached_property
    def _has_think_token(self) -> bool:
        return THINK.opening in self._vocabulary.pieces

    @cached_property
    def _integers(self) -> list[int]:
        """A list that repeats these objects takes a fifth of the memory of one that has new ones."""
        return list(range(self.size))

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        return list(map(normalized, checked_messages(messages)))

    def _rendered(self, chat: Chat, add_generation_prompt: bool) -> str:
        text = chat.render(chat.messages, add_generation_prompt)
        for notice in filter(None, (*chat.omissions(chat.messages, add_generation_prompt), chat.misquoting(text))):
            self._chat_notices.give(notice)
        return text

    def _encode_rendered(
        self, chat: Chat, text: str, most: int | None = None, limit: int | None = None, bos: bool | None = None
    ) -> list[int]:
        parts = (
            self._parts(chat.reveal(text[start:end]), self._plain_markers, start == 0) if token is None else [[token]]
            for start, end, token in self._special_markers.split(text)
        )
        return collected(self._with_bos(chain.from_iterable(parts), bos), most, limit)

    def _parts(self, text: str, splitter: Splitter, first: bool) -> Iterable[list[int]]:
        """The ids, lazily. A short text needs no offsets, and is quicker without."""
        if isinstance(text, str) and len(text) > BLOCK:
            found = stretches(text, partial(self._window, splitter, first))
            return ([*map(self._integers.__getitem__, stretch.ids)] for stretch in found)
        ids: list[int] = []
        for start, end, token in splitter.split(checked_text(text)):
            ids += self._encoder.ids(text[start:end], first and start == 0) if token is None else [token]
        return [ids]

    def _window(self, splitter: Splitter, first: bool, text: str, at_start: bool) -> tuple[list[int], Offsets]:
        lead = "" if at_start else self._lead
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


class _Format1Tokenizer(Tokenizer):
    def encode_reply(
        self,
        messages: Sequence[Message],
        *,
        fallback_chatml: bool = False,
        limit: int | None = None,
        most: int | None = None,
        **template_variables: Any,
    ) -> tuple[list[int], int]:
        chat = self._chat(messages, fallback_chatml, template_variables)
        return format_1_reply(chat, partial(self._encode_rendered, chat, most=most))

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        return checked_messages(messages)
