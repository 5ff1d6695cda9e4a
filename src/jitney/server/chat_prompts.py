"""From a chat request to its prompt, which also says what the reply may and must contain."""

import json
from dataclasses import replace
from typing import Any

from jitney.model.text.chat import ChatPrompt, checked_arguments
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.text.tool_calls import XML, call_syntax_of
from jitney.server.chat_bodies import ChatBody, Tool
from jitney.server.errors import ApiError


def chat_prompt(body: ChatBody, tokenizer: Tokenizer, most: int, defaults: dict[str, Any]) -> ChatPrompt:
    """Whatever the model's template would pass over is refused."""
    tools = [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]
    callable_tools = _chosen(body, tools)
    template = tokenizer.template_for(tools or None)
    if tools and not ("tools" in template and call_syntax_of(template)):
        raise _unsupported("tools", "this model's chat template has no tools, or calls them in an unknown way")
    messages = [_with_calls_in_reach(message.for_template(), template) for message in body.messages]
    arguments: dict[str, Any] = defaults | _arguments(body, template) | {"tools": tools or None}
    prompt = tokenizer.encode_chat(messages, most=most, **arguments)
    assert prompt.reply is not None
    named = isinstance(body.tool_choice, Tool)
    must_call, one_call = named or body.tool_choice == "required", named or not body.parallel_tool_calls
    reply = replace(prompt.reply, apart=True, tools=callable_tools, must_call=must_call, one_call=one_call)
    return replace(prompt, reply=reply)


def _chosen(body: ChatBody, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(body.tool_choice, Tool):
        tools = [tool for tool in tools if tool["function"]["name"] == body.tool_choice.function.name]
    if not tools and body.tool_choice not in ("none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that tools does not have", param="tool_choice")
    return tools


def _arguments(body: ChatBody, template: str) -> dict[str, Any]:
    arguments = checked_arguments({name: x for name, x in body.chat_template_kwargs.items() if x is not None})
    if "tools" in arguments:
        raise _unsupported("chat_template_kwargs", "give tools as a parameter of its own")
    if body.reasoning_effort is not None:
        arguments["reasoning_effort"] = body.reasoning_effort
    # Clients send enable_thinking to every model.
    if unused := [name for name in arguments if name not in template and name != "enable_thinking"]:
        raise _unsupported(unused[0][:80], f"this model's chat template does not use {unused[0][:80]!r}")
    return arguments


def _with_calls_in_reach(message: dict[str, Any], template: str) -> dict[str, Any]:
    """A few templates, such as SmolLM3's, expect earlier calls in the content, as the model wrote them."""
    if "tool_calls" not in message or "tool_calls" in template:
        return message
    syntax = call_syntax_of(template)
    if syntax is None or syntax.layout is None or syntax == XML or not isinstance(message["content"], str):
        raise _unsupported("tool_calls", "this model's chat template has no place for a message's tool_calls")
    before, after = syntax.layout
    functions = [call["function"] for call in message.pop("tool_calls")]
    calls = [before.replace("NAME", one["name"]) + json.dumps(one["arguments"]) + after for one in functions]
    written = (syntax.opening + call + syntax.closing for call in calls)
    return message | {"content": "\n".join(filter(None, (message["content"], *written)))}


def _unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="unsupported_parameter")
