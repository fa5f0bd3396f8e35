"""A model's tokenizer, context length and chat template, from an `LLM` or from a server."""

import hashlib
from typing import TYPE_CHECKING, Any

from serve_app.client import Client, background
from serve_app.errors import SettingsError
from serve_app.protocol.chat.prompt import render
from serve_app.protocol.options import Options

if TYPE_CHECKING:
    from serve_app.llm import LLM

_NO_TEMPLATE = "apply_chat_template needs an LLM, since a server does not send its chat template"


class LocalTokens:
    """Asks the input processor of a model in this process."""

    def __init__(self, model: "LLM", options: Options) -> None:
        self._processor = processor = model._engine.processor
        self._chat = processor.chat_format(options)
        self.end_token = processor.info.config.eos_token_id
        self.context = min(processor.room(options), processor.info.config.context)

    def encode(self, text: str) -> list[int]:
        return self._processor.tokens(text)

    def template_digest(self) -> str:
        return hashlib.sha256(
            f"{self._chat.template}{self._chat.special_tokens}".encode()
        ).hexdigest()

    def render_chat(self, messages: list[dict[str, Any]], invite: bool) -> str:
        """Render messages that end by inviting a reply, or else in the middle of the last one."""
        return render(
            self._chat, messages, add_generation_prompt=invite, continue_final_message=not invite
        )


class ServerTokens:
    """Asks a server's tokenizer routes."""

    def __init__(self, client: Client) -> None:
        self._transport = client._transport
        end = self._fetch("/tokenize", {"prompt": self._fetch("/tokenizer_info")["eos_token"]})
        self.end_token: int = end["tokens"][-1]
        self.context: int = end["max_model_len"]

    def encode(self, text: str) -> list[int]:
        return list(self._fetch("/tokenize", {"prompt": text})["tokens"])

    def template_digest(self) -> str:
        raise SettingsError(_NO_TEMPLATE)

    def render_chat(self, messages: list[dict[str, Any]], invite: bool) -> str:
        raise SettingsError(_NO_TEMPLATE)

    def _fetch(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return background.wait_for(self._transport.fetch(path, body))
