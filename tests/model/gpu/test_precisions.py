"""Every `dtype`, `quantize`, `kv_dtype` and `gpu_path`, through the engine."""

import itertools

import numpy as np
import pytest
import torch

from benchmarks.cards import CARDS
from serve_app.loading import build_engine, prepare
from serve_app.model.gptj import GPTJ
from serve_app.model.plain.backend import Backend
from serve_app.model.precision import torch_dtype
from serve_app.model.runner import LocalRunner
from serve_app.settings.engine import EngineSettings
from tests.support import card as simulated
from tests.support.adapters import save_adapter
from tests.support.engines import reference, reference_logits, run
from tests.support.gpu import shorten_start
from tests.support.taps import every_state, prompts_batch, random_edit

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PROMPT, FORCED = list(range(40, 61)), 7
CASES = [
    ("T4", "float16", "none", "auto", "graphs"),
    ("T4", "float16", "int8", "int8", "graphs"),
    ("T4", "float32", "int4", "auto", "kernels"),
    ("T4", "float32", "int8", "int8", "plain"),
    ("A10G", "bfloat16", "none", "int8", "kernels"),
    ("A10G", "float16", "int4", "int8", "plain"),
    ("A100", "bfloat16", "int4", "auto", "graphs"),
    ("A100", "bfloat16", "int8", "auto", "kernels"),
    ("A100", "float32", "none", "auto", "plain"),
    ("L4", "float16", "fp8", "auto", "kernels"),
    ("L4", "bfloat16", "fp8", "auto", "plain"),
    ("H100", "float16", "fp8", "int8", "graphs"),
    ("H100", "float32", "fp8", "auto", "graphs"),
]
ROUNDING = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
"""The error allowed in a row of logits, as a share of its norm."""
QUANTISATION = {"none": 0, "auto": 0, "int8": 0.03, "int4": 0.3, "fp8": 0.15}


def test_the_cases_hold_every_pair_of_values():
    for first, second in itertools.combinations(list(zip(*CASES, strict=True))[1:], 2):
        assert len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))


def logits(engine, **options):
    """Return the logits of the prompt, and of two decode steps of two choices."""
    given = {"n": 2, "max_tokens": 3, "logit_bias": {FORCED: 100}, "return_logits": True}
    first, second = run(engine, PROMPT, **given, **options)
    return np.concatenate([first.prompt_logits, first.logits[1:], second.logits[1:]])


def expected_from(all_rows):
    return np.concatenate([all_rows, all_rows[-2:]])


def error(found, expected):
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def prepared(request, monkeypatch, name, **given):
    if simulated.installed():
        request.getfixturevalue("card").become(name)
    elif torch.cuda.get_device_capability() < CARDS[name].capability:
        pytest.skip(f"needs at least an {name}")
    shorten_start(monkeypatch, buckets=(1, 2))
    folder = request.getfixturevalue("narrow_folder")
    card, parts = prepare(EngineSettings(model=folder, device="cuda", kv_cache_tokens=64, **given))
    return card, list(parts)


@pytest.mark.parametrize(("name", "dtype", "quantize", "kv_dtype", "gpu_path"), CASES)
def test_logits(request, monkeypatch, narrow_folder, name, dtype, quantize, kv_dtype, gpu_path):
    given = {"dtype": dtype, "quantize": quantize, "kv_dtype": kv_dtype, "gpu_path": gpu_path}
    card, parts = prepared(request, monkeypatch, name, **given)
    engine = build_engine(card, parts)
    kernels = "Triton kernels, FP8 products" if quantize == "fp8" else "Triton kernels"
    paths = {"graphs": f"{kernels}, CUDA graphs up to 2 tokens", "kernels": kernels}
    assert engine.runner.describe() == paths.get(gpu_path, "plain torch")
    assert ("sampling in one kernel" in engine.describe()) == (gpu_path != "plain")
    found = logits(engine)

    exact = expected_from(reference_logits(narrow_folder, [*PROMPT, FORCED, FORCED]).numpy())
    assert error(found, exact) < ROUNDING[dtype] + QUANTISATION[quantize] + QUANTISATION[kv_dtype]
    # With the same rounded weights on the CPU, only a value between two levels can differ much.
    int8_cache = kv_dtype == "int8"
    portable = Backend(card.config, torch.device("cpu"), torch_dtype(dtype), int8_cache=int8_cache)
    on_the_cpu = LocalRunner(GPTJ(portable, parts), 8)
    same_weights = logits(build_engine(card, (), on_the_cpu))
    levels = 0.1 if quantize == "fp8" else 0.01 * int8_cache
    assert error(found, same_weights) < ROUNDING[dtype] + levels

    steered = every_state(prompts_batch([1]), [random_edit(1, "add", [0], 32)], depth=2)
    states = [runner.run(steered).cpu().numpy() for runner in (engine.runner, on_the_cpu)]
    assert error(*states) < ROUNDING[dtype] + levels


def test_an_adapter_over_fp8_weights(request, monkeypatch, narrow_folder, tmp_path):
    pytest.importorskip("peft")
    tuned = save_adapter(reference(narrow_folder), tmp_path / "a", r=4, target_modules="all-linear")
    given = {"dtype": "float16", "quantize": "fp8", "adapters": [str(tmp_path / "a")]}
    engine = build_engine(*prepared(request, monkeypatch, "H100", **given))
    assert engine.runner.describe() == "Triton kernels, FP8 products, CUDA graphs up to 2 tokens"
    expected = expected_from(tuned(torch.tensor([[*PROMPT, FORCED, FORCED]])).logits[0].numpy())
    assert error(logits(engine, adapter="a"), expected) < QUANTISATION["fp8"]
    assert error(logits(engine), expected) > 3 * QUANTISATION["fp8"]
