"""Finds how a chat format ends the assistant's turn, from what it writes after one."""

from collections.abc import Mapping
from dataclasses import replace

from serve_app.errors import RequestError
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.prompt import render

_REPLY = "sample-reply"
_NEXT_QUESTION = "sample-second-question"
_TALK = [
    {"role": "user", "content": "sample-first-question"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _NEXT_QUESTION},
]


def with_turn_ends(chat: ChatFormat, added_tokens: Mapping[str, int]) -> ChatFormat:
    """For a template, which names no stops. `added_tokens` are the tokenizer's, by their text."""
    closing = _after_the_reply(chat, _TALK[:2])
    between = _after_the_reply(chat, _TALK) or closing
    # Added words and runs of spaces may occur within a reply.
    markers = [text for text in added_tokens if text.strip() and not text.strip().isalnum()]
    found = [marker for marker in markers if marker in between]
    if not found:
        return replace(chat, stop=_stop_strings(closing, between))
    first = min(found, key=lambda marker: (between.index(marker), -len(marker)))
    chat = replace(chat, stop=_stop_strings(between.partition(first)[0]))
    if first in closing:
        return replace(chat, closing_token=added_tokens[first])
    return replace(chat, stop_token_ids=(added_tokens[first],))  # It opens the user's turn.


def with_stops_as_tokens(chat: ChatFormat, added_tokens: Mapping[str, int]) -> ChatFormat:
    """For a built-in format. A stop string that is a special token never shows in the text."""
    stops = {stop.strip() for stop in chat.stop if stop.strip()}
    tokens = (token for text, token in added_tokens.items() if text.strip() in stops)
    return replace(chat, stop_token_ids=tuple(tokens))


def _after_the_reply(chat: ChatFormat, messages: list[dict[str, str]]) -> str:
    try:
        text = render(chat, messages)
    except RequestError:  # It takes no conversation of this length.
        return ""
    return text.partition(_REPLY)[2].partition(_NEXT_QUESTION)[0]


def _stop_strings(*texts: str) -> tuple[str, ...]:
    """Punctuation within a line is no sign of a reply's end, as the reply may have some too."""
    stops = dict.fromkeys(text.rstrip() for text in texts)
    return tuple(stop for stop in stops if "\n" in stop or any(map(str.isalpha, stop)))
