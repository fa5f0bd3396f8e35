import re
from dataclasses import replace
from statistics import mean

import pytest

from benchmarks import gpu, gpu_kernels, gpu_loads, gpu_tuned
from benchmarks.harness import random_gptj
from serve_app.model import gpu as gpu_path
from tests.support import card as simulated
from tests.support.gpu import on_this_card, shorten_start

ON_THE_CPU = ["--tiny", "--device", "cpu", "--dtype", "float32", "--tokens", "3"]
ON_A_GPU = ["--tiny", "--tokens", "16"]


def assert_reported(report):
    """Assert that a report has the logits' error, then our rates, then transformers' rates."""
    _, logits, *lines = report.splitlines()
    assert logits.startswith("Logits differ from transformers' by at most")
    rates = [re.match(r"(.+): ([\d,.]+) tokens/s", line).groups() for line in lines]
    theirs = ["batch-1 in transformers", "batch-64 in transformers"]
    assert [name for name, _ in rates][:6] == [*gpu_loads.LOAD_NAMES, *theirs]
    assert all(float(rate.replace(",", "")) > 0 for _, rate in rates)


@pytest.fixture
def little_work(monkeypatch):
    """Shrink the benchmarks' loads and model on the simulated GPU, which is slow."""
    if simulated.installed():
        shorten_start(monkeypatch, buckets=(1,))
        few = [load._replace(lengths=[(2, 2)]) for load in gpu_loads.loads()]
        monkeypatch.setattr(gpu, "loads", lambda _: few)
        monkeypatch.setattr(gpu, "CHECKED_PROMPTS", (18,))
        monkeypatch.setattr(gpu, "SECONDS_A_FIGURE", 1e-9)
        smaller = {"vocab_size": 64, "width": 64, "inner": 64, "layers": 1, "context": 128}
        monkeypatch.setattr(random_gptj, "TINY", replace(random_gptj.TINY, **smaller))
        monkeypatch.setattr(gpu_kernels, "PRODUCT_ROWS", (1, 300))
        monkeypatch.setattr(gpu_kernels, "POINTWISE_ROWS", (2,))
        monkeypatch.setattr(gpu_tuned, "PROMPTS", (1, 20))
        monkeypatch.setattr(gpu_tuned, "NEW_TOKENS", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [[], ["--quantize", "int4", "--kv-dtype", "int8"], ["--quantize", "fp8"]]
)
def test_it_checks_the_logits_and_then_prints_every_load(capsys, precision):
    gpu.main([*ON_THE_CPU, "--transformers", *precision])
    assert_reported(capsys.readouterr().out)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "precision",
    [
        [],
        ["--quantize", "int8"],
        ["--quantize", "int4", "--kv-dtype", "int8"],
        ["--quantize", "fp8"],
    ],
    ids=str,
)
@pytest.mark.usefixtures("little_work")
def test_it_does_so_on_a_gpu(request, capsys, precision):
    if "fp8" in precision:
        request.getfixturevalue("fp8_card")
    gpu.main([*ON_A_GPU, "--transformers", *precision])
    report = capsys.readouterr().out
    assert "Triton kernels" in report and "CUDA graphs" in report
    assert_reported(report)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.warns
@pytest.mark.usefixtures("little_work")
def test_a_fall_back_is_a_failure_that_still_gives_its_figures(monkeypatch, capsys):
    monkeypatch.setattr(gpu_path, "check_graphs", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="a fast path failed"):
        gpu.main([*ON_A_GPU, "--loads", "batch-1"])
    report = capsys.readouterr().out
    assert report.startswith("FAILED: CUDA graphs failed their check") and "batch-1: " in report


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("little_work", "fp8_card")
def test_each_kernel_is_timed_against_the_gpus_own_limits(capsys):
    gpu_kernels.main(["--tiny"])
    report = capsys.readouterr().out
    assert re.search(r"moves [\d,]+ GB/s", report) and "TFLOP/s in fp8" in report
    timed = set(re.findall(r"^(.+), .+: [\d,.]+ us, \d+% of \w+", report, re.MULTILINE))
    attention = ("decode", "shared", "prefill")
    assert timed == {
        *(
            f"{kind} attention, {cache} cache"
            for kind in attention
            for cache in ("float16", "int8")
        ),
        *(f"{scheme} products" for scheme in ("float16", "fp8", "int8", "int4")),
        *("add_and_norm", "rotate_and_store", "merge_and_activate", "sample_tokens"),
    }
    assert re.search(r"int4 products, 1 rows: .* times float16's speed", report)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("little_work")
def test_llm_starts_tuned_and_gives_transformers_tokens(monkeypatch, capsys, tmp_path):
    for name, value in on_this_card(tmp_path).items():
        monkeypatch.setenv(name, value)
    gpu_tuned.main(["--tiny", "--seconds", "90"])
    report = capsys.readouterr().out
    assert "Triton kernels tuned for this GPU, CUDA graphs" in report
    assert re.search(r"^[1-9]\d* of \d+ tokens are transformers' own", report, re.MULTILINE)


def test_the_mlperf_load_has_that_tasks_lengths():
    prompts, outputs = zip(*gpu_loads.loads()[-1].lengths, strict=True)
    assert mean(prompts) == pytest.approx(900, rel=0.05) and max(prompts) <= 1919
    assert mean(outputs) == pytest.approx(69, rel=0.05)
    assert min(outputs) >= 30 and max(outputs) <= 128


def test_wrong_logits_are_not_timed(monkeypatch):
    right = gpu.Ours.forced_logits
    monkeypatch.setattr(gpu.Ours, "forced_logits", lambda *args: right(*args).roll(1, 0))
    with pytest.raises(SystemExit, match="nothing was timed"):
        gpu.main(ON_THE_CPU)
