"""Measures the prefix cache's hit rate on two replicas, with and without prefix routing."""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import requests

from benchmarks.harness.server import PATIENCE, running_server
from benchmarks.workloads import print_table

DOCUMENTS, DOCUMENT_TOKENS = 16, 512
QUESTIONS, QUESTION_TOKENS = 6, 16
CLIENTS = 4


def shuffled_prompts() -> list[list[int]]:
    draw = random.Random(0)
    documents = [draw.choices(range(300, 20000), k=DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    prompts = [text + draw.choices(range(300), k=QUESTION_TOKENS) for text in documents * QUESTIONS]
    draw.shuffle(prompts)
    return prompts


def hit_rate(model: str, kv_cache_tokens: int, prefix_routing: bool) -> str:
    settings = {"kv_cache_tokens": kv_cache_tokens, "prefix_routing": prefix_routing}
    with running_server(model=model, min_replicas=2, max_replicas=2, **settings) as server:

        def cached(prompt: list[int]) -> int:
            body = {"prompt": prompt, "max_tokens": 4}
            reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=PATIENCE)
            reply.raise_for_status()
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        prompts = shuffled_prompts()
        with ThreadPoolExecutor(CLIENTS) as pool:
            return f"{sum(pool.map(cached, prompts)) / sum(map(len, prompts)):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    model = parser.parse_args().model
    best = (1 - 1 / QUESTIONS) * DOCUMENT_TOKENS / (DOCUMENT_TOKENS + QUESTION_TOKENS)
    print_table(
        {
            "A replica's cache, tokens": tokens,
            "Shortest queue": hit_rate(model, tokens, prefix_routing=False),
            "Prefix routing": hit_rate(model, tokens, prefix_routing=True),
            "Best possible": f"{best:.1%}",
        }
        for tokens in (16384, 6144)
    )


if __name__ == "__main__":
    main()
