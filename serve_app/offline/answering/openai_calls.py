"""Answers the rows of OpenAI's batch files by calling the HTTP application in process."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, cast

from starlette.types import Message

from serve_app.api.application import create_app
from serve_app.api.engine_client import EngineClient
from serve_app.api.in_process import call_in_process
from serve_app.errors import GptjError, OverloadedError, UnavailableError
from serve_app.offline.answering.results import Record, Result, failure, records_of
from serve_app.offline.job import Job
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.options import READING_OPTIONS, SAMPLING_OPTIONS, Options
from serve_app.settings.api import ApiSettings
from serve_app.tables.rows import Row

Run = Callable[[Sequence[Request]], AsyncGenerator[list[Output], None]]
_NEVER_SECONDS = 1e9
_READING = (*READING_OPTIONS, "truncate_prompt_tokens")


def _refuse(requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
    """Raise OverloadedError in place of running the requests.

    This replaces the engine when rows are only checked. Requests that get this far are valid, so
    `OpenAiCalls.check` takes the resulting 429 for success.
    """
    raise OverloadedError("valid, and not run")


class OpenAiCalls:
    """Answers rows of an OpenAI batch file by posting them to our HTTP application in process.

    It is also that application's `EngineClient`, and passes the engine requests to `run`. Without
    `run`, only `check` can be used. Create it outside any event loop.
    """

    def __init__(self, job: Job, info: ModelInfo, run: Run = _refuse) -> None:
        self.run = run
        self._info = info
        self._settings = job.settings
        fields = Options.model_fields
        # A sampling option that was given overrides the checkpoint's, even at its default value.
        overriding = job.options.model_fields_set & {*SAMPLING_OPTIONS}
        self._defaults = {
            name: value
            for name, value in job.options
            if value != fields[name].default or name in overriding
        }
        self._defaults["truncate_prompt_tokens"] = job.settings.input_tokens_limit
        self._app = create_app(
            cast(EngineClient, self), ApiSettings(request_deadline=_NEVER_SECONDS, internals=True)
        )
        logging.getLogger("serve_app.api").setLevel(logging.WARNING)
        # Calls come from several event loops, which must not race to load the tokenizer.
        asyncio.run(self._post("/tokenize", {"prompt": ""}))

    async def info(self) -> ModelInfo:
        return self._info

    def check(self, row: Row, seed: int) -> None:
        """Raise GptjError if the server would refuse the row's call. Nothing is generated."""
        status, reply = asyncio.run(self._ask(row, seed))
        if status != 429:
            raise GptjError(reply["error"]["message"])

    async def result(self, index: int, row: Row, seed: int) -> Result:
        status, reply = await self._ask(row, seed)
        if status == 503:
            raise UnavailableError(reply["error"]["message"])
        response = {"status_code": status, "request_id": f"req_{index}", "body": reply}
        whole = {"response": response} if self._settings.openai_output else {}
        if status != 200:
            return failure(index, row, "generate", reply["error"]["message"], **whole)
        usage = reply["usage"]
        records = [whole] if whole else [_record(choice, usage) for choice in reply["choices"]]
        prompt_tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
        counts = (prompt_tokens, usage["total_tokens"] - prompt_tokens)
        return Result(index, records_of(index, row, "generate", records), *counts)

    async def _ask(self, row: Row, seed: int) -> tuple[int, Any]:
        """Post the row's body to its URL, and return the HTTP status and the JSON reply.

        The job's options fill in the fields that the body omits.
        """
        assert row.call
        given = {name: value for name, value in row.call["body"].items() if value is not None}
        if row.call["url"] in ("/v1/embeddings", "/classify"):
            body = {n: value for n, value in self._defaults.items() if n in _READING} | given
            if self._settings.input_tokens_limit and "truncate_prompt_tokens" not in given:
                body.setdefault("truncation_side", "left")  # As --input-tokens-limit does.
        else:
            defaults = self._defaults | {"seed": seed}
            if "max_output_tokens" in given:
                defaults.pop("max_tokens", None)
            body = defaults | given | {"stream": False}
        if not self._info.adapters:
            body.pop("model", None)  # The file was likely written for another service's model.
        if not self._settings.openai_output:
            body["return_token_ids"] = True
        return await self._post(row.call["url"], body)

    async def _post(self, path: str, body: dict[str, Any]) -> tuple[int, Any]:
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        await call_in_process(self._app, scope, json.dumps(body).encode(), outbox.put)
        return outbox.get_nowait()["status"], json.loads(outbox.get_nowait()["body"])


def _record(choice: dict[str, Any], usage: dict[str, Any]) -> Record:
    """Convert a choice of a completion or chat reply into one of the job's records."""
    message = choice.get("message")
    text = (message["content"] or "") if message else choice["text"]
    for call in (message or {}).get("tool_calls", ()):
        text += json.dumps(call["function"], ensure_ascii=False)
    return {
        "choice": choice["index"],
        "text": text,
        "token_ids": choice["token_ids"],
        "finish_reason": choice["finish_reason"],
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": len(choice["token_ids"]),
    }
