"""Validates OpenAI's chat messages, and reduces them to roles, text and tool calls."""

import json
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.options import check_unicode

MAX_MESSAGES = 1024
Message = dict[str, Any]
"""A checked message. Every value is a string, except an assistant's `tool_calls`."""
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def checked_messages(given: Any) -> list[Message]:
    if not isinstance(given, list) or not 0 < len(given) <= MAX_MESSAGES:
        raise RequestError("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
    messages = []
    for index, message in enumerate(given):
        try:
            messages.append(_checked(message))
        except RequestError as error:
            raise RequestError("messages", f"{error} (at index {index})") from None
    return messages


def _checked(message: Any) -> Message:
    if not isinstance(message, dict):
        raise RequestError("a message", "must be an object with a role and content")
    role = message.get("role")
    if message.get("audio"):
        raise RequestError("audio", "is not supported: this model only reads and writes text")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError("role", f"must be one of {', '.join(_ROLES)}, not {role!a:.40}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    checked: Message = {"role": _ROLES[role], "content": _text(content)}
    for field in ("name", "tool_call_id"):
        if (text := message.get(field)) is not None:
            if not isinstance(text, str):
                raise RequestError(field, "must be text")
            checked[field] = text
    for field, text in checked.items():
        check_unicode(field, text)
    if calls := _tool_calls(message):
        if role != "assistant":
            raise RequestError("tool_calls", "belong in an assistant's message")
        checked["tool_calls"] = calls
    return checked


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("content", f"must be text or a list of parts, not {content!a:.40}")
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if not kind.endswith("text"):
                raise RequestError("content", f"{kind!a:.40} is not supported: only text is")
            case _:
                raise RequestError("content", 'parts must be like {"type": "text", "text": "..."}')
    return "\n".join(texts)


def _tool_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    calls = message.get("tool_calls") or []
    if not calls and (legacy := message.get("function_call")):
        calls = [{"function": legacy}]
    checked = []
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
                function = {"name": name, "arguments": _arguments(arguments)}
                checked.append({"id": str(call.get("id", "")), "function": function})
                check_unicode("tool_calls", json.dumps(checked[-1], ensure_ascii=False))
            case _:
                raise RequestError("tool_calls", "each needs a function with a name and arguments")
    return [{"type": "function"} | call for call in checked]


def _arguments(given: str | dict[str, Any]) -> Any:
    """Parse a tool call's arguments, since chat templates expect an object.

    Invalid JSON, as from a call that was cut short, is returned unchanged, as a string.
    """
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given
