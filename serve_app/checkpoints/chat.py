"""Finds the chat template to use: the setting's, else the checkpoint's own, else the plain one."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from serve_app.checkpoints.formats.files import read_json, reading
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError, RequestError, SettingsError
from serve_app.protocol.chat.formats import BUILT_IN, ChatFormat
from serve_app.protocol.chat.prompt import render

logger = logging.getLogger(__name__)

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
    if setting in BUILT_IN:
        return BUILT_IN[setting]
    if not (path := Path(setting).expanduser()).is_file():
        raise SettingsError(
            f"chat_template: {setting} is no file, nor one of {', '.join(BUILT_IN)}"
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
    """What transformers saves beside a tokenizer."""

    settings: dict[str, Any] = field(default_factory=dict)
    template: str | None = None

    def tokens(self) -> dict[str, str]:
        return {name: text for name in _TOKEN_NAMES if (text := spelt(self.settings.get(name)))}


def read_notes(folder: Folder) -> TokenizerNotes:
    settings: dict[str, Any] = {}
    try:
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(path) if (path := folder.find_optional(name)) else {}
        path = folder.find_optional(TEMPLATE_FILE)
        template = _read_template(path) if path else _default(settings.get("chat_template"))
    except CheckpointError as error:
        logger.warning("Any chat template of the checkpoint is passed over: %s", error)
        template = None
    return TokenizerNotes(settings, template)


def chat_format(notes: TokenizerNotes, setting: str | None, end_token: str) -> ChatFormat:
    tokens = {"bos_token": end_token, "eos_token": end_token} | notes.tokens()
    if setting:
        return replace(chosen_format(setting), special_tokens=tokens)
    if notes.template:
        return ChatFormat("the checkpoint's own template", notes.template, (), tokens)
    why = "the plain dialogue, as the checkpoint has no template (chat_template names another)"
    return replace(BUILT_IN["plain"], description=why, special_tokens=tokens)


def _read_template(path: Path) -> str:
    with reading(path):
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))


def spelt(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _default(templates: Any) -> str | None:
    """One template, or a list of named ones."""
    for entry in templates if isinstance(templates, list) else ():
        match entry:
            case {"name": "default", "template": str(template)}:
                return template
    return templates if isinstance(templates, str) else None
