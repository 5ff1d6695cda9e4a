"""The grammar of a whole chat reply: free reasoning, and then an answer under its constraint or calls of tools."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from jitney.engine.generation.grammars import Constraint
from jitney.engine.generation.schemas import enforceable
from jitney.model.errors import JitneyError
from jitney.model.text.reply_format import HARMONY, ReplyFormat
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.text.tool_calls import XML, CallSyntax, function_of, takes_text

_ANNOTATIONS = {"type", "description", "title", "default", "enum"}


def reply_constraint(form: ReplyFormat | None, answer: Constraint | None, tokenizer: Tokenizer) -> Constraint | None:
    """`answer` is what the user asks of the answer alone."""
    if form is None or not form.apart:
        return answer
    strict = any(function_of(tool).get("strict") for tool in form.tools)
    binds_calls = form.calls is not None and bool(answer or form.must_call or form.one_call or strict)
    if not (binds_calls or (answer and (form.may_reason or form.is_reasoning))):
        return answer
    return "grammar", _Lark(form, tokenizer).of_reply(answer)


class _Lark:
    def __init__(self, form: ReplyFormat, tokenizer: Tokenizer) -> None:
        self._form, self._tokenizer = form, tokenizer
        self._rules: list[str] = []

    def of_reply(self, answer: Constraint | None) -> str:
        form = self._form
        choices = [] if form.must_call else [self._answer(answer)]
        if form.calls is not None:
            choices.append(self._calls(form.calls, after_text=not (form.must_call or answer)))
        start = f"start: {self._reasoning()} ({' | '.join(choices)})"
        return "\n".join([start, *self._rules, r"TEXT: /(.|\n)*/", ""])

    def _reasoning(self) -> str:
        form = self._form
        if not (form.is_reasoning or form.may_reason):
            return ""
        rest = self._through(form.reasoning.closing) + ("" if form.reasoning == HARMONY else r" /\n{1,2}/?")
        return rest if form.is_reasoning else f"({self._literal(form.reasoning.opening)} {rest})?"

    def _answer(self, answer: Constraint | None) -> str:
        header = self._literal("<|channel|>final<|message|>") if self._form.reasoning == HARMONY else ""
        if answer is None:
            # Where nothing marks a call, an answer that began like one would be taken for one.
            unmarked = not (header or (self._form.calls and self._form.calls.opening))
            return r"/[^{\s](.|\n)*/" if unmarked else f"{header} TEXT"
        kind, text = answer
        if kind == "json_schema":
            return f"{header} {self._json(json.loads(text))}"
        body = f"/{llguidance.regex_to_lark(text)}/" if kind == "regex" else f"%lark {{\n{any_to_lark(text)}\n}}"
        return f"{header} {self._rule(body)}"

    def _calls(self, syntax: CallSyntax, after_text: bool) -> str:
        if syntax.layout is None:
            raise JitneyError(
                "this model's way of writing calls cannot be enforced, so tools go only with tool_choice auto or none, "
                "and without strict, a response_format or parallel_tool_calls set to false"
            )
        before, after = syntax.layout
        bodies = [
            f"{self._literal(before.replace('NAME', function['name']))} {self._arguments(syntax, function)}"
            for function in map(function_of, self._form.tools)
        ]
        call = self._rule(f"({' | '.join(bodies)}) {self._literal(after + syntax.closing)}")
        first = self._through(syntax.opening) if after_text and syntax.opening else self._literal(syntax.opening)
        if self._form.one_call or syntax.separator is None:
            return f"{first} {call}"
        return f"{first} {call} ({self._literal(syntax.separator + syntax.opening)} {call})*"

    def _arguments(self, syntax: CallSyntax, function: Mapping[str, Any]) -> str:
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if syntax != XML:
            # Keys that the tool does not name are of no use to it.
            return self._json({"additionalProperties": False, **schema} if "properties" in schema else schema)
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        parts = []
        for name, value in schema.get("properties", {}).items():
            opening = self._literal(f"<parameter={name}>\n")
            tag = f"({opening} {self._xml_value(function, value, definitions)})"
            parts.append(tag if name in schema.get("required", ()) else f"{tag}?")
        return " ".join(parts)

    def _xml_value(self, function: Mapping[str, Any], schema: Any, definitions: dict[str, Any]) -> str:
        """Text stands there bare, and anything else as JSON."""
        closing = "\n</parameter>\n"
        if not takes_text(schema):
            return f"{self._json(definitions | (schema if isinstance(schema, dict) else {}))} {json.dumps(closing)}"
        if function.get("strict") and (rules := sorted(schema.keys() - _ANNOTATIONS)):
            raise JitneyError(f"{rules[0]} cannot be enforced on a text in this model's way of writing calls")
        if "enum" in schema:
            return f"({' | '.join(json.dumps(f'{value}{closing}', ensure_ascii=False) for value in schema['enum'])})"
        return self._through(closing)

    def _json(self, schema: Any) -> str:
        return self._rule(f"%json {json.dumps(enforceable(schema))}")

    def _through(self, marker: str) -> str:
        """Any text up to and including the first `marker`."""
        literal = self._literal(marker)
        return f"TEXT {literal}" if literal.startswith("<[") else self._rule(f"TEXT {literal}", "[lazy]")

    def _literal(self, text: str) -> str:
        parts, done = [], 0
        for token, (start, end) in zip(
            *self._tokenizer.encode_with_offsets(text, bos=False, parse_special=True), strict=True
        ):
            if self._tokenizer.is_special(token):
                parts += [json.dumps(text[done:start], ensure_ascii=False), f"<[{token}]>"]
                done = end
        return " ".join(part for part in [*parts, json.dumps(text[done:], ensure_ascii=False)] if part != '""')

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
