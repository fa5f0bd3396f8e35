"""Tool calling: checks a request's tools, shows them to the model, and constrains a forced call."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from serve_app.errors import RequestError
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import Message
from serve_app.protocol.constraints.schemas import parts
from serve_app.protocol.options import Options, check_unicode

MAX_TOOLS = 128
MAX_TOOL_CHARACTERS = 2**18
"""The limit on the JSON of the tools that the model may call. No grammar or context holds more."""
CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
"""The tags around a call's JSON in the templates of Hermes, Qwen and most ChatML models."""
_STOPS_AFTER_A_CALL = (f"\n{CALL_END}", f"{CALL_END}\n")
"""The stop strings that end a reply after its first call.

A JSON string may hold the bare end tag, but never a raw line break, so these cut no call short.
"""
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolUse:
    """What one request's `tools` and `tool_choice` ask of the model."""

    tools: tuple[Tool, ...] = ()
    """The tools that the model may call."""
    forced: bool = False
    """Whether the reply must be a call, which a grammar then ensures."""
    parallel: bool = True
    """Whether a reply may have more than one call."""

    def applied(self, options: Options) -> Options:
        """Return the options with the grammar or the stop strings that tool calling needs.

        If a call is required, a JSON schema constrains the output: to the arguments if there is one
        tool, or to an object with a name and arguments if there are several. The call replaces the
        reply's text, so `response_format` is dropped.
        """
        if not self.tools:
            return options
        if not self.forced:  # The tags may be special tokens, and must show in the text.
            stop = options.stop if self.parallel else (*options.stop, *_STOPS_AFTER_A_CALL)
            return options.but(skip_special_tokens=False, stop=stop)
        if len(self.tools) == 1:
            schema = _arguments_schema(self.tools[0])
        else:
            schema = {"anyOf": [_call_schema(*numbered) for numbered in enumerate(self.tools)]}
        return options.but(response_format=None, structured_outputs={"json": schema})

    def shown(self, messages: list[Message], chat: ChatFormat) -> tuple[list[Message], list[Any]]:
        """Return the messages to render, and the `tools` to give the template.

        For a template that does not support tools, the tools, calls and results are written into
        the messages as plain text.
        """
        if knows_tools(chat):
            return messages, [{"type": "function", "function": one._asdict()} for one in self.tools]
        names = {
            call["id"]: call["function"]["name"]
            for message in messages
            for call in message.get("tool_calls", ())
        }
        plain = [_in_words(message, names) for message in messages]
        if self.forced:
            lines = [_json(tool._asdict()) for tool in self.tools]
            told = "\n".join(["Answer in JSON, with a call of a function:", *lines])
            # Prefix the first message, since some templates accept only alternating turns.
            plain[0] = plain[0] | {"content": f"{told}\n\n{plain[0]['content']}"}
        return plain, []


def knows_tools(chat: ChatFormat) -> bool:
    """Whether a template supports tools: it reads `tools` and writes `<tool_call>`."""
    return CALL_START in chat.template and bool(re.search(r"\btools\b", chat.template))


def tool_use(tools: Any, choice: Any, chat: ChatFormat, *, parallel: bool = True) -> ToolUse:
    """Validate a request's `tools` and `tool_choice`, and return what they ask of the model.

    Both the Chat Completions form and the Responses form, with no nested `function`, are accepted.
    """
    offered = _checked_tools(tools)
    names = [tool.name for tool in offered]
    match choice:
        case None | "auto" | "none" | "required":
            mode = choice or "auto"
        case {"type": "function", "function": {"name": name}} | {"type": "function", "name": name}:
            mode, names = "required", [name]
        case {"type": "allowed_tools"}:
            allowed = choice.get("allowed_tools", choice)
            if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
                raise RequestError("tool_choice", "allowed_tools needs a mode: auto or required")
            mode = allowed["mode"]
            names = [tool.name for tool in _checked_tools(allowed.get("tools"))]
        case _:
            problem = f"must be none, auto, required or a function by name, not {choice!a:.60}"
            raise RequestError("tool_choice", problem)
    if unknown := [name for name in names if all(name != tool.name for tool in offered)]:
        raise RequestError("tool_choice", f"names {unknown[0]!a:.60}, which is not among the tools")
    if mode == "required" and not names:
        raise RequestError("tool_choice", "asks for a call, but tools has no function")
    if mode == "none" or (mode == "auto" and not knows_tools(chat)):
        return ToolUse()
    used = tuple(tool for tool in offered if tool.name in names)
    # Walking schemas of several megabytes would take many seconds, only to end in a refusal.
    if (size := len(_json(used))) > MAX_TOOL_CHARACTERS:
        raise RequestError("tools", f"have {size} characters; the limit is {MAX_TOOL_CHARACTERS}")
    return ToolUse(used, mode == "required", parallel)


