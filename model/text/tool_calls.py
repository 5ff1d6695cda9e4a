"""The ways in which chat models write a call of a tool."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Tools = Sequence[Mapping[str, Any]]  # as OpenAI's API describes them


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallSyntax(NamedTuple):
    """Calls stand between `opening` and `closing`. Without those, they begin or end where the answer does."""

    opening: str
    closing: str
    parse: Callable[[str, Tools], Iterator[tuple[Any, Any]]]
    inner_markers: tuple[str, ...] = ()
    # What stands before and after the arguments of the tool NAME, if a grammar can say how those are written.
    layout: tuple[str, str] | None = None
    separator: str | None = None  # between two calls, if there can be several

    def calls(self, text: str, tools: Tools) -> list[ToolCall]:
        """Nothing unless the whole text is well-formed calls."""
        try:
            found = list(self.parse(text.strip(), tools))
            json.dumps(found, allow_nan=False)
        except (ValueError, KeyError, TypeError, SyntaxError, RecursionError):
            return []
        valid = all(isinstance(name, str) and name and isinstance(arguments, dict) for name, arguments in found)
        return [ToolCall(*call) for call in found] if valid else []


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool.get("function", tool)


def _json_objects(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """`{"name": "f", "arguments": {...}}`, once, several times or in a list."""
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        for call in value if isinstance(value, list) else [value]:
            arguments = call["parameters" if "parameters" in call else "arguments"]
            yield call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments
        text = text[end:].lstrip("; \n")


def _named_json(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """`f[ARGS]{...}`"""
    for call in text.split("[TOOL_CALLS]"):
        name, arguments = call.split("[ARGS]", 1)
        yield name.partition("[CALL_ID]")[0].strip(), json.loads(arguments)


def _addressed_json(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """`to=functions.f<|message|>{...}`, with anything else in the header."""
    header, arguments = text.split("<|message|>", 1)
    yield _matched(r".*?to=(?:functions\.)?([^\s<]+).*", header)[1], json.loads(arguments)


def _xml(text: str, tools: Tools) -> Iterator[tuple[Any, Any]]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the tool's schema tells the text 1 from the number."""
    name, body = _matched(r"<function=([^>\n]+)>(.*)</function>", text).groups()
    schemas = (function.get("parameters") for function in map(function_of, tools) if function.get("name") == name)
    properties = (next(schemas, None) or {}).get("properties") or {}  # Arrow gives null for what a tool leaves out.
    pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
    yield name, {key: _typed(value, properties.get(key)) for key, value in pairs}


def takes_text(schema: Any) -> bool:
    """Whether a parameter's JSON Schema has strings among its values."""
    if not isinstance(schema, Mapping):
        return False
    kinds = schema.get("type") if isinstance(schema.get("type"), list) else [schema.get("type")]
    named = any(isinstance(value, str) for value in schema.get("enum") or ())
    return "string" in kinds or named or any(map(takes_text, schema.get("anyOf") or ()))  # type: ignore[operator]


def _typed(text: str, schema: Any) -> Any:
    try:
        return text if takes_text(schema) else _literal(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, SyntaxError):
        return text


def _bare_keys(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """`call:f{x:<|"|>text<|"|>}`"""
    name, body = _matched(r"call:([^{]+)(\{.*)", text).groups()
    parts = body.split('<|"|>')
    parts[0::2] = [re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', part) for part in parts[0::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    yield name, json.loads("".join(parts))


def _python(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """`f(x=1)`, on lines of their own or in a list."""
    for statement in ast.parse(text).body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("not a call with keywords")
            yield ast.unparse(call.func), {keyword.arg: _literal(keyword.value) for keyword in call.keywords}


def _literal(node: ast.expr) -> Any:
    """A value in Python's spelling or JSON's. Nothing is run."""
    match node:
        case ast.Name(id="true" | "false" | "null"):
            return json.loads(node.id)
        case ast.List():
            return list(map(_literal, node.elts))
        case ast.Dict():
            return {
                ast.literal_eval(key or node): _literal(item) for key, item in zip(node.keys, node.values, strict=True)
            }
    return ast.literal_eval(node)


def _matched(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text, re.DOTALL):
        return found
    raise ValueError("not a call")


HARMONY_CALL = CallSyntax(
    "",
    "",
    _addressed_json,
    ("<|message|>", "<|channel|>", "<|constrain|>"),
    ("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
)
XML = CallSyntax("<tool_call>", "</tool_call>", _xml, (), ("\n<function=NAME>\n", "</function>\n"), "\n")
_HERMES = CallSyntax(
    "<tool_call>", "</tool_call>", _json_objects, (), ('\n{"name": "NAME", "arguments": ', "}\n"), "\n"
)
_LLAMA_3 = CallSyntax("", "", _json_objects, (), ('{"name": "NAME", "parameters": ', "}"))
_MISTRAL = CallSyntax("[TOOL_CALLS]", "", _named_json, ("[ARGS]", "[CALL_ID]"), ("NAME[ARGS]", ""), "")
_MISTRAL_LIST = CallSyntax("[TOOL_CALLS]", "", _json_objects, (), ('[{"name": "NAME", "arguments": ', "}]"))
# The first whose signs are all in the template.
_BY_SIGNS = {
    ("<|channel|>final",): HARMONY_CALL,
    ("<tool_call>", "<parameter="): XML,
    ("<arg_key>",): None,  # GLM has the same tags as Hermes
    ("<tool_call>",): _HERMES,
    ("<|start_header_id|>", '"parameters"'): _LLAMA_3,
    ("[TOOL_CALLS]", "[ARGS]"): _MISTRAL,
    ("[TOOL_CALLS]",): _MISTRAL_LIST,
    ("<|tool_call>",): CallSyntax("<|tool_call>", "<tool_call|>", _bare_keys, ('<|"|>',)),  # Gemma 4
    ("<|tool_call_start|>",): CallSyntax("<|tool_call_start|>", "<|tool_call_end|>", _python),  # LFM2
    ("<function_calls>",): CallSyntax("<function_calls>", "</function_calls>", _python),  # OLMo 3
}


def call_syntax_of(template: str) -> CallSyntax | None:
    return next((syntax for signs, syntax in _BY_SIGNS.items() if all(sign in template for sign in signs)), None)
