"""What a step launches at GPT-J-6B's shapes, as `benchmarks.gpu --count` counts it."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from benchmarks import gpu, gpu_count, host_time
from benchmarks.cards import CARDS
from benchmarks.gpu_count import count_steps, start
from benchmarks.gpu_loads import add_requests, steps
from serve_app.model.config import GPTJ_6B
from serve_app.model.gpu import graphs

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("card")]


@pytest.fixture
def two_layers(monkeypatch):
    monkeypatch.setattr(gpu_count, "GPTJ_6B", replace(GPTJ_6B, layers=2))
    monkeypatch.setattr(graphs, "BUCKETS", (1, 4, 64, 128))


@pytest.mark.parametrize(("quantize", "kv_dtype"), [("none", "auto"), ("fp8", "int8")])
def test_a_decode_step_is_within_its_budget(monkeypatch, quantize, kv_dtype):
    monkeypatch.setattr(graphs, "BUCKETS", (1, 4, 64, 128))
    figures = gpu_count.decode_step_figures(quantize=quantize, kv_dtype=kv_dtype)
    products = ", FP8 products" if quantize == "fp8" else ""
    assert figures["Path"] == f"Triton kernels{products}, CUDA graphs up to 128 tokens"
    assert figures["Launches a layer"] == 6
    assert figures["Host waits"] == 1
    assert 1 < figures["KV read, 4 beams / 1"] <= 1.35
    assert figures["KV copied, GB, 32 x 4 beams"] == 0
    assert 0 < figures["The same with the prompts' forks, averaged"] < 0.2


@pytest.mark.usefixtures("two_layers")
def test_choices_read_their_prompt_once_too():
    engine = start("A10G")
    one, four = (count_steps(engine, [(900, 3)], n=n, temperature=1)[-1].costs for n in (1, 4))
    token = 2 * 2 * 4096 * 2
    assert (one["kv_read"], four["kv_read"]) == (902 * token, (899 + 4 * 3) * token)


@pytest.mark.usefixtures("two_layers")
def test_a_step_is_counted_as_its_weights_and_little_more():
    step = count_steps(start("H100"), [(8, 3)])[-1]
    weights = 2 * 12 * 4096**2 + 50400 * 4096
    assert step.costs["bytes"] == pytest.approx(2 * weights, rel=0.01)
    assert step.costs["flops"] == pytest.approx(2 * weights, rel=0.01)
    assert step.seconds == pytest.approx(2 * weights / CARDS["H100"].bandwidth, rel=0.01)


@pytest.mark.parametrize(
    ("name", "given", "batch", "largest_graph"),
    [
        ("T4", {}, 128, 256),
        ("A10G", {}, 128, 256),
        ("H100", {}, 576, 576),
        ("H100", {"kv_dtype": "int8"}, 1024, 1024),
        ("H100", {"kv_cache_tokens": 4096}, 128, 256),
        ("H100", {"max_batch_size": 300}, 300, 576),
    ],
)
def test_the_batch_and_its_graphs_are_sized_from_the_gpus_memory(
    monkeypatch, name, given, batch, largest_graph
):
    monkeypatch.setattr(graphs, "BUCKETS", (256, 576, 1024))
    engine = start(name, **given)
    assert engine.capacity.sequences == batch
    assert engine.runner.describe() == f"Triton kernels, CUDA graphs up to {largest_graph} tokens"


def test_the_largest_steps_fit_in_what_a_full_cache_leaves(card, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (1024,))
    engine = start("H100", quantize="fp8", kv_dtype="int8")
    assert card.total - card.used < 2 * 2**30
    counts = count_steps(engine, [(2, 3)] * 1024, temperature=1, typical_p=0.5, logprobs=5)
    counts += count_steps(engine, [(2040, 2)], prefix_lm=True)
    assert engine.stats().generated_tokens == 3 * 1024 + 2 and len(counts) > 3


@pytest.mark.usefixtures("two_layers")
def test_the_command_prints_the_counts_and_a_bound_for_each_gpu(capsys):
    gpu.main(["--count", "--quantize", "fp8", "--tokens", "2", "--cards", "T4", "L4"])
    report = capsys.readouterr().out
    assert "| Launches a layer | 6 |" in report and "upper bounds" in report
    assert "| T4 | refused |" in report and "| L4 | 1024 | " in report
    assert "TensorRT" not in report


@pytest.mark.usefixtures("two_layers")
@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_a_decode_step_of_256_rows_restores_no_weights(card, monkeypatch, quantize):
    monkeypatch.setattr(graphs, "BUCKETS", (256,))
    engine = start("H100", quantize=quantize)
    with card.recording() as launches:
        add_requests(engine, [(1, 3)] * 256)
        list(steps(engine))
    heads = [one for one in launches if one.arguments.get("outputs") == GPTJ_6B.vocab_size]
    assert len(heads) == 3 and "restore" not in {launch.name for launch in launches}
    assert count_steps(engine, [(1, 3)] * 256)[-1].launches_a_layer == 6


@pytest.mark.usefixtures("two_layers")
def test_the_hosts_time_is_measured(monkeypatch):
    monkeypatch.setattr(host_time, "ROUNDS", 1)
    row = host_time.measure(start("H100"), "64 sequences")
    assert float(row["The host's time, ms"].split()[0]) > 0
