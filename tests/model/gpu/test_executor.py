"""Start-up, memory and the steps that graphs replay, on a GPU or the CPU in its place."""

import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from serve_app.errors import SettingsError
from serve_app.model import gpu as gpu_path
from serve_app.model.config import GPTJ_6B
from serve_app.model.executor import LOGIT_ROWS, LocalExecutor
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu import checks, gpu_executor, memory
from serve_app.model.gpu import executor as executor_module
from serve_app.model.plain.backend import Backend
from serve_app.model.samples import Span, sample_batch
from serve_app.settings.engine import EngineSettings
from tests.support.gpu import SMALL, HostGpu, best_gpu, random_parts

pytest.importorskip("triton")

from serve_app.model.gpu.fused import FusedBackend

CONFIG = replace(SMALL, layers=2)
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def start(gpu=None, config=CONFIG, dtype=torch.float32, parts=None, **given):
    settings = EngineSettings(**{"max_batch_size": 2, "max_step_tokens": 24} | given)
    parts = parts or random_parts(config, dtype, settings.quantize)
    return gpu_executor(config, parts, dtype, settings, gpu=gpu or best_gpu())


def reference(blocks):
    backend = Backend(CONFIG, torch.device("cpu"), torch.float32, sinks=4)
    return LocalExecutor(GPTJ(backend, random_parts(CONFIG)), blocks)


def step(*spans, **changes):
    batch = sample_batch(spans, 4)
    tokens = np.random.default_rng(len(batch.tokens)).integers(45, size=len(batch.tokens))
    return replace(batch, tokens=tokens, **changes)


@pytest.fixture(scope="module")
def executor():
    return start(kv_cache_tokens=160)


@pytest.fixture
def quick_checks(monkeypatch):
    """The interpreter takes seconds over the full check, which `executor` goes through."""
    check = checks.check_attention
    monkeypatch.setattr(
        checks, "check_attention", lambda fused, plain, _: check(fused, plain, [Span(3, 1)])
    )


def test_it_starts_on_the_fast_path(executor):
    assert executor.describe() == "Triton kernels, CUDA graphs up to 24 tokens"
    assert executor.blocks == 11


@torch.inference_mode()
def test_steps_match_the_portable_executor_and_write_only_their_own_slots(executor):
    plain = reference(executor.blocks)
    executor.kv.copy_(plain.kv.normal_(generator=torch.manual_seed(0)))
    soft = {"override_rows": np.array([1]), "overrides": np.ones((1, 32), np.float32)}
    steps = [
        (step(Span(20, 3), Span(33, 1), output_rows=np.array([3, 0, 2])), True),
        (step(Span(7, 1), Span(90, 2, window=16)), True),  # One row of the last step is now spare.
        (step(Span(17, 1), copies=np.array([[1, 2], [2, 1]])), True),
        (step(Span(0, 2, bidirectional=2)), True),
        (step(Span(0, 2), **soft), False),
        (step(Span(0, 18), Span(5, 1)), True),
        (step(Span(0, 24), Span(5, 1)), False),
    ]
    for batch, graphed in steps:
        assert executor.graphs.takes(batch) == graphed
        found, expected = executor.logits(executor.run(batch)), plain.logits(plain.run(batch))
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(executor.kv[:, :, 1:].cpu(), plain.kv[:, :, 1:])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@torch.inference_mode()
def test_a_graphed_step_is_one_copy_in_and_reads_nothing_back(executor):
    with Operations() as loading:
        placed = executor.graphs.load(step(Span(4, 1), Span(9, 2)))
    with Operations() as running:
        executor.graphs.transform(executor.model.embed(placed))
    assert loading.seen.count("copy_") == 1
    assert not {"item", "_local_scalar_dense", "is_nonzero", "nonzero"} & set(running.seen)


@torch.inference_mode()
def test_blocks_are_copied_a_few_layers_at_a_time(monkeypatch):
    monkeypatch.setattr(executor_module, "COPY_BYTES", 1)
    executor = start(gpu_path="plain", kv_cache_tokens=64)
    before = executor.kv.normal_().clone()
    executor.run(step(Span(0, 1), copies=np.array([[2, 3], [3, 4]])))
    assert torch.equal(executor.kv[:, :, 3:], before[:, :, 2:4])


