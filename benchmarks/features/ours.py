"""Runs a load through each of our interfaces: `LLM`, HTTP and `gptj batch`."""

import base64
import csv
import io
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import patch

import numpy as np
import requests
import typer

from benchmarks.features.answers import Answer
from benchmarks.features.loads import LABELS, QUESTION, Load
from benchmarks.harness.server import PATIENCE
from serve_app import LLM, loading
from serve_app.cli import build_cli


def _at_once(call: Callable, items: Iterable) -> list:
    """Make a call for each item, each on a thread of its own, and return the results in order."""
    first, *others = items
    with ThreadPoolExecutor(len(others) or 1) as threads:
        later = threads.map(call, others)
        return [call(first), *later]


class _Calls:
    """The tasks that take several calls, which are the same in `LLM` and over HTTP."""

    def generate(self, load: Load) -> list[Answer]:
        """Send one call for each adapter, all at once."""

        def complete(adapter: str | None) -> list[Answer]:
            texts = [t for t, own in zip(load.texts, load.adapters, strict=True) if own == adapter]
            return self._complete(texts, load.options | {"adapter": adapter})

        names = list(dict.fromkeys(load.adapters))
        answers = dict(zip(names, map(iter, _at_once(complete, names)), strict=True))
        choices = range(load.options.get("n", 1))
        return [next(answers[name]) for name in load.adapters for _ in choices]

    def chat(self, load: Load) -> list[Answer]:
        histories = [[] for _ in range(load.chats)]
        answers = []
        for start in range(0, len(load.texts), load.chats):
            for history, text in zip(histories, load.texts[start:], strict=False):
                history.append({"role": "user", "content": text})
            for history, answer in zip(histories, self._reply(histories, load), strict=True):
                answers.append(answer._replace(text=answer.text.strip()))
                history.append({"role": "assistant", "content": answers[-1].text})
        return answers

    def label(self, load: Load) -> list[Answer]:
        contexts = [load.instructions + text + QUESTION for text in load.texts for _ in LABELS]
        endings = [f" {label}" for label in LABELS] * len(load.texts)
        odds = np.exp(self._score_pairs(contexts, endings)).reshape(-1, len(LABELS))
        return [Answer(numbers=row / row.sum()) for row in odds]


class InProcess(_Calls):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def _complete(self, texts: list[str], options: dict) -> list[Answer]:
        return [
            Answer(one.text, len(one.token_ids), [score.logprob for score in one.logprobs or ()])
            for one in self._llm.generate(texts, **options, progress=False)
        ]

    def _reply(self, histories: list[list[dict]], load: Load) -> list[Answer]:
        replies = self._llm.chat(histories, **load.options)
        return [Answer(reply.text, len(reply.token_ids)) for reply in replies]

    def _score_pairs(self, contexts: list[str], endings: list[str]) -> list[float]:
        return [score.logprob for score in self._llm.score(endings, contexts, progress=False)]

    def score(self, load: Load) -> list[Answer]:
        return [Answer(numbers=score.token_logprobs) for score in self._llm.score(load.texts)]

    def embed(self, load: Load) -> list[Answer]:
        return [Answer(numbers=vector) for vector in self._llm.embed(load.texts, progress=False)]

    def classify(self, load: Load) -> list[Answer]:
        return [Answer(numbers=one.probs) for one in self._llm.classify(load.texts, progress=False)]


