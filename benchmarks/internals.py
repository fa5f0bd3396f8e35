"""Compares hidden states, causal traces and steering with transformers' hooks, in float32."""

import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from benchmarks.harness.hooked import Hooked
from benchmarks.harness.onednn import add_onednn_flag, use_onednn
from benchmarks.peers import spread
from benchmarks.workloads import Prompts, argument_parser, print_table
from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint

GREEDY = {"temperature": 0, "ignore_eos": True}
SHORTEST, LONGEST = 8, 64
TRACED_TOKENS, SUBJECT = 20, [0, 1, 2]
NEW_TOKENS = 32
BATCH_SIZES = (8, 16, 32, 64)


@dataclass
class Job:
    """One load's fresh inputs, and each side's way to compute the same array from them."""

    ours: Callable[[], np.ndarray]
    theirs: Callable[[int], np.ndarray]
    """A function of the batch size."""


class Loads:
    def __init__(self, model: str, text, count: int) -> None:
        checkpoint = open_checkpoint(model)
        self._layers, self._width = checkpoint.config.layers, checkpoint.config.width
        self._prompts = Prompts(text, checkpoint.tokenizer_json)
        self._count = count
        self._random = random.Random(0)
        self._normal = np.random.default_rng(0).standard_normal
        self.llm = LLM(model, device="cpu", dtype="float32", speculate=0, kv_cache_tokens=8192)
        self.hooked = Hooked(model)

    def mixed(self, count: int) -> list[list[int]]:
        return [self._prompts.take(self._random.randint(SHORTEST, LONGEST)) for _ in range(count)]

    def vectors(self, count: int) -> np.ndarray:
        return self._normal((count, self._width), np.float32) * np.float32(0.1)

    def every_layer(self) -> Job:
        return self._states(list(range(self._layers + 1)))

    def middle_layer(self) -> Job:
        return self._states([self._layers // 2])

    def _states(self, layers: list[int]) -> Job:
        prompts = self.mixed(self._count)
        return Job(
            lambda: np.stack(self.llm.hidden_states(prompts, layers=layers, progress=False))[
                :, :, 0
            ],
            lambda batch: self.hooked.last_states(prompts, layers, batch),
        )

    def causal_trace(self) -> Job:
        *prompt, answer = self._prompts.take(TRACED_TOKENS + 1)
        [clean] = self.llm.hidden_states([prompt], positions="all")
        noise = {"layer": 0, "add": self.vectors(len(SUBJECT)), "positions": SUBJECT}
        restored = [
            {"layer": layer, "set": clean[layer, position], "positions": [position]}
            for layer in range(1, self._layers + 1)
            for position in range(TRACED_TOKENS)
        ]

        def ours() -> np.ndarray:
            changes = [[noise, one] for one in restored]
            texts = [[answer]] * len(changes)
            scores = self.llm.score(texts, prompt, interventions=changes, progress=False)
            return np.array([score.logprob for score in scores])

        return Job(ours, lambda batch: self.hooked.trace(prompt, answer, noise, restored, batch))

    def steering(self) -> Job:
        prompts, vectors, layer = self.mixed(16), self.vectors(16), self._layers // 2
        changes = [[{"layer": layer, "add": vector}] for vector in vectors]

        def ours() -> np.ndarray:
            options = GREEDY | {"max_tokens": NEW_TOKENS, "progress": False}
            choices = self.llm.generate(prompts, interventions=changes, **options)
            return np.array([choice.token_ids for choice in choices])

        # Decoding is bound by reading the weights, so one batch of all the prompts is fastest.
        return Job(ours, lambda _: self.hooked.steered(prompts, layer, vectors, NEW_TOKENS, 16))

    def best_batch_size(self) -> int:
        """Return the batch size at which transformers reads prompts of a typical length fastest."""
        rates = {}
        for size in BATCH_SIZES:
            prompts = [self._prompts.take((SHORTEST + LONGEST) // 2) for _ in range(64)]
            seconds, _ = timed(self.hooked.last_states, prompts, [max(self._layers // 4, 1)], size)
            rates[size] = 1 / seconds
        return max(rates, key=rates.get)

    def stream_ratio(self) -> float:
        """Return the rate of one steered stream, as a share of a plain one's."""
        steering = [{"layer": self._layers // 2, "add": self.vectors(1)[0]}]
        seconds = {}
        for changes in self._random.sample([[], steering], 2):
            options = GREEDY | {"max_tokens": NEW_TOKENS, "interventions": changes}
            stream = self.llm.stream(self._prompts.take(SHORTEST), **options)
            seconds[bool(changes)], _ = timed(list, stream)
        return seconds[False] / seconds[True]


def timed(work: Callable, *arguments) -> tuple[float, object]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def agreement(got: np.ndarray, wanted: np.ndarray) -> str:
    """Describe how close two results are. Greedy texts can part where two logits nearly tie."""
    if np.issubdtype(wanted.dtype, np.integer):
        return f"{(got == wanted).all(1).sum()} of {len(wanted)} texts equal"
    return f"within {np.abs(got - wanted).max() / np.abs(wanted).max():.0e} of the largest value"


def compare(name: str, make: Callable[[], Job], batch: int, rounds: int) -> dict:
    ours, theirs, results = [], [], []
    for _ in range(rounds):
        job = make()
        (own, got), (other, wanted) = timed(job.ours), timed(job.theirs, batch)
        print(f"{name}: {own:.1f} s against {other:.1f} s", file=sys.stderr, flush=True)
        ours.append(own)
        theirs.append(other)
        results.append((got, wanted))
    return {
        "Load": name,
        "Ours, s": f"{median(ours):.1f}",
        "transformers, s": f"{median(theirs):.1f}",
        "Ratio (range)": spread(list(np.divide(theirs, ours))),
        "Agreement": agreement(*map(np.concatenate, zip(*results, strict=True))),
    }


def main() -> None:
    names = ["every_layer", "middle_layer", "causal_trace", "steering"]
    parser = argument_parser(__doc__)
    parser.add_argument("--loads", nargs="*", choices=names, default=names)
    parser.add_argument("--prompts", type=int, default=500, help="for the loads that read states")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--stream-rounds", type=int, default=7)
    add_onednn_flag(parser)
    arguments = parser.parse_args()
    if arguments.onednn:
        use_onednn()
    loads = Loads(arguments.model, arguments.text, arguments.prompts)
    batch = loads.best_batch_size()
    print_table(
        compare(name, getattr(loads, name), batch, arguments.rounds) for name in arguments.loads
    )
    print(f"transformers' best batch size: {batch}")
    ratios = [loads.stream_ratio() for _ in range(arguments.stream_rounds)]
    print(f"A steered stream against a plain one: {spread(ratios)}")


if __name__ == "__main__":
    main()
