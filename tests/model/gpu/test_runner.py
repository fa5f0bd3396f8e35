"""Start-up, memory and the steps that graphs replay."""

import gc
import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.errors import SettingsError
from serve_app.model import gpu as gpu_path
from serve_app.model.adapters.weights import Factors
from serve_app.model.config import GPTJ_6B
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu import checks, gpu_runner, memory
from serve_app.model.gpu import runner as executor_module
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.plain.backend import Backend
from serve_app.model.residual import Read, Taps
from serve_app.model.runner import LOGIT_ROWS, LocalRunner
from serve_app.settings.engine import EngineSettings
from tests.support.gpu import SMALL, random_parts, shorten_start
from tests.support.taps import every_kind_of_edit, every_state, random_edit

pytest.importorskip("triton")

from serve_app.model.gpu.fp8 import Fp8Backend
from serve_app.model.gpu.fused import FusedBackend
from tests.support.card import kernels as simulated_kernels

CONFIG = replace(SMALL, layers=2)
pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def start(config=CONFIG, dtype=torch.float32, parts=None, **given):
    settings = EngineSettings(**{"max_batch_size": 2, "max_step_tokens": 24} | given)
    parts = parts or random_parts(config, dtype, settings.quantize)
    return gpu_runner(config, parts, dtype, settings)


def reference(blocks):
    backend = Backend(CONFIG, torch.device("cpu"), torch.float32, sinks=4)
    return LocalRunner(GPTJ(backend, random_parts(CONFIG)), blocks)


def step(*spans, **changes):
    batch = dummy_batch(spans, 4)
    tokens = np.random.default_rng(len(batch.tokens)).integers(45, size=len(batch.tokens))
    return replace(batch, tokens=tokens, **changes)


@pytest.fixture(scope="module")
def runner():
    return start(kv_cache_tokens=160)


@pytest.fixture
def quick_checks(monkeypatch):
    """Shorten the kernels' check at start. The `runner` fixture goes through the full check."""
    shorten_start(monkeypatch)
    check = checks.check_attention
    monkeypatch.setattr(
        checks, "check_attention", lambda fused, plain, _: check(fused, plain, [Span(3, 1)])
    )


def test_it_starts_on_the_fast_path(runner):
    assert runner.describe() == "Triton kernels, CUDA graphs up to 24 tokens"
    assert runner.blocks == 11


@torch.inference_mode()
def test_steps_match_the_portable_executor_and_write_only_their_own_slots(runner):
    plain = reference(runner.blocks)
    runner.kv.copy_(plain.kv.normal_(generator=torch.manual_seed(0)))
    choices = Span(20, 1, branches=3, prefix=18)
    soft = {"override_rows": np.array([1]), "overrides": np.ones((1, 32), np.float32)}
    steps = [
        (step(Span(20, 3), Span(33, 1), output_rows=np.array([3, 0, 2])), True),
        (step(Span(7, 1), Span(90, 2, window=16)), True),  # One row of the last step is now spare.
        (step(Span(17, 1), copies=np.array([[1, 2], [2, 1]])), True),
        (step(Span(0, 2, bidirectional=2)), True),
        (step(choices, Span(3, 1)), True),
        (step(Span(0, 2), **soft), False),
        (step(Span(0, 18), Span(5, 1)), True),
        (step(Span(0, 24), Span(5, 1)), False),
        (step(Span(0, 24), choices), False),
    ]
    for batch, graphed in steps:
        assert runner.graphs.takes(batch) == graphed
        found, expected = runner.logits(runner.run(batch)), plain.logits(plain.run(batch))
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(runner.kv[:, :, 1:].cpu(), plain.kv[:, :, 1:])


