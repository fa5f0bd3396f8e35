"""Chooses the chat template.

The order of preference is the `chat_template` setting, the checkpoint's own template, the format of
a well-known fine-tune, and the built-in `plain` format.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from serve_app.checkpoints.fine_tunes import DOLLY_END, FineTune
from serve_app.checkpoints.formats.files import read_json, reading
from serve_app.checkpoints.sources.folders import Folder
from serve_app.checkpoints.turns import with_stops_as_tokens, with_turn_ends
from serve_app.errors import RequestError, SettingsError
from serve_app.protocol.chat.formats import BUILT_IN, ChatFormat
from serve_app.protocol.chat.prompt import render

TEMPLATE_FILE = "chat_template.jinja"
_TOKEN_NAMES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
_SAMPLE = [{"role": "user", "content": "a-sample-message"}]


def chosen_format(setting: str) -> ChatFormat:
    """Return the built-in format or the template file that the `chat_template` setting names.

    Raise SettingsError if it names neither, or if the template fails on a sample message or omits
    it.
    """
    if setting in BUILT_IN:
        return BUILT_IN[setting]
    if not (path := Path(setting).expanduser()).is_file():
        raise SettingsError(
            f"chat_template: {setting} is neither a file nor one of {', '.join(BUILT_IN)}"
        )
    chat = ChatFormat(f"the template {path.name}", _read_template(path))
    try:
        text = render(replace(chat, special_tokens=dict.fromkeys(_TOKEN_NAMES, "")), _SAMPLE)
    except RequestError as error:
        raise SettingsError(f"chat_template: given one message, {error.problem}") from None
    if _SAMPLE[0]["content"] not in text:
        raise SettingsError(f"chat_template: {setting} does not write the messages' content")
    return chat


@dataclass(frozen=True)
class TokenizerNotes:
    """A tokenizer's config files: their merged fields, and the chat template if there is one.

    The files are tokenizer_config.json, special_tokens_map.json and chat_template.jinja.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    template: str | None = None

    def tokens(self) -> dict[str, str]:
        """Map roles such as eos_token to the text of their tokens."""
        return {name: text for name in _TOKEN_NAMES if (text := spelt(self.settings.get(name)))}


def read_notes(folder: Folder) -> TokenizerNotes:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= read_json(path) if (path := folder.find_optional(name)) else {}
    path = folder.find_optional(TEMPLATE_FILE)
    template = _read_template(path) if path else _default(settings.get("chat_template"))
    return TokenizerNotes(settings, template)


def chat_format(
    setting: str | None,
    notes: TokenizerNotes,
    fine_tune: FineTune | None,
    end_token: str,
    added_tokens: Mapping[str, int],
) -> ChatFormat:
    """Return the chat format to use, with its special tokens and the stops that end a turn."""
    chat = chosen_format(setting) if setting else _own_format(notes, fine_tune, added_tokens)
    tokens = {"bos_token": end_token, "eos_token": end_token} | notes.tokens()
    chat = replace(chat, special_tokens=tokens)
    if any(chat.template == known.template for known in BUILT_IN.values()):
        return with_stops_as_tokens(chat, added_tokens)
    return with_turn_ends(chat, added_tokens)


def end_tokens(notes: TokenizerNotes, chat: ChatFormat, added: Mapping[str, int]) -> set[int]:
    """Return the ids of the end tokens that config.json often omits.

    They are the tokenizer's `eos_token` and Dolly's `### End`, if those are among the `added`
    tokens, and the token with which the chat template closes a turn.
    """
    names = (notes.tokens().get("eos_token", ""), DOLLY_END)
    ends = {added[name] for name in names if name in added}
    return ends if chat.closing_token is None else ends | {chat.closing_token}


def _own_format(
    notes: TokenizerNotes, fine_tune: FineTune | None, added_tokens: Mapping[str, int]
) -> ChatFormat:
    if notes.template:
        return ChatFormat("the checkpoint's own template", notes.template)
    if fine_tune:
        name = fine_tune.format
        why = f"as the checkpoint is named {fine_tune.name!r:.80}"
    elif DOLLY_END in added_tokens:
        name = "dolly"
        why = f"as the checkpoint has the token {DOLLY_END}"
    else:
        name = "plain"
        why = "as the checkpoint has no template"
    chat = BUILT_IN[name]
    return replace(chat, description=f"{chat.description}, {why} (chat_template names another)")


def _read_template(path: Path) -> str:
    with reading(path):
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))


def spelt(token: Any) -> str | None:
    """Return the text of a special token, which transformers saves as a string or an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _default(templates: Any) -> str | None:
    """Return the default chat template, given one template or a list of named templates."""
    if not isinstance(templates, list):
        return templates if isinstance(templates, str) else None
    for entry in templates:
        match entry:
            case {"name": "default", "template": str(template)}:
                return template
    return None
