"""A user's program, written against release 7290a13 with only what docs/compatibility.md offers.

`recorded.json` holds what it gave with that release. Never edit either to suit a later one.
"""

import dataclasses
import json
import subprocess
import sys

import requests

from serve_app import LLM, Client, GptjError, RequestError

MODEL = "EleutherAI/pythia-70m"
KEY = "a-key"
PROMPT = "The river rose all night, and"
OPTIONS = {
    "greedy": {"temperature": 0},
    "seeded": {"seed": 1},
    "choices": {"seed": 2, "n": 2, "best_of": 3},
    "top_k": {"seed": 3, "top_k": 40, "temperature": 0.8},
    "top_p": {"seed": 4, "top_p": 0.9, "n": 2},
    "filters": {"seed": 5, "min_p": 0.02, "typical_p": 0.9},
    "penalties": {
        "seed": 6,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
    },
    "bans": {"temperature": 0, "bad_words": ["river", "the water"], "logit_bias": {253: -1.5}},
    "stops": {"seed": 7, "stop": [".", ","], "min_tokens": 2},
    "beams": {"num_beams": 3, "n": 2, "length_penalty": 0.5, "early_stopping": True},
    "window": {"seed": 8, "attention_window": 16, "ignore_eos": True, "truncate_prompt_tokens": 5},
    "prefix_lm": {"seed": 9, "prefix_lm": True},
}


def error_of(action):
    try:
        action()
    except GptjError as error:
        return [isinstance(error, RequestError), getattr(error, "field", None)]


def fields(value, *names):
    return {name: getattr(value, name) for name in names}


def calls(model):
    """What `LLM` and `Client` have in common."""
    names = ("prompt_index", "index", "text", "token_ids", "finish_reason", "score")
    found = {
        name: [
            fields(output, *names) for output in model.generate(PROMPT, max_tokens=12, **options)
        ]
        for name, options in OPTIONS.items()
    }
    pieces = model.stream([[510, 8281]], max_tokens=8, seed=1, stream_interval=2)
    return found | {
        "stream": "".join(piece.text for piece in pieces),
        "score": [dataclasses.asdict(s) for s in model.score([" Paris", " it"], context="France:")],
        "invalid": error_of(lambda: model.generate("a", top_p=2)),
        "unknown": error_of(lambda: model.generate("a", temprature=1)),
    }


def python_api():
    llm = LLM(MODEL, device="cpu", dtype="float32", kv_cache_tokens=1024, speculate=2)
    [output] = llm.generate(
        PROMPT, max_tokens=2, seed=1, logprobs=1, prompt_logprobs=True, logits=True
    )
    return calls(llm) | {
        "logprobs": [fields(entry, "token", "logprob", "top") for entry in output.logprobs],
        "prompt_logprobs": [entry.logprob for entry in output.prompt_logprobs],
        "logits": [output.prompt_logits.shape, output.logits.shape],
        "setting": error_of(lambda: LLM(MODEL, dtype="fp16")),
    }


def client(url):
    with Client(url, api_key=KEY, timeout=300, retries=0) as connected:
        return calls(connected) | {"no key": error_of(lambda: Client(url).generate("a"))}


def lasting(value):
    """Without what differs from call to call, and the wording of errors."""
    if isinstance(value, list):
        return list(map(lasting, value))
    if not isinstance(value, dict):
        return value
    passing = ("created", "cached_tokens", "message", "detail", "error")
    return {
        name: type(item).__name__
        if (name in passing and not isinstance(item, dict)) or str(item).startswith("cmpl-")
        else lasting(item)
        for name, item in value.items()
    }


def routes(url):
    def ask(path, body=None, key=KEY):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
        reply = requests.request(method, url + path, json=body, headers=headers, timeout=300)
        kind = reply.headers["Content-Type"].partition(";")[0]
        content = None
        if kind == "text/event-stream":
            lines = [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line]
            content = [*map(json.loads, lines[:-1]), lines[-1]]
        elif kind == "application/json" and path != "/openapi.json":
            content = reply.json()
        return [reply.status_code, kind, "X-Request-ID" in reply.headers, lasting(content)]

    seeded = {"prompt": PROMPT, "max_tokens": 4, "seed": 1}
    streamed = {"stream": True, "stream_interval": 4}
    return {
        "whole": ask("/v1/completions", seeded | {"model": MODEL, "echo": True, "logprobs": 1}),
        "several": ask("/v1/completions", seeded | {"prompt": ["a", "b"], "n": 2.0, "stop": None}),
        "stream": ask(
            "/v1/completions", seeded | streamed | {"stream_options": {"include_usage": True}}
        ),
        "text": ask("/generate/", {"text": PROMPT, "generate_tokens_limit": 6, "seed": 1}),
        "prompt": ask("/generate", {"prompt": PROMPT, "max_length": 12, "seed": 1}),
        "text stream": ask("/generate", {"text": PROMPT, "max_tokens": 4, "seed": 1} | streamed),
        "score": ask("/score", {"text": " Paris", "context": "France:"}),
        "tokenize": ask("/tokenize", {"prompt": "Où est 東京?"}),
        "detokenize": ask("/detokenize", {"tokens": [510, 8281]}),
        **{path: ask(path) for path in ("/v1/models", f"/v1/models/{MODEL}", "/tokenizer_info")},
        **{path: ask(path) for path in ("/openapi.json", "/docs", "/nowhere", "/generate")},
        **{path: ask(path, key="") for path in ("/", "/health")},
        "400": ask("/v1/completions", {"max_tokens": 4000}),
        "400 text": ask("/generate", {"text": "a", "top_p": 2}),
        "400 prompt": ask("/generate", {"prompt": PROMPT, "max_length": 2}),
        "401": ask("/v1/completions", {}, key="wrong"),
        "401 generate": ask("/generate", {"text": "a"}, key="wrong"),
        "404": ask("/v1/completions", {"model": "gpt-4"}),
    }


def gptj(env, folder, *arguments):
    command = [sys.executable, "-m", "serve_app", *arguments]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, encoding="utf-8")
    return [done.returncode, done.stdout]


def complete(env, folder, url):
    flags = ("--url", url, "--max-tokens", "8", "--seed", "1", "--top-p", "0.9", "--stop", "zzz")
    return gptj(env | {"GPTJ_API_KEY": KEY}, folder, "complete", PROMPT, *flags)


def convert_and_inspect(env, folder):
    status, _ = gptj(env, folder, "convert", MODEL, "converted", "--dtype", "float32")
    [output] = LLM(folder / "converted", device="cpu").generate(PROMPT, max_tokens=6, seed=1)
    return {
        "convert": [status, output.text, sorted(p.name for p in (folder / "converted").iterdir())],
        "again": gptj(env, folder, "convert", MODEL, "converted")[0],
        "inspect": gptj(env, folder, "inspect", "converted")[0],
        "wrong flag": gptj(env, folder, "inspect", "--no-such-flag")[0],
    }


BATCH = ("batch", "in.csv", "out.jsonl", "--params", "job.params.yaml")


def finish_batch(env, folder):
    status, _ = gptj(env, folder, *BATCH)
    lines = (folder / "out.jsonl").read_text(encoding="utf-8").splitlines()
    return [status, lasting([json.loads(line) for line in lines])]