@torch.inference_mode()
def test_a_graphed_step_is_one_copy_in_and_reads_nothing_back(card, runner):
    waits, copies = card.waits, card.copies_begun
    with card.recording() as launches:
        runner.run(step(Span(4, 1), Span(9, 2)))
    assert (card.waits - waits, card.copies_begun - copies) == (0, 1)
    layer = ["add_and_norm", "addmm", "rotate_and_store", "decode", "merge_and_activate", "addmm"]
    assert [launch.name for launch in launches if launch.replayed] == [*layer * 2, "add_"]


@torch.inference_mode()
def test_steps_with_taps_match_the_cpus_in_a_graph_and_outside_one(runner):
    plain = reference(runner.blocks)
    runner.kv.copy_(plain.kv.normal_(generator=torch.manual_seed(0)))
    batch, edits = step(Span(20, 4), Span(33, 1)), every_kind_of_edit(2, 5, 32)
    overflowing = [random_edit(1, "add", [2], 32, scale=1e20)]
    too_many = [Read(1, np.zeros(2049, np.int64))]
    for tapped, graphed in [
        (every_state(batch, edits, 2), True),
        (every_state(batch, overflowing, 2), True),
        (replace(batch, taps=Taps([], [Read(2, np.array([4, 1, 4]))], 2)), True),
        (replace(batch, taps=Taps(edits, too_many, 2)), False),
        (every_state(batch, edits + overflowing, 1), False),
    ]:
        assert runner.graphs.takes(tapped) == graphed
        found, expected = runner.run(tapped).cpu(), plain.run(tapped)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, equal_nan=True)
        torch.testing.assert_close(runner.kv[:, :, 1:].cpu(), plain.kv[:, :, 1:])


@torch.inference_mode()
def test_taps_add_one_launch_a_layer_to_a_graph_and_no_wait(card, runner):
    batch = every_state(step(Span(4, 1)), [random_edit(1, "add", [0], 32)], 2)
    runner.run(batch)  # This captures the graph.
    waits = card.waits
    with card.recording() as launches:
        runner.run(batch)
    replayed = [launch.name for launch in launches if launch.replayed]
    assert replayed[1::7] == ["tap"] * 3 and len(replayed) == 1 + 3 + 2 * 6
    runner.run(replace(batch, taps=batch.taps._replace(depth=1, reads=[])))  # This has no graph.
    assert card.waits == waits


@pytest.mark.warns
def test_a_graph_with_taps_that_fails_its_check_gives_way_to_its_kernels(
    card, runner, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    batch = every_state(step(Span(0, 2)), [random_edit(1, "add", [0], 32)], 2)
    for _ in range(2):
        found, expected = runner.run(batch).cpu(), reference(2).run(batch)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    [warning] = caplog.messages
    assert "graph with taps failed its check" in warning


@torch.inference_mode()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_graphs_have_room_for_the_most_tiles_and_partial_results(card, monkeypatch, dtype):
    """Every row has a prefix or a sink tile, and every history is cut into pieces."""
    card.become("A100", processors=4)
    shorten_start(monkeypatch, buckets=(4,))
    runner, plain = start(dtype=dtype, kv_cache_tokens=640), reference(41)
    runner.kv.copy_(plain.kv.normal_(generator=torch.manual_seed(0)))
    for spans in [
        [Span(500, 1, branches=4, prefix=490)],
        [Span(200, 1, window=64)] * 4,
        [Span(300, 1), Span(2, 1), Span(70, 1, branches=2, prefix=16)],
    ]:
        batch = step(*spans)
        assert runner.graphs.takes(batch)
        checks.compare("a step", runner.run(batch).cpu(), plain.run(batch), dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "given"),
    [
        ("T4", torch.float16, {"quantize": "int4"}),
        ("A100", torch.bfloat16, {"quantize": "int8"}),
        ("H100", torch.float16, {"quantize": "fp8", "kv_dtype": "int8"}),
    ],
)
def test_the_check_runs_every_variant_of_a_kernel_that_is_served(
    card, monkeypatch, name, dtype, given
):
    card.become(name)
    shorten_start(monkeypatch, buckets=(2,))
    check, checked = checks.check_kernels, set()

    def watched(*arguments):
        simulated_kernels.compiled.clear()
        check(*arguments)
        checked.update(simulated_kernels.compiled)

    monkeypatch.setattr(gpu_path, "check_kernels", watched)
    runner = start(replace(CONFIG, inner=64), dtype, kv_cache_tokens=640, **given)
    card.profiling = True  # The launches are noted, and no kernel need run.
    group = Span(20, 1, branches=3, prefix=18, beams=True)
    try:
        for rows in (1, 3, 9, 17, 33, 65, 129, 257):
            for spans in ([Span(0, rows)], [Span(70, rows, window=16), group]):
                runner.logits(runner.run(step(*spans))[:LOGIT_ROWS])
    finally:
        card.profiling = False
    assert {variant[0].__name__ for variant in checked} >= {"decode", "product", "restore"}
    assert simulated_kernels.compiled == checked


