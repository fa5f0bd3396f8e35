"""Times the features of a loaded model. The peer and each of our interfaces take turns."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import torch
from transformers import AutoTokenizer

from benchmarks.features.answers import Answer, agreement
from benchmarks.features.files import Files
from benchmarks.features.loads import FEATURES, Load
from benchmarks.features.ours import AsJobs, InProcess, OverHttp
from benchmarks.features.results import Result
from benchmarks.features.theirs import Peer
from benchmarks.harness import contenders
from benchmarks.workloads import Prompts
from serve_app import LLM

ROUNDS = {"small": 5, "large": 1}
"""How many loads of each size are timed. Their median counts."""

Interface = tuple[object, Callable[[], AbstractContextManager]]
"""An object with a method for each task, and the context in which those are timed."""


def _settings(files: Files, *, classifier: bool) -> dict:
    # Drafts are off, since a small greedy model repeats itself, which would flatter them.
    common = {"device": "cpu", "dtype": "float32", "speculate": 0, "kv_cache_tokens": 8192}
    if classifier:
        return common | {"model": files.classifier}
    return common | {
        "model": files.model,
        "adapters": list(map(str, files.adapters)),
        "soft_prompts": str(files.soft_prompt),
        "chat_template": str(files.chat_template),
    }


def _open(name: str, settings: dict, folder: Path, stack: ExitStack) -> Interface:
    if name == "LLM":
        return InProcess(stack.enter_context(LLM(**settings))), nullcontext
    as_text = {k: ",".join(v) if isinstance(v, list) else v for k, v in settings.items()}
    if name == "batch":
        return AsJobs(as_text, folder), nullcontext
    cores = torch.get_num_threads()
    server = stack.enter_context(contenders.ours(**as_text, cpus_per_replica=cores))
    with server.awake():  # Leaving this freezes the server until its turn.
        return OverHttp(server.url), server.awake


def _timed(run: Callable[[Load], list[Answer]], loads: list[Load]) -> tuple[float, list]:
    """Warm up on the first load. Return the others' median seconds, and their answers."""
    run(loads[0])
    seconds, answers = [], []
    for load in loads[1:]:
        start = perf_counter()
        answers.append(run(load))
        seconds.append(perf_counter() - start)
    return median(seconds), answers


def _compare(
    name: str, size: str, scale: float, take: Callable, peer: Peer, ours: dict[str, Interface]
) -> Iterator[Result]:
    """Time one load. All get the same text, which none of our engines has seen before."""
    feature = FEATURES[name]
    shape = getattr(feature, size).scaled(scale)
    loads = [feature.load(feature.small.scaled(min(scale, 1) / 4), take)]
    loads += [feature.load(shape, take) for _ in range(ROUNDS[size])]
    theirs = {
        batch_size: _timed(partial(getattr(peer, feature.task), batch_size=batch_size), loads)
        for batch_size in shape.batch_sizes
    }
    best = min(theirs, key=lambda batch_size: theirs[batch_size][0])
    their_seconds, expected = theirs[best]
    agree = partial(agreement, sampled=bool(feature.options.get("temperature")))
    for interface, (tasks, turn) in ours.items():
        if run := getattr(tasks, feature.task, None):
            with turn():
                seconds, found = _timed(run, loads)
            same = mean(map(agree, found, expected))
            yield Result(name, size, interface, seconds, their_seconds, best, same)


def time_features(
    files: Files,
    text: Path,
    names: list[str],
    sizes: list[str],
    interfaces: list[str],
    scale: float,
) -> Iterator[Result]:
    """Time the named features. All share one model and one server, but for the classifier."""
    tokenizer = AutoTokenizer.from_pretrained(files.model)
    prompts = Prompts(text, tokenizer.backend_tokenizer.to_str())
    peer = Peer(files)

    def take(count: int) -> str:
        return tokenizer.decode(prompts.take(count))

    for classifier, own in groupby(names, lambda name: FEATURES[name].task == "classify"):
        settings = _settings(files, classifier=classifier)
        with ExitStack() as stack:
            ours = {name: _open(name, settings, files.folder, stack) for name in interfaces}
            for name in own:
                for size in sizes:
                    yield from _compare(name, size, scale, take, peer, ours)
