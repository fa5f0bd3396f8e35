"""OpenAI's messages, checked and reduced to roles and text."""

from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.options import check_unicode

MAX_MESSAGES = 1024
Message = dict[str, str]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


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
    for key in ("tool_calls", "function_call", "audio"):
        if message.get(key):
            raise RequestError(key, "is not supported: this model only reads and writes text")
    if role in ("tool", "function"):
        raise RequestError("role", f"{role} is not supported: this model calls no tools")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError("role", f"must be one of {', '.join(_ROLES)}, not {role!a:.40}")
    checked = {"role": _ROLES[role], "content": _text(message.get("content"))}
    if (name := message.get("name")) is not None:
        if not isinstance(name, str):
            raise RequestError("name", "must be text")
        checked["name"] = name
    for field, text in checked.items():
        check_unicode(field, text)
    return checked


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("content", f"must be text or a list of parts, not {content!a:.40}")
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise RequestError("content", f"{kind!a:.40} is not supported: only text is")
            case _:
                raise RequestError("content", 'parts must be like {"type": "text", "text": "..."}')
    return "\n".join(texts)
