"""An HTTP client for a running server, with the same methods as `LLM`."""

import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import requests
from numpy.typing import NDArray
from requests.adapters import HTTPAdapter, Retry

from serve_app import errors
from serve_app.protocol.event_stream import EventParser
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.pooling import Classification, unpacked_vector
from serve_app.protocol.scoring import Score
from serve_app.settings.api import DEFAULT_URL, ApiSettings, check_url

_CONNECT_SECONDS = 10
_ERRORS_BY_CODE = {
    "overloaded": errors.OverloadedError,
    "unavailable": errors.UnavailableError,
    "deadline_exceeded": errors.UnavailableError,
    "generation_failed": errors.GenerationError,
}


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One generated choice or, in a stream, the part that a choice gained since its last piece."""

    prompt_index: int
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: dict[str, list[Any]] | None
    """The logprobs in OpenAI's format: tokens, token_logprobs, top_logprobs and text_offset."""
    prompt_logprobs: list[dict[str, Any] | None] | None
    """The prompt's logprobs in vLLM's format: None, then a dict by id for each later token."""
    score: float | None
    """The choice's score in a beam search, and otherwise None."""


class Client:
    """A connection to a gptj-serve server. Every failure is raised as a GptjError.

    `timeout` is the longest that the server may stay silent, in seconds. A refused connection, 429,
    502 or 503 is retried up to `retries` times, after the server's Retry-After or a growing pause.
    A stream whose connection breaks is resumed from its last piece, unless that fails `retries`
    times in a row.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float = 600,
        retries: int = 3,
    ) -> None:
        check_url(url)
        if not timeout > 0:
            raise errors.SettingsError(f"timeout: must be more than 0, not {timeout}")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._key = ApiSettings(api_key=api_key or os.environ.get("GPTJ_API_KEY") or None).api_key
        self._timeout = timeout
        self._retries = retries
        retry = Retry(
            total=retries,
            read=False,
            allowed_methods=["POST"],
            status_forcelist=[429, 502, 503],
            backoff_factor=0.5,
            backoff_jitter=0.25,
            raise_on_status=False,
        )
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))
        if self._key:
            # `requests` would replace a plain Authorization header with an entry in ~/.netrc.
            self._session.auth = self._authorize

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Completion]:
        """Return the `n` choices of the first prompt, then those of the second, and so on."""
        with self._transport():
            return _completions(self._complete(prompts, options, stream=False).json(), options)

    def stream(
        self, prompts: Prompt | Sequence[Prompt], **options: Any
    ) -> Generator[Completion, None, None]:
        """Yield pieces of the choices as they are generated.

        Closing or dropping the iterator aborts the generation.
        """
        with self._transport():
            # Resuming needs a copy, since the caller may change its lists during the stream.
            prompts, options = json.loads(json.dumps([prompts, options], default=_as_list))
            return self._resuming(self._complete(prompts, options, stream=True), prompts, options)

    def score(self, text: str | Sequence[str], context: str = "", **options: Any) -> list[Score]:
        """Return the log-likelihood of each text, given `context`."""
        with self._transport():
            reply = self._post("/score", {**options, "text": text, "context": context})
            names = Score.__dataclass_fields__
            return [Score(*(result[name] for name in names)) for result in reply.json()["results"]]

    def embed(self, inputs: Prompt | Sequence[Prompt], **options: Any) -> NDArray[np.float32]:
        """Return the inputs' embeddings, as the rows of one array."""
        body = {"check_token_ids": False, **options, "input": inputs, "encoding_format": "base64"}
        with self._transport():
            items = self._post("/v1/embeddings", body).json()["data"]
        return np.stack([unpacked_vector(one["embedding"]) for one in items])

    def classify(self, inputs: Prompt | Sequence[Prompt], **options: Any) -> list[Classification]:
        """Return each input's label and probabilities, or its score from a reward model."""
        with self._transport():
            items = self._post("/classify", {**options, "input": inputs}).json()["data"]
        return [Classification(one["label"], one["probs"], one["logits"]) for one in items]

    def status(self) -> dict[str, Any]:
        """Return the server's answer to GET /status."""
        with self._transport():
            return dict(self._send("GET", "/status").json())

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _complete(
        self, prompts: Prompt | Sequence[Prompt], options: dict[str, Any], stream: bool
    ) -> requests.Response:
        body = {**options, "prompt": prompts, "stream": stream, "return_token_ids": True}
        if isinstance(scored := options.get("prompt_logprobs"), bool):  # `LLM` takes a bool here.
            body["prompt_logprobs"] = (options.get("logprobs") or 0) if scored else None
        return self._post("/v1/completions", body)

    def _post(self, path: str, body: dict[str, Any]) -> requests.Response:
        return self._send("POST", path, json.dumps(body, default=_as_list))

    def _send(self, method: str, path: str, data: str | None = None) -> requests.Response:
        reply = self._session.request(
            method,
            self._url + path,
            data=data,
            headers={"Content-Type": "application/json"},
            timeout=(min(self._timeout, _CONNECT_SECONDS), self._timeout),
            stream=True,
        )
        if reply.ok:
            return reply
        try:
            error = _failure(reply.json()["error"])
        except (ValueError, LookupError, TypeError):
            # The body is not our error object, so a proxy in front of the server answered.
            kind = errors.UnavailableError if reply.status_code >= 500 else errors.GptjError
            kind = errors.OverloadedError if reply.status_code == 429 else kind
            error = kind(f"the server answered {reply.status_code}: {reply.text!r:.200}")
        raise error

    def _resuming(
        self, reply: requests.Response, prompts: Any, options: dict[str, Any]
    ) -> Generator[Completion, None, None]:
        """Yield the pieces of a stream, and resume it from the tokens received if it breaks."""
        n = int(options.get("n") or 1)
        several = isinstance(prompts, list) and not isinstance(prompts[0], int)
        tokens: list[list[int]] = [[] for _ in range(n * len(prompts) if several else n)]
        ended: set[int] = set()
        fingerprint = None
        failures = 0
        with self._transport():
            while True:
                for event in _events(reply):
                    fingerprint = event.get("system_fingerprint")
                    failures = 0
                    for piece in _completions(event, options):
                        if (place := piece.prompt_index * n + piece.index) not in ended:
                            tokens[place] += piece.token_ids
                            ended |= {place} if piece.finish_reason else set()
                            yield piece
                if len(ended) == len(tokens):
                    return
                if (failures := failures + 1) > self._retries or (any(tokens) and not fingerprint):
                    raise errors.UnavailableError("the stream ended before the reply did")
                resume = fingerprint and {"system_fingerprint": fingerprint, "token_ids": tokens}
                reply = self._ask_again(prompts, options | {"resume": resume})

    def _ask_again(self, prompts: Any, options: dict[str, Any]) -> requests.Response:
        try:
            return self._complete(prompts, options, stream=True)
        except errors.RequestError as error:
            raise errors.UnavailableError(f"the stream broke, and {error.problem}") from None

    @contextmanager
    def _transport(self) -> Iterator[None]:
        """Turn the errors of `requests` into an UnavailableError that names the root cause."""
        try:
            yield
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            place = self._url.rpartition("@")[2]
            raise errors.UnavailableError(f"no usable answer from {place}: {cause}") from error


