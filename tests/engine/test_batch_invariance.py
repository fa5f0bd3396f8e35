"""On a CPU, a request gets the same tokens and log-probabilities, to the bit, in any company."""

import pytest

from tests.support.engines import ask, choices, drain, load_engine, random_ids, run

pytestmark = pytest.mark.slow

PROMPT = random_ids(150)
SCORED = {"max_tokens": 12, "logprobs": 3, "ignore_eos": True}
KINDS = [{"seed": 1}, {"seed": 2, "n": 3}, {"num_beams": 3, "temperature": 0}]


def written(outputs):
    return [(output.token_ids, output.scores) for output in outputs]


@pytest.mark.parametrize(
    "precision",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"dtype": "bfloat16", "kv_dtype": "int8"},
        *({"dtype": d, "quantize": q} for d in ("float32", "bfloat16") for q in ("int8", "int4")),
    ],
    ids=str,
)
def test_alone_or_in_a_crowd(tiny_folder, precision):
    alone = load_engine(tiny_folder, speculate=0, **precision)
    expected = [written(run(alone, PROMPT, **SCORED, **kind)) for kind in KINDS]

    crowded = load_engine(tiny_folder, max_step_tokens=100, kv_cache_tokens=1024, **precision)
    ours, outputs = [], []
    for turn, kind in enumerate(KINDS):
        for other in range(9):
            seed = 1 + 9 * turn + other
            crowded.add(ask(crowded, random_ids(7 + 5 * other, seed), max_tokens=3 * other + 1))
        ours.append(ask(crowded, PROMPT, **SCORED, **kind))
        crowded.add(ours[-1])
        outputs += crowded.step() + crowded.step()
    outputs += drain(crowded)
    assert [written(choices(outputs, request)) for request in ours] == expected
    assert crowded.stats().cached_tokens
