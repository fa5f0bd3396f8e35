"""The checks and the memory plan that come before Ray starts."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from serve_app.cluster.preflight import Outlook, check_start, plan_store
from serve_app.errors import GptjError
from serve_app.loading import build_engine, pack_for_sharing, prepare
from serve_app.model.config import BLOCK_SIZE, GPTJ_6B, PREFIX_CACHE_BYTES
from serve_app.model.machine import host_memory
from serve_app.settings.engine import EngineSettings
from tests.support.engines import STORY, load_engine, run


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "./my-finetun"}, "does not exist"),
        ({"model": "{empty}"}, "has no config.json"),
        ({"model": "{bare}"}, "has no weights"),
        ({"lora": "{empty}"}, "has no adapter_config.json"),
        ({"tokenizer": "./nowhere"}, "does not exist"),
        ({"soft_prompts": ["nowhere.npy"]}, "soft prompt nowhere.npy does not exist"),
        ({"training_config": "nowhere.json"}, "JSON nowhere.json does not exist"),
        ({"revision": "v2"}, "only a hub model has revisions"),
        ({"tensor_parallel": 3}, "does not divide"),
        ({"attention_window": 4096}, "at most 2048"),
    ],
)
def test_refusals(offline_folder, tmp_path, given, message):
    folders = {name: tmp_path / name for name in ("empty", "bare")}
    for folder in folders.values():
        folder.mkdir()
    shutil.copy(offline_folder / "config.json", folders["bare"])
    given = {k: v.format(**folders) if isinstance(v, str) else v for k, v in given.items()}
    with pytest.raises(GptjError, match=message):
        check_start(
            EngineSettings.model_validate({"model": offline_folder, "device": "cpu"} | given)
        )


def test_weights_beyond_memory_are_refused(offline_folder, monkeypatch):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 10**6)
    with pytest.raises(GptjError, match="too little memory"):
        check_start(EngineSettings(model=str(offline_folder), device="cpu"))


def test_it_needs_no_torch(offline_folder):
    program = f"""import sys
from serve_app.cluster.preflight import EngineSettings, check_start
config = check_start(EngineSettings(model="{offline_folder}", device="cpu")).config
print(config.width, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"512", b"False"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ray's own size is kept")
@pytest.mark.parametrize(
    ("memory_gb", "shared_gb", "given", "holds", "packed"),
    [
        (64, 32, {}, True, True),
        (64, 32, {"tensor_parallel": 2}, True, False),
        (24, 13, {"device": "cuda"}, True, False),
        (24, 13, {"quantize": "int8"}, True, True),
        (6, 4, {"quantize": "int4"}, True, True),
        (24, 13, {"pack_weights": False}, True, False),
        (16, 8, {"quantize": "int8"}, True, True),
        (24, 13, {"dtype": "float16"}, True, True),
        (12, 8, {"quantize": "fp8"}, False, False),
        (14, 13, {"device": "cuda"}, False, False),
        (64, 0.064, {}, False, False),
    ],
)
def test_the_store_holds_gptj_6b_if_it_can(monkeypatch, memory_gb, shared_gb, given, holds, packed):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: memory_gb * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=shared_gb * 10**9))
    plan = plan_store(Outlook(EngineSettings(**{"device": "cpu"} | given), GPTJ_6B), replicas=1)
    weights = {"int4": 3.4e9, "int8": 6.26e9}.get(given.get("quantize"), 12.1e9)
    assert ((plan.size or 0) > weights, plan.packed) == (holds, packed)


@pytest.mark.parametrize(
    "given", [{}, {"dtype": "bfloat16", "quantize": "int8"}, {"quantize": "int4"}]
)
@pytest.mark.slow
def test_weights_packed_ahead_are_used_where_they_lie_with_the_same_logits(offline_folder, given):
    info, parts = pack_for_sharing(*prepare(EngineSettings(model=str(offline_folder), **given)))
    parts = list(parts)
    shared, private = build_engine(info, parts), load_engine(offline_folder, **given)
    placed = shared.runner.model.output.matrix
    assert placed.weight.data_ptr() == parts[-1].output.weight.data_ptr()
    options = {"max_tokens": 4, "temperature": 0, "return_logits": True}
    (found,), (expected,) = run(shared, STORY, **options), run(private, STORY, **options)
    assert (found.logits == expected.logits).all()


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_machines_replicas_share_one_budget_for_their_caches(
    offline_folder, monkeypatch, replicas
):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 10**9)
    info, parts = prepare(EngineSettings(model=str(offline_folder)))
    blocks = build_engine(info, parts, replicas_here=replicas).stats().kv_blocks
    token_bytes = info.config.kv_bytes_per_token(4) + PREFIX_CACHE_BYTES
    assert 0.29e9 < replicas * blocks * BLOCK_SIZE * token_bytes <= 0.3e9
