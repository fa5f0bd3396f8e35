"""Runs the engine in this process, and times its parts."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

from benchmarks.workloads import WARM_UP, Ask, Prompts, Timing
from serve_app.loading import build_engine, prepare
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings


class TimedEngine:
    """A timed engine. `spent` has a run's seconds in products, attention, the model and steps."""

    def __init__(self, model: str, **settings) -> None:
        self.engine = build_engine(*prepare(EngineSettings(model=model, **settings)))
        self.spent: Counter[str] = Counter()
        self.step = self._timed("steps", self.engine.step)
        runner = self.engine.runner
        runner.run = self._timed("model", runner.run)
        runner.logits = self._timed("model", runner.logits)
        gptj = runner.model
        gptj.backend.attend_and_activate = self._timed(
            "attention", gptj.backend.attend_and_activate
        )
        gptj.output = self._timed("products", gptj.output)
        gptj.blocks = [
            replace(
                block,
                expand=self._timed("products", block.expand),
                contract=self._timed("products", block.contract),
            )
            for block in gptj.blocks
        ]

    def _timed(self, part: str, function: Callable) -> Callable:
        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            self.spent[part] += time.perf_counter() - start
            return result

        return timed

    def share_outside_products(self, asks: list[Ask]) -> float:
        """Run the requests, and return the fraction of step time outside matrix products.

        The layers are run op by op, which overstates the fraction for steps of a few tokens.
        """
        with patch.object(self.engine.runner.model, "joined", None):
            self.run(asks)
        return 1 - self.spent["products"] / self.spent["steps"]

    def warm_up(self, prompts: Prompts) -> None:
        self.run(prompts.asks(WARM_UP))

    def add(self, ask: Ask, **options) -> str:
        prompt, new = ask
        given = {"max_tokens": new, "temperature": 0, "ignore_eos": True} | options
        request = self.engine.processor.request(prompt, Options(**given), stream=True)
        self.engine.add(request)
        return request.id

    def run(self, asks: list[Ask], **options) -> Timing:
        self.spent.clear()
        start = time.perf_counter()
        arrivals = {self.add(ask, **options): [] for ask in asks}
        while self.engine.busy:
            for event in self.step():
                if event.error:
                    raise RuntimeError(event.error)
                if event.token_ids:
                    piece = (time.perf_counter() - start, len(event.token_ids))
                    arrivals[event.request_id].append(piece)
        return Timing(list(arrivals.values()))


def race(
    engines: list[TimedEngine], asks: list[Ask], options: list[list[dict]]
) -> tuple[float, list]:
    """Run the same requests on two engines. Return the second's relative rate, and their tokens.

    Each engine's requests cycle through its list in `options`. Whichever engine is behind takes the
    next step, so that both meet the same noise from the machine.
    """
    written = [
        {timed.add(ask, **given): [] for ask, given in zip(asks, cycle(own))}
        for timed, own in zip(engines, options, strict=True)
    ]
    for timed in engines:
        timed.spent.clear()

    def count(index: int) -> int:
        return sum(map(len, written[index].values()))

    while busy := [index for index, timed in enumerate(engines) if timed.engine.busy]:
        index = min(busy, key=count)
        for event in engines[index].step():
            written[index][event.request_id] += event.token_ids
    first, second = (count(index) / timed.spent["steps"] for index, timed in enumerate(engines))
    return second / first, [list(own.values()) for own in written]