def _checked_tools(given: Any) -> list[Tool]:
    """Validate a request's `tools`, and return those of the type "function".

    Tools of other types, such as OpenAI's hosted web search, are ignored.
    """
    if given is None:
        return []
    if not isinstance(given, list) or len(given) > MAX_TOOLS:
        raise RequestError("tools", f"must be a list of at most {MAX_TOOLS} tools")
    tools = []
    for index, tool in enumerate(given):
        match tool:
            case {"type": "function"}:
                tools.append(_checked_function(tool.get("function", tool), index))
            case {"type": str()}:
                pass
            case _:
                raise RequestError(
                    "tools", f"each must be an object with a type (at index {index})"
                )
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("tools", "two have the same name")
    return tools


def _checked_function(function: Any, index: int) -> Tool:
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        problem = "a function needs a name of letters, digits and _.:-"
        raise RequestError("tools", f"{problem} (at index {index})")
    tool = Tool(name, function.get("description") or "", function.get("parameters") or {})
    if not (isinstance(tool.description, str) and isinstance(tool.parameters, dict)):
        problem = "a description must be text, and parameters a JSON schema"
        raise RequestError("tools", f"{problem} (at index {index})")
    check_unicode("tools", _json(tool))
    return tool


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Return the JSON schema of a tool's arguments, made to forbid properties that it omits.

    A function fails on an unknown argument, so `additionalProperties` defaults to false.
    """
    root: dict[str, Any] = json.loads(json.dumps({"type": "object"} | tool.parameters))
    schemas = _all_parts(root)
    if root.keys().isdisjoint(_COMBINING):
        root.setdefault("properties", {})
    # Under allOf, closing one subschema would forbid the properties of the others.
    if not any("allOf" in schema for schema in schemas):
        for schema in schemas:
            if "properties" in schema and schema.keys().isdisjoint(_COMBINING):
                schema.setdefault("additionalProperties", False)
    return root


def _all_parts(root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a schema and all its subschemas, at any depth."""
    found = [root]
    for schema in found:
        found += [part for _, part in parts(schema)]
    return found


def _call_schema(index: int, tool: Tool) -> dict[str, Any]:
    """Return the JSON schema of `{"name": ..., "arguments": ...}` for a call of this tool.

    The caller puts the schema at position `index` of a top-level `anyOf`, with one entry for each
    tool. The tool's local `$ref`s are rewritten to point to that position.
    """
    arguments = _arguments_schema(tool)
    # The tool's $refs are relative to its own root, which is now nested in the whole schema.
    for schema in _all_parts(arguments):
        if str(schema.get("$ref")).startswith("#"):
            schema["$ref"] = f"#/anyOf/{index}/properties/arguments{schema['$ref'][1:]}"
    return {
        "type": "object",
        "properties": {"name": {"const": tool.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _in_words(message: Message, names: dict[str, str]) -> Message:
    """Rewrite a tool call or a tool result as plain text, for a template with no tool support.

    `names` maps the id of each call to its function's name.
    """
    if message["role"] == "tool":
        name = message.get("name") or names.get(message.get("tool_call_id", ""), "the tool")
        return {"role": "user", "content": f"Result of {name}: {message['content']}"}
    calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