@pytest.mark.warns
def test_a_head_that_must_be_widened_at_every_step_is_reported(monkeypatch, caplog):
    def without_out_dtype(*_, **__):
        raise NotImplementedError("no kernel for mm.dtype")

    monkeypatch.setattr(torch, "mm", without_out_dtype)
    runner = start(dtype=torch.float16, gpu_path="plain")
    batch, plain = step(Span(0, 3)), reference(2)
    found, expected = runner.logits(runner.run(batch)), plain.logits(plain.run(batch))
    checks.compare("logits", found.cpu(), expected, torch.float16)
    [warning] = caplog.messages
    assert "no kernel for mm.dtype" in warning and "widening the head" in warning


@pytest.mark.parametrize("sequences", [1, 9])
def test_a_plain_step_does_not_wait_and_copies_no_more_for_more_sequences(card, sequences):
    runner = start(gpu_path="plain", kv_cache_tokens=160)
    assert runner.describe() == "plain torch"
    waits, copies = card.waits, card.copies_begun
    runner.run(step(*[Span(4, 1)] * sequences))
    assert (card.waits - waits, card.copies_begun - copies) == (0, 3)


def test_an_adapter_is_loaded_in_two_copies_and_no_wait(card):
    runner = start(gpu_path="plain", adapters=["a", "b"], max_adapter_rank=2)
    ones = np.ones((2, 32), np.float32)
    load = runner.stage_adapter({(1, "v"): Factors(ones, 2 * ones[:, 0], 3 * ones)})
    waits, copies = card.waits, card.copies_begun
    load(1)
    assert (card.waits - waits, card.copies_begun - copies) == (0, 2)
    for place, stacks in runner.model.adapters.stacks.items():
        for value, stack in enumerate(stacks, 1):
            expected = torch.zeros(stack.shape)
            expected[8:10] = value if place == (1, "v") else 0
            assert torch.equal(stack.cpu(), expected)


@torch.inference_mode()
def test_blocks_are_copied_a_few_layers_at_a_time(monkeypatch):
    monkeypatch.setattr(executor_module, "COPY_BYTES", 1)
    runner = start(gpu_path="plain", kv_cache_tokens=64)
    before = runner.kv.normal_().clone()
    runner.run(step(Span(0, 1), copies=np.array([[2, 3], [3, 4]])))
    assert torch.equal(runner.kv[:, :, 3:], before[:, :, 2:4])