class OverHttp(_Calls):
    """A client of the public routes, as any other language would call them."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._session = requests.Session()
        self._session.trust_env = False

    def _post(self, route: str, **body) -> dict:
        reply = self._session.post(self._url + route, json=body, timeout=PATIENCE)
        if not reply.ok:
            raise RuntimeError(f"{route}: {reply.text}")
        return reply.json()

    def _complete(self, texts: list[str], options: dict) -> list[Answer]:
        reply = self._post("/v1/completions", prompt=texts, return_token_ids=True, **options)
        return [
            Answer(one["text"], len(one["token_ids"]), _logprobs(one["logprobs"]))
            for one in reply["choices"]
        ]

    def _reply(self, histories: list[list[dict]], load: Load) -> list[Answer]:
        def reply(messages: list[dict]) -> Answer:
            body = self._post("/v1/chat/completions", messages=messages, **load.options)
            text = body["choices"][0]["message"]["content"]
            return Answer(text, body["usage"]["completion_tokens"])

        return _at_once(reply, histories)

    def _score_pairs(self, contexts: list[str], endings: list[str]) -> list[float]:
        results = self._post("/score", text=endings, context=contexts)["results"]
        return [result["logprob"] for result in results]

    def score(self, load: Load) -> list[Answer]:
        results = self._post("/score", text=load.texts)["results"]
        return [Answer(numbers=result["token_logprobs"]) for result in results]

    def embed(self, load: Load) -> list[Answer]:
        """Ask for base64, as OpenAI's clients do."""
        rows = self._post("/v1/embeddings", input=load.texts, encoding_format="base64")["data"]
        return [
            Answer(numbers=np.frombuffer(base64.b64decode(row["embedding"]), "<f4")) for row in rows
        ]

    def classify(self, load: Load) -> list[Answer]:
        rows = self._post("/classify", input=load.texts)["data"]
        return [Answer(numbers=row["probs"]) for row in rows]


def _logprobs(scores: dict | None) -> list[float]:
    return scores["token_logprobs"] if scores else []


class AsJobs:
    """Runs `gptj batch` in this process, from writing its input to reading its output.

    The engine stays loaded between jobs, since the peer's model does too. A job cannot read its own
    replies, so there is no `chat`.
    """

    def __init__(self, settings: dict, folder: Path) -> None:
        self._settings = settings
        self._folder = folder
        self._command = typer.main.get_command(build_cli())
        self._loaded_for = None

    def generate(self, load: Load) -> list[Answer]:
        rows = [
            {"prompt": text, "adapter": adapter} | load.options
            for text, adapter in zip(load.texts, load.adapters, strict=True)
        ]
        # A job is refused if it is given adapters or soft prompts that no row uses.
        used = {"adapters": any(load.adapters), "soft_prompts": "soft_prompt" in load.options}
        return [
            Answer(one["text"], one["completion_tokens"], one.get("token_logprobs", ()))
            for one in self._run(self._jsonl(rows), **used)
        ]

    def score(self, load: Load) -> list[Answer]:
        records = self._run(self._jsonl(load.texts), "--score")
        return [Answer(numbers=record["token_logprobs"]) for record in records]

    def embed(self, load: Load) -> list[Answer]:
        records = self._run(self._jsonl(load.texts), "--embed")
        return [Answer(numbers=record["embedding"]) for record in records]

    def classify(self, load: Load) -> list[Answer]:
        return _probabilities(self._run(self._jsonl(load.texts), "--classify"))

    def label(self, load: Load) -> list[Answer]:
        table, template = self._folder / "table.csv", self._folder / "template.txt"
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([("Number", "Passage"), *enumerate(load.texts)])
        escaped = load.instructions.replace("{", "{{").replace("}", "}}")
        template.write_text(escaped + "{Passage}" + QUESTION)
        choices = [f"--choice={label}" for label in LABELS]
        return _probabilities(self._run(table, f"--template-file={template}", *choices))

    def _jsonl(self, rows: list) -> Path:
        path = self._folder / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _run(self, source: Path, *flags: str, adapters=False, soft_prompts=False) -> list[dict]:
        used = {"adapters": adapters, "soft_prompts": soft_prompts}
        settings = [
            f"--{name.replace('_', '-')}={value}"
            for name, value in self._settings.items()
            if used.get(name, True)
        ]
        target = self._folder / "results.jsonl"
        target.unlink(missing_ok=True)
        arguments = ["batch", str(source), str(target), "--replicas=1", *flags, *settings]
        loaded = patch.multiple(
            loading, prepare=self._prepare, build_engine=lambda *_: self._engine
        )
        with loaded, redirect_stderr(io.StringIO()) as said:
            if self._command(arguments, standalone_mode=False):
                raise RuntimeError(said.getvalue())
        with target.open() as lines:
            return list(map(json.loads, lines))

    def _prepare(self, settings, prepare=loading.prepare, build_engine=loading.build_engine):
        if settings != self._loaded_for:
            self._engine = build_engine(*prepare(settings))
            self._loaded_for = settings
        return self._engine.info, ()


def _probabilities(records: list[dict]) -> list[Answer]:
    return [Answer(numbers=list(record["probabilities"].values())) for record in records]
