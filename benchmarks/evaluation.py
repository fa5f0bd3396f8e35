"""Times lm-evaluation-harness's `loglikelihood` in float32, on three back ends that take turns.

They are its own `hf` at the best of several batch sizes, its `local-completions` against our
server, and our `HarnessLM`. Each round has fresh text, so no cache is warm. The results must agree.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from io import StringIO
from statistics import median

import psutil
import requests
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from tokenizers import Tokenizer

from benchmarks.harness.onednn import add_onednn_flag, use_onednn
from benchmarks.harness.server import Server, running_server
from benchmarks.peers import spread
from benchmarks.workloads import Prompts, argument_parser, print_table
from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.evaluation.harness import HarnessLM

THEIRS, OVER_HTTP, OURS = "hf", "local-completions", "HarnessLM"
LARGEST_DIFFERENCE = 0.02
"""The most that a continuation's log-probability may differ from `hf`'s."""

Pairs = list[tuple[str, str]]
Text = Callable[[int], str]
"""Returns a fresh text of about so many tokens."""


def few_shot(text: Text, count: int) -> Pairs:
    """Return questions of 70 tokens with four one-token answers, after five shared examples."""
    examples = "".join(f"{text(65)}\nAnswer: {answer}\n\n" for answer in "BADCA")
    contexts = [f"{examples}{text(65)}\nAnswer:" for _ in range(count)]
    return [(context, f" {answer}") for context in contexts for answer in "ABCD"]


def endings(text: Text, count: int) -> Pairs:
    """Return contexts of 60 tokens, each with four endings of 25."""
    contexts = [text(60) for _ in range(count)]
    return [(context, f" {text(25)}") for context in contexts for _ in range(4)]


def last_word(text: Text, count: int) -> Pairs:
    """Return passages of 80 tokens, cut before the last word."""
    passages = [text(80).rpartition(" ") for _ in range(count)]
    return [(context, f" {word}") for context, _, word in passages]


LOADS = {"few-shot": (few_shot, 16), "endings": (endings, 6), "last word": (last_word, 24)}
"""Each load's function, and its number of questions in a round."""


def cpu_seconds(server: Server) -> float:
    """Return the CPU time of this process and of the server's ingress and replica."""
    total = time.process_time()
    for process in server.processes("Serve") + server.processes("ProxyActor"):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def timed(model: LM, pairs: Pairs, clock: Callable[[], float]) -> tuple[float, list]:
    instances = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
    with redirect_stderr(StringIO()):  # The harness's progress bars cannot all be turned off.
        start = clock()
        results = model.loglikelihood(instances)
        return clock() - start, results


def best_batch_size(model: HFLM, pairs: Pairs, sizes: list[int]) -> int:
    """Return the batch size at which `hf` is fastest. It keeps nothing between calls."""

    def seconds(size: int) -> float:
        model.batch_size_per_gpu = size
        return timed(model, pairs, time.perf_counter)[0]

    return min(sizes, key=seconds) if len(sizes) > 1 else sizes[0]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the questions a round")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="for hf")
    parser.add_argument("--http-batch-size", type=int, default=32)
    parser.add_argument("--cpu-seconds", action="store_true", help="for a machine that is busy")
    add_onednn_flag(parser)
    arguments = parser.parse_args()
    if arguments.onednn:
        use_onednn()
    os.environ["no_proxy"] = "127.0.0.1"
    tokenizer_json = open_checkpoint(arguments.model).tokenizer_json
    prompts = Prompts(arguments.text, tokenizer_json)
    decode = Tokenizer.from_str(tokenizer_json).decode

    def text(tokens: int) -> str:
        return decode(prompts.take(tokens)).strip()

    settings = {"model": arguments.model, "device": "cpu", "dtype": "float32"}
    rows = []
    with running_server(**settings, wait=False) as server, LLM(**settings) as llm:
        theirs = HFLM(arguments.model, device="cpu", dtype="float32")
        server.wait_until_ready()
        over_http = LocalCompletionsAPI(
            model=requests.get(f"{server.url}/v1/models", timeout=60).json()["data"][0]["id"],
            base_url=f"{server.url}/v1/completions",
            tokenizer_backend="huggingface",
            tokenizer=arguments.model,
            batch_size=arguments.http_batch_size,
        )
        models = {THEIRS: theirs, OVER_HTTP: over_http, OURS: HarnessLM(llm)}
        for model in models.values():
            timed(model, endings(text, 1), time.perf_counter)
        clock = (lambda: cpu_seconds(server)) if arguments.cpu_seconds else time.perf_counter
        for name in arguments.loads:
            load, count = LOADS[name]
            count = max(1, round(count * arguments.scale))
            trial = load(text, max(1, count // 2))
            theirs.batch_size_per_gpu = best_batch_size(theirs, trial, arguments.batch_sizes)
            rounds = [load(text, count) for _ in range(arguments.rounds)]
            about = {"Load": name, "Questions": count, "hf's batch": theirs.batch_size}
            rows.append(about | compared(models, rounds, clock))
            print(rows[-1], file=sys.stderr)
    print_table(rows)
    if any(row["Agree"] != "yes" for row in rows):
        raise SystemExit("The back ends' results differ.")


def compared(models: dict[str, LM], rounds: list[Pairs], clock: Callable[[], float]) -> dict:
    """Run each round on every model, and return their times, their speed-ups and if they agree."""
    names = list(models)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    results: dict[str, list] = {name: [] for name in names}
    for turn, pairs in enumerate(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            taken, own = timed(models[name], pairs, clock)
            seconds[name].append(taken)
            results[name] += own
    both = [
        pair for n in (OVER_HTTP, OURS) for pair in zip(results[n], results[THEIRS], strict=True)
    ]
    difference = max(abs(own[0] - wanted[0]) for own, wanted in both)
    agree = difference <= LARGEST_DIFFERENCE and all(own[1] == wanted[1] for own, wanted in both)
    return {
        **{f"{name}, s": f"{median(own):.2f}" for name, own in seconds.items()},
        **{
            f"{name} ÷ hf": spread([a / b for a, b in zip(seconds[THEIRS], own, strict=True)])
            for name, own in seconds.items()
            if name != THEIRS
        },
        "Largest difference": f"{difference:.4f}",
        "Agree": "yes" if agree else "no",
    }


if __name__ == "__main__":
    main()