def _events(reply: requests.Response) -> Iterator[dict[str, Any]]:
    """Yield a stream's complete events until it ends or breaks, and raise at an error event."""
    parser = EventParser()
    with reply, suppress(requests.exceptions.ChunkedEncodingError, json.JSONDecodeError):
        for chunk in reply.iter_content(chunk_size=None):
            for event in parser.feed(chunk):
                if "error" in event:
                    raise _failure(event["error"])
                yield event


def _as_list(value: Any) -> Any:
    """Convert a numpy array, a torch tensor or a sequence such as `range` for `json.dumps`."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _completions(reply: dict[str, Any], options: dict[str, Any]) -> list[Completion]:
    n = int(options.get("n") or 1)
    return [
        Completion(
            prompt_index=choice["index"] // n,
            index=choice["index"] % n,
            text=choice["text"],
            token_ids=choice["token_ids"],
            finish_reason=choice["finish_reason"],
            logprobs=choice["logprobs"],
            prompt_logprobs=choice.get("prompt_logprobs"),
            score=choice.get("beam_score"),
        )
        for choice in reply["choices"]
    ]


def _failure(error: dict[str, Any]) -> errors.GptjError:
    """Return the exception that matches one of the server's error objects."""
    if field := error["param"]:
        return errors.RequestError(field, error["message"].removeprefix(f"{field}: "))
    return _ERRORS_BY_CODE.get(error["code"], errors.GptjError)(error["message"])