def test_without_triton_it_warns_and_runs_plain_torch(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    executor = start()
    assert executor.describe() == "plain torch"
    assert "Triton is not installed" in caplog.text
    batch, plain = step(Span(0, 9)), reference(2)
    torch.testing.assert_close(executor.run(batch).cpu(), plain.run(batch), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize(
    ("method", "named"), [("norm", "LayerNorm"), ("mix", "attention"), ("multiply", "an int8")]
)
def test_a_kernel_that_disagrees_is_dropped(monkeypatch, caplog, method, named):
    right = getattr(FusedBackend, method)
    monkeypatch.setattr(FusedBackend, method, lambda *args: right(*args) * 1.01)
    assert start(quantize="int8").describe() == "plain torch"
    assert caplog.records[-1].levelno == logging.WARNING
    assert f"Disagreement: {named}" in caplog.text


def test_a_prefill_kernel_that_goes_wrong_only_after_300_queries_is_noticed(monkeypatch, caplog):
    def mix(self, fused, cache, batch, plan):
        mixed = Backend.mix(self, fused, cache, batch, plan)
        mixed[300:] *= 1.01 if self.tuning.prefill_queries else 1
        return mixed

    monkeypatch.setattr(FusedBackend, "plan", Backend.plan)
    monkeypatch.setattr(FusedBackend, "mix", mix)
    assert start(gpu_path="kernels").describe() == "Triton kernels for decode only"
    assert "Disagreement: attention" in caplog.text


def test_a_prefill_kernel_that_does_not_compile_leaves_the_others(monkeypatch, caplog):
    def check(fused, plain, int8):
        if fused.tuning.prefill_queries:
            raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(gpu_path, "check_kernels", check)
    assert start(gpu_path="kernels").describe() == "Triton kernels for decode only"
    assert "out of resource: shared memory" in caplog.text


@on_the_cpu
@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize("capture", [lambda action: lambda: None, None], ids=["wrong", "raising"])
def test_graphs_that_fail_are_dropped(caplog, capture):
    gpu = HostGpu()
    gpu.capture = capture
    assert start(gpu).describe() == "Triton kernels"
    assert "CUDA graphs failed their check on the test card" in caplog.text


def test_a_t4_refuses_bfloat16():
    with pytest.raises(SettingsError, match="no bfloat16; use dtype=float16"):
        start(HostGpu(capability=(7, 5)), dtype=torch.bfloat16)


def test_weights_that_cannot_fit_are_refused_unread():
    unread = iter(lambda: pytest.fail("a part was read"), None)
    with pytest.raises(SettingsError, match=r"need 11.3 GiB, and 8.0 GiB is free.*quantize=int8"):
        start(HostGpu(free=2**33), GPTJ_6B, torch.float16, unread)


def test_running_out_while_loading_is_one_clear_error():
    def parts():
        raise torch.OutOfMemoryError
        yield

    with pytest.raises(SettingsError, match="Too little memory on the test card"):
        start(HostGpu(), parts=parts(), gpu_path="plain")


def test_the_cache_gets_what_the_worst_step_and_sampling_leave():
    peak, block = 1000, 2 * 2 * 16 * 32 * 4
    kept = peak + 11 * LOGIT_ROWS * 45 * 4 + memory.COPY_BYTES + memory.UNTRACKED_BYTES

    def with_room_for(blocks, **given):
        return start(HostGpu(free=kept + blocks * block, peak=peak), gpu_path="plain", **given)

    assert with_room_for(30).blocks == 30
    assert with_room_for(10**6).blocks == 2 * 16 * 4 + 1
    assert with_room_for(4, kv_cache_tokens=48).blocks == 4
    with pytest.raises(SettingsError, match="room for 48 tokens, and one full sequence has 64"):
        with_room_for(4)
    with pytest.raises(SettingsError, match="464 tokens, and kv_cache_tokens asks for 465"):
        with_room_for(30, kv_cache_tokens=465)


@pytest.mark.parametrize(("step_tokens", "profiled"), [(16, [64]), (100, [64, 36])])
def test_the_profiled_step_is_at_least_a_whole_prompt(monkeypatch, step_tokens, profiled):
    gpu, seen, transform = HostGpu(), [], GPTJ.transform
    gpu.peak_bytes = lambda action: (action(), 0)[1]

    def watched(model, hidden, kv, batch, plan):
        seen.append(batch.lengths.tolist())
        return transform(model, hidden, kv, batch, plan)

    monkeypatch.setattr(GPTJ, "transform", watched)
    start(gpu, gpu_path="plain", max_step_tokens=step_tokens)
    assert seen == [profiled]


def test_a_hundred_adapters_take_the_memory_of_those_that_may_be_loaded():
    def held(count):
        given = {"adapters": ["a"] * count, "max_loaded_adapters": 4, "max_adapter_rank": 8}
        stacks = start(gpu_path="plain", **given).model.adapters.stacks
        return sum(tensor.nbytes for factors in stacks.values() for tensor in factors)

    assert held(100) == held(4) == 2 * held(2)
