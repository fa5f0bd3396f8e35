"""`benchmarks.gpu --count`: counts the engine's launches for GPT-J-6B, on the simulated GPU.

No kernel runs, and nothing is timed.
"""

import gc
from collections import Counter
from statistics import mean
from typing import NamedTuple

from benchmarks.cards import CARDS
from benchmarks.gpu_loads import add_requests, loads, steps
from benchmarks.harness import launch_costs
from benchmarks.harness.shapes_only import engine_of_shapes
from benchmarks.workloads import print_table
from serve_app.errors import SettingsError
from serve_app.model.config import GPTJ_6B
from tests.support import card as simulated

PROMPT, NEW, BEAMS = 900, 128, 4


class StepCount(NamedTuple):
    launches_a_layer: int
    waits: int
    costs: Counter
    seconds: float


def count_steps(engine, lengths, **options) -> list[StepCount]:
    """Run the requests, and return the counts for each step that launches the layers."""
    card, counts = simulated.card, []
    in_graphs: dict[int, Counter] = {}

    def cost(launch) -> Counter:
        """Return a launch's cost. In a graph only attention varies, so the rest are cached."""
        if not launch.replayed or launch.name == "decode":
            return launch_costs.cost(launch)
        if id(launch) not in in_graphs:
            in_graphs[id(launch)] = launch_costs.cost(launch)
        return in_graphs[id(launch)]

    add_requests(engine, lengths, **options)
    with card.recording() as launches:
        waits = card.waits
        for _ in steps(engine):
            # Every layer starts with this kernel.
            starts = [n for n, one in enumerate(launches) if one.name == "add_and_norm"]
            if len(starts) > 1:
                costs = list(map(cost, launches))
                total = Counter()
                for own in costs:
                    total.update(own)
                counts.append(
                    StepCount(
                        launches_a_layer=starts[1] - starts[0],
                        waits=card.waits - waits,
                        costs=total,
                        seconds=sum(launch_costs.seconds(own, card.spec) for own in costs),
                    )
                )
            launches.clear()
            waits = card.waits
    return counts


def start(name: str, **settings):
    gc.collect()  # Free the previous engine's memory.
    simulated.card.become(name, processors=None)
    return engine_of_shapes(GPTJ_6B, **settings)


def decode_step_figures(**settings) -> dict[str, object]:
    """Return the launches, host waits and KV traffic of decode steps on a simulated H100."""
    engine = start("H100", adapters=["a"], max_step_tokens=16, **settings)
    waits = [
        step.waits
        for options in [
            {"temperature": 1, "top_p": 0.9},
            {"num_beams": BEAMS},
            {"logprobs": 5, "return_logits": True},
            {"adapter": "a"},
        ]
        for step in count_steps(engine, [(8, 4)] * 2, **options)
    ]
    del engine
    engine = start("H100", **settings)
    plain = count_steps(engine, [(128, 4)] * 64)[-1]
    one, four = (
        [step.costs["kv_read"] for step in count_steps(engine, [(PROMPT, NEW)], num_beams=beams)]
        for beams in (1, BEAMS)
    )
    decodes = slice(1 - NEW, None)
    crowd = count_steps(engine, [(PROMPT, NEW)] * 32, num_beams=BEAMS)
    copied = [step.costs["kv_copied"] / 1e9 for step in crowd]
    return {
        "Path": engine.runner.describe(),
        "Launches a layer": max(plain.launches_a_layer, crowd[-NEW // 2].launches_a_layer),
        "Host waits": max(waits),
        "KV read, 4 beams / 1": round(sum(four[decodes]) / sum(one[decodes]), 2),
        "The same in the last step": round(four[-1] / one[-1], 2),
        "KV copied, GB, 32 x 4 beams": round(max(copied[-NEW // 2 :]), 3),
        "The same with the prompts' forks, averaged": round(mean(copied), 3),
    }


def estimated_rates(name: str, tokens: int, **settings) -> dict[str, object]:
    """Return each load's tokens a second, if every launch ran at the GPU's published limits."""
    row: dict[str, object] = {"GPU": name}
    try:
        engine = start(name, **settings)
    except SettingsError:
        return row | dict.fromkeys(["Batch size", *(load.name for load in loads())], "refused")
    row["Batch size"] = engine.capacity.sequences
    for load in loads(tokens):
        counts = count_steps(engine, load.lengths, num_beams=load.beams)
        row[load.name] = f"{load.output_tokens / sum(step.seconds for step in counts):,.0f}"
    return row


def run(options) -> None:
    simulated.install()
    settings = {name: vars(options)[name] for name in ("dtype", "quantize", "kv_dtype", "gpu_path")}
    print(f"GPT-J-6B on a simulated GPU, with {settings}\n")
    figures = decode_step_figures(**settings)
    print_table({"A decode step on an H100": name, "Counted": n} for name, n in figures.items())

    print("Output tokens a second at each GPU's published limits: upper bounds, not measurements\n")
    cards = options.cards or CARDS
    print_table(estimated_rates(name, options.tokens, **settings) for name in cards)
