"""Finds how a chat format ends the assistant's turn, by rendering a sample conversation."""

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
    """Add stop strings and stop tokens to a template, from the text that follows a reply.

    `added_tokens` maps the text of the tokenizer's added tokens to their ids.
    """
    closing = _after_the_reply(chat, _TALK[:2])
    between = _after_the_reply(chat, _TALK) or closing
    # Added words and runs of spaces are not turn markers, as a reply may contain them.
    markers = [text for text in added_tokens if text.strip() and not text.strip().isalnum()]
    found = [marker for marker in markers if marker in between]
    if not found:
        return replace(chat, stop=_stop_strings(closing, between))
    first = min(found, key=lambda marker: (between.index(marker), -len(marker)))
    chat = replace(chat, stop=_stop_strings(between.partition(first)[0]))
    if first in closing:
        return replace(chat, closing_token=added_tokens[first])
    return replace(chat, stop_token_ids=(added_tokens[first],))  # This token opens the user's turn.


def with_stops_as_tokens(chat: ChatFormat, added_tokens: Mapping[str, int]) -> ChatFormat:
    """Add a built-in format's stop strings as stop tokens, where the tokenizer has such tokens.

    A special token never shows in the generated text, so a stop string alone would miss it.
    """
    stops = {stop.strip() for stop in chat.stop if stop.strip()}
    tokens = (token for text, token in added_tokens.items() if text.strip() in stops)
    return replace(chat, stop_token_ids=tuple(tokens))


def _after_the_reply(chat: ChatFormat, messages: list[dict[str, str]]) -> str:
    try:
        text = render(chat, messages)
    except RequestError:  # The template refuses a conversation of this length.
        return ""
    return text.partition(_REPLY)[2].partition(_NEXT_QUESTION)[0]


def _stop_strings(*texts: str) -> tuple[str, ...]:
    """Return the texts that are safe as stop strings: those with a newline or a letter.

    Punctuation alone may also occur within a reply.
    """
    stops = dict.fromkeys(text.rstrip() for text in texts)
    return tuple(stop for stop in stops if "\n" in stop or any(map(str.isalpha, stop)))