@pytest.mark.warns
def test_without_triton_it_warns_and_runs_plain_torch(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    runner = start()
    assert runner.describe() == "plain torch"
    assert "Triton is not installed" in caplog.text
    batch, plain = step(Span(0, 9)), reference(2)
    torch.testing.assert_close(runner.run(batch).cpu(), plain.run(batch), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize(
    ("method", "named"),
    [("norm", "LayerNorm"), ("attend_and_activate", "attention"), ("multiply_packed", "an int8")],
)
@pytest.mark.warns
def test_a_kernel_that_disagrees_is_dropped(monkeypatch, caplog, method, named):
    right = getattr(FusedBackend, method)
    monkeypatch.setattr(FusedBackend, method, lambda *args: right(*args) * 1.01)
    assert start(quantize="int8").describe() == "plain torch"
    assert caplog.records[-1].levelno == logging.WARNING
    assert f"Disagreement: {named}" in caplog.text


@pytest.mark.warns
def test_a_prefill_kernel_that_goes_wrong_only_after_300_queries_is_noticed(monkeypatch, caplog):
    def attend_and_activate(self, fused, cache, batch, plan):
        mixed = Backend.attend_and_activate(self, fused, cache, batch, plan)
        mixed[300:] *= 1.01 if self.tuning.prefill else 1
        return mixed

    monkeypatch.setattr(FusedBackend, "plan", Backend.plan)
    monkeypatch.setattr(FusedBackend, "attend_and_activate", attend_and_activate)
    assert start(gpu_path="kernels").describe() == "Triton kernels for decode only"
    assert "Disagreement: attention" in caplog.text


@pytest.mark.warns
def test_a_prefill_kernel_that_does_not_compile_leaves_the_others(monkeypatch, caplog):
    def check(fused, plain, int8):
        if fused.tuning.prefill:
            raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(gpu_path, "check_kernels", check)
    assert start(gpu_path="kernels").describe() == "Triton kernels for decode only"
    assert "out of resource: shared memory" in caplog.text


@pytest.mark.warns
@pytest.mark.usefixtures("quick_checks", "fp8_card")
def test_fp8_products_that_disagree_give_way_to_restored_weights(monkeypatch, caplog):
    right = Fp8Backend.linear
    monkeypatch.setattr(
        Fp8Backend, "linear", lambda *args, **how: lambda x: right(*args, **how)(x) * 1.1
    )
    runner = start(dtype=torch.float16, quantize="fp8")
    assert runner.describe() == "Triton kernels, CUDA graphs up to 4 tokens"
    assert "restoring the FP8 weights" in caplog.text


@pytest.mark.warns
@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda hidden, calls: hidden.sum().item(), "capturing"),
        (lambda hidden, calls: hidden.mul_(len(calls)), "Disagreement: the graph"),
    ],
    ids=["reads the device", "records a changing Python value"],
)
def test_graphs_that_fail_are_dropped(card, monkeypatch, caplog, fault, named):
    transform, calls = GPTJ.transform, []

    def faulty(model, hidden, *rest):
        calls.append(None)
        fault(hidden, calls)
        return transform(model, hidden, *rest)

    monkeypatch.setattr(GPTJ, "transform", faulty)
    assert start().describe() == "Triton kernels"
    assert "CUDA graphs failed their check on the simulated A100" in caplog.text
    assert named in caplog.text


