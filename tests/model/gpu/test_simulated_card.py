"""Each rule of the simulated GPU, with the fault that it is there to catch."""

import gc
import threading

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from benchmarks.cards import CARDS  # noqa: E402
from serve_app.model.gpu.device import Gpu  # noqa: E402
from tests.support.card import CardError  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]


@triton.jit
def scale(source, target, FACTOR: tl.constexpr):
    lanes = tl.arange(0, 4)
    values = tl.load(source + lanes).to(tl.float32) * FACTOR
    tl.store(target + lanes, values.to(target.dtype.element_ty))


@triton.jit
def square_and_multiply(first, second, target):
    lanes = tl.arange(0, 4)
    x, y = tl.load(first + lanes), tl.load(second + lanes)
    tl.store(target + lanes, x * x)
    tl.store(target + 4 + lanes, x * y)


def ones(*shape):
    return torch.ones(shape or 4, device="cuda")


def captured(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ones() + torch.ones(4), "same device"),
        (lambda: torch.cat([torch.ones(4), ones()]), "same device"),
        (lambda: ones().index_select(0, torch.tensor([0])), "same device"),
        (lambda: torch.ones(4)[ones().long()], "indices should be on cpu"),
        (lambda: ones().numpy(), "can't convert cuda"),
        (lambda: ones().pin_memory(), "cannot pin"),
        (lambda: scale[(1,)](torch.ones(4), ones(), 2), "cpu tensor"),
        (lambda: scale[(1,)](ones(8)[::2], ones(), 2), "no strides"),
    ],
)
def test_a_tensor_in_the_wrong_place_raises(fault, message):
    with pytest.raises((CardError, TypeError), match=message):
        fault()


def test_a_graph_replays_on_the_same_memory_with_none_of_the_callers_python():
    source, target, factors = ones(), ones(), [2]
    scale[(1,)](ones(), ones(), 3)

    def action():
        scale[(1,)](source * factors.pop(), target, 3)

    graph = captured(action)
    assert target.tolist() == [1] * 4  # A capture runs nothing.
    source.fill_(5)
    graph.replay()
    assert target.tolist() == [30] * 4


def test_a_graph_does_not_follow_a_name_to_new_memory():
    inputs, target = [ones()], ones()
    graph = captured(lambda: target.add_(inputs[0]))
    inputs[0] = ones()
    gc.collect()
    with pytest.raises(CardError, match="freed"):
        graph.replay()


def test_a_result_that_is_left_in_the_graphs_pool_is_lost():
    source, results = ones(), []
    captured(lambda: results.append(source * 2)).replay()
    assert results[0].isnan().all()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x.copy_(torch.ones(4).pin_memory(), non_blocking=True),
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: scale[(1,)](x, x, 7),  # It has not been compiled for this factor.
    ],
)
def test_a_wait_a_host_copy_or_a_compilation_during_capture_raises(fault):
    x = ones()
    with pytest.raises(CardError, match="when stream is capturing"):
        captured(lambda: fault(x))


def test_a_download_lands_only_when_it_is_waited_for():
    first, event = ones().to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    second = ones().to("cpu", non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1] * 4 and second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [1] * 4


def test_pinned_memory_must_be_left_alone_until_its_upload_has_run():
    staged = torch.ones(4).pin_memory()
    staged.to("cuda", non_blocking=True)
    staged.zero_()
    with pytest.raises(CardError, match="changed before its copy ran"):
        torch.cuda.synchronize()


def test_only_an_upload_from_pinned_memory_spares_the_wait(card):
    before = card.waits
    torch.ones(4).pin_memory().to("cuda", non_blocking=True)
    assert card.waits == before
    torch.ones(4).to("cuda", non_blocking=True)
    assert card.waits == before + 1


def test_fresh_memory_is_not_zero():
    assert torch.empty(4, device="cuda").isnan().all()
    assert ones().new_empty(4, dtype=torch.int64).tolist() == [-1] * 4


def test_memory_runs_out_and_comes_back(card):
    gc.collect()
    card.become("T4", memory=card.used + 6000)
    held = ones(1000)
    with pytest.raises(torch.OutOfMemoryError):
        ones(1000)
    del held
    assert ones(1000).is_cuda


@pytest.mark.parametrize("name", CARDS)
def test_it_can_be_each_gpu(card, name):
    card.become(name, processors=None)
    gpu, spec = Gpu(), CARDS[name]
    assert (gpu.name, gpu.capability) == (f"simulated {name}", spec.capability)
    assert (gpu.processors, gpu.free_bytes()) == (spec.processors, spec.memory - card.used)


@pytest.mark.parametrize(
    ("name", "size", "bias", "message"),
    [
        ("A100", 16, torch.bfloat16, "no FP8"),
        ("L4", 8, torch.bfloat16, "multiples of 16"),
        ("H100", 16, torch.float16, "Bias must be BFloat16"),
    ],
)
def test_an_fp8_product_has_a_gpus_limits(card, name, size, bias, message):
    card.become(name)
    x, by_row = ones(size, size).to(torch.float8_e4m3fn), torch.nn.functional.ScalingType.RowWise
    with pytest.raises(CardError, match=message):
        torch.nn.functional.scaled_mm(
            x, x.T, ones(size, 1), by_row, ones(1, size), by_row, bias=ones(size).to(bias)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_kernel_rounds_to_the_nearest_as_a_gpu_does(dtype):
    values = torch.tensor([1.0078, 1.97, -0.0019, 431.0])
    target = ones().to(dtype)
    scale[(1,)](values.to("cuda"), target, 1)
    assert target.float().tolist() == values.to(dtype).float().tolist()


def test_a_repeated_operation_reads_its_own_operands():
    target = ones(8)
    for x, y in [(2, 3), (5, 7)]:
        square_and_multiply[(1,)](ones() * x, ones() * y, target)
        assert target.tolist() == [x * x] * 4 + [x * y] * 4


def test_an_operation_is_type_checked_for_each_constant():
    @triton.jit
    def add(values, NUMBER: tl.constexpr):
        tl.store(values, tl.load(values) + NUMBER)

    values = ones().to(torch.int8)
    add[(1,)](values, 100)
    assert values[0] == 101
    with pytest.raises(ValueError, match="out of range for type int8"):
        add[(1,)](values, 200)


def test_every_thread_sees_the_gpu():
    found = []
    thread = threading.Thread(target=lambda: found.append(ones().device.type))
    thread.start()
    thread.join()
    assert found == ["cuda"]