def test_a_kernel_that_breaks_the_context_ends_the_start(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("an illegal memory access was encountered")

    def check(*_):
        monkeypatch.setattr(torch, "ones", broken)
        broken()

    monkeypatch.setattr(gpu_path, "check_kernels", check)
    with pytest.raises(SettingsError, match=r"illegal memory.*start again with gpu_path=plain"):
        start()


@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize("tokens", [16, 208])
def test_the_check_of_the_graphs_stays_inside_a_small_cache(monkeypatch, tokens):
    shorten_start(monkeypatch, buckets=(2, 208))
    load = DecodeGraphs.load

    def watched(graphs, batch):
        assert batch.block_tables.max() <= tokens // 16
        return load(graphs, batch)

    monkeypatch.setattr(DecodeGraphs, "load", watched)
    monkeypatch.setattr(GPTJ, "transform", lambda model, hidden, *_: hidden.add_(1))
    assert "CUDA graphs" in start(kv_cache_tokens=tokens, max_step_tokens=256).describe()


@pytest.mark.parametrize(
    ("name", "given", "advice"),
    [
        ("T4", {"dtype": torch.bfloat16}, "T4 has no bfloat16; use dtype=float16"),
        ("A10G", {"quantize": "fp8"}, "A10G has no FP8; use quantize=int8"),
    ],
)
def test_a_gpu_refuses_a_format_that_it_lacks(card, name, given, advice):
    card.become(name)
    with pytest.raises(SettingsError, match=advice):
        start(**given)


def test_weights_that_cannot_fit_are_refused_unread(card):
    card.become("T4", memory=card.used + 2**33)
    unread = iter(lambda: pytest.fail("a part was read"), None)
    with pytest.raises(SettingsError, match=r"need 11.3 GiB, and 8.0 GiB is free.*quantize=int8"):
        start(GPTJ_6B, torch.float16, unread)


@pytest.mark.parametrize("path", ["plain", "kernels"])
def test_running_out_while_loading_is_one_clear_error(card, path):
    gc.collect()
    # Room for the rotary table and the weights, and none for a check or a step.
    card.become("T4", memory=card.used + 2**20 + 100_000)
    with pytest.raises(SettingsError, match="Too little memory on the simulated T4"):
        start(gpu_path=path)


def test_the_cache_gets_what_the_worst_step_and_sampling_leave(monkeypatch):
    peak, block = 1000, 2 * 2 * 16 * 32 * 4
    kept = peak + 11 * LOGIT_ROWS * 45 * 4 + memory.COPY_BYTES + memory.UNTRACKED_BYTES
    monkeypatch.setattr(Gpu, "peak_bytes", lambda *_: peak)

    def with_room_for(blocks, **given):
        monkeypatch.setattr(Gpu, "free_bytes", lambda _: kept + blocks * block)
        return start(gpu_path="plain", **given)

    assert with_room_for(30).blocks == 30
    assert with_room_for(10**6).blocks == 2 * 16 * 4 + 1
    assert with_room_for(4, kv_cache_tokens=48).blocks == 4
    with pytest.raises(SettingsError, match="room for 48 tokens, and one full sequence has 64"):
        with_room_for(4)
    with pytest.raises(SettingsError, match="464 tokens, and kv_cache_tokens asks for 465"):
        with_room_for(30, kv_cache_tokens=465)


@pytest.mark.parametrize(("step_tokens", "profiled"), [(16, [64]), (100, [64, 36])])
def test_the_profiled_step_is_at_least_a_whole_prompt(monkeypatch, step_tokens, profiled):
    seen, transform = [], GPTJ.transform

    def watched(model, hidden, kv, batch, plan):
        seen.append(batch.lengths.tolist())
        return transform(model, hidden, kv, batch, plan)

    monkeypatch.setattr(GPTJ, "transform", watched)
    start(gpu_path="plain", max_step_tokens=step_tokens)
    assert seen == [profiled]


@pytest.mark.usefixtures("fp8_card")
@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4", "fp8"])
def test_graphs_pass_their_check_at_28_layers(monkeypatch, quantize, kv_dtype):
    # The interpreter is quicker over the integer products' tiles than over their single rows.
    rows = 3 if quantize.startswith("int") else 2
    shorten_start(monkeypatch, buckets=(rows,))
    # The kernels' own checks do not depend on the depth, and `test_precisions.py` runs them.
    monkeypatch.setattr(gpu_path, "check_kernels", lambda *_: None)
    config = replace(SMALL, layers=28, inner=64)
    runner = start(config, torch.float16, quantize=quantize, kv_dtype=kv_dtype)
    products = ", FP8 products" if quantize == "fp8" else ""
    assert runner.describe() == f"Triton kernels{products}, CUDA graphs up to {rows} tokens"


def test_a_hundred_adapters_take_the_memory_of_those_that_may_be_loaded():
    def held(count):
        given = {"adapters": ["a"] * count, "max_loaded_adapters": 4, "max_adapter_rank": 8}
        stacks = start(gpu_path="plain", **given).model.adapters.stacks
        return sum(tensor.nbytes for factors in stacks.values() for tensor in factors)

    assert held(100) == held(4) == 2 * held(2)
