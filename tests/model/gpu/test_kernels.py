"""The Triton kernels against the plain torch back end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from serve_app.model.batch import to_device
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gpu import products
from serve_app.model.gpu.checks import check_attention, check_norm, check_product, compare
from serve_app.model.gpu.fp8 import Fp8Backend
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.random_inputs import MatrixShape
from serve_app.model.gpu.tuning import Tuning, tuning_for
from serve_app.model.kv import allocate_kv
from serve_app.model.plain.backend import Backend
from serve_app.model.quantize import quantize, widened
from serve_app.model.weights import Matrix, Norm
from tests.support import card as simulated
from tests.support.gpu import SMALL, WIDE_HEADS

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
AMPERE, TURING = tuning_for((8, 0), torch.float16), tuning_for((7, 5), torch.float16)
FLOAT32 = tuning_for((8, 0), torch.float32)
"""A T4's tiles, but with the prefill kernel in place of torch's attention."""
PREFILLS = pytest.mark.parametrize("tuning", [FLOAT32, TURING], ids=["kernel", "torch"])


def backends(
    config,
    dtype=torch.float32,
    tuning=FLOAT32,
    sinks=4,
    processors=0,
    shards=1,
    kind=FusedBackend,
    **cache,
):
    if torch.cuda.get_device_capability() < (8, 0) and (
        dtype == torch.bfloat16 or tuning.decode.queries > 1
    ):
        pytest.skip("needs an Ampere GPU")
    common = (config, CUDA, dtype, sinks, shards)
    return kind(*common, processors=processors, tuning=tuning, **cache), Backend(*common, **cache)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("processors", [0, 6], ids=["whole", "split"])
def test_decode_at_head_size_256(dtype, processors):
    spans = [Span(0, 1), Span(130, 1), Span(2100, 2, window=40)]
    check_attention(*backends(WIDE_HEADS, dtype, processors=processors), spans)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_prefill_at_head_size_256(dtype):
    check_attention(*backends(WIDE_HEADS, dtype, AMPERE, shards=2), [Span(21, 67)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [300, 2048])
def test_long_prefills_at_head_size_256(dtype, queries):
    if queries > 300 and simulated.installed():
        pytest.skip("Triton's interpreter needs five minutes for a whole context")
    check_attention(
        *backends(WIDE_HEADS, dtype, tuning_for(torch.cuda.get_device_capability(), dtype)),
        [Span(0, queries)],
    )


@pytest.mark.parametrize(
    "spans",
    [
        [Span(0, 33), Span(2, 18)],
        [Span(0, 33, bidirectional=33)],
        [Span(0, 36, bidirectional=20)],
        [Span(0, 5, bidirectional=5), Span(9, 2, bidirectional=9)],
        [Span(0, 35, window=16)],
        [Span(55, 20, window=17)],
        [Span(0, 2, window=16), Span(18, 3, window=16)],
        [Span(32767, 1, window=16)],
        [Span(15, 1), Span(3, 18), Span(16, 1)],
    ],
    ids=str,
)
@PREFILLS
def test_every_mask(spans, tuning):
    check_attention(*backends(SMALL, tuning=tuning), spans)


@pytest.mark.parametrize("sinks", [0, 16])
@PREFILLS
def test_fewest_and_most_sinks(sinks, tuning):
    spans = [Span(90, 18, window=16), Span(90, 1, window=16)]
    check_attention(*backends(SMALL, tuning=tuning, sinks=sinks), spans)


def test_odd_head_size_exact_gelu_and_no_prefill_kernel():
    config = replace(SMALL, width=40, heads=2, rotary_dim=10, activation="gelu")
    check_attention(*backends(config, processors=8), [Span(40, 1), Span(3, 1)])
    check_attention(*backends(config, shards=2), [Span(2, 18)])
    check_attention(*backends(config, shards=2, tuning=Tuning()), [Span(2, 18)])


def test_scores_beyond_float16_do_not_overflow():
    fused, plain = backends(WIDE_HEADS, torch.float16, shards=2)
    host = dummy_batch([Span(0, 18), Span(0, 2)], 4)
    batch = to_device(host, CUDA)
    projected = torch.full((20, 868), 200.0, dtype=torch.float16, device=CUDA)
    cache = projected.new_zeros(2, 4, 1, 16, 256)
    found = fused.attend_and_activate(projected, cache, batch, fused.plan(host, batch))
    expected = plain.attend_and_activate(projected, cache, batch, plain.plan(host, batch))
    compare("attention", found, expected, torch.float16)


def test_layer_norm_of_an_offset_stream():
    fused, plain = backends(replace(SMALL, width=40))
    weight, bias, *rows = torch.randn(5, 40, generator=torch.manual_seed(0)).to(CUDA)
    hidden, norm = torch.stack(rows) + 100, Norm(weight, bias)
    compare("LayerNorm", fused.norm(hidden, norm), plain.norm(hidden, norm), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("exact_output", [False, True])
@pytest.mark.parametrize("tuning", [TURING, AMPERE], ids=["T4", "Ampere"])
@pytest.mark.parametrize(("scheme", "inputs"), [("int8", 600), ("int4", 608)])
def test_quantised_products_with_ragged_edges(dtype, exact_output, tuning, scheme, inputs):
    shape = MatrixShape(scheme, 37, inputs, exact_output)
    check_product(*backends(SMALL, dtype, tuning), shape, (2, 7, 33, 129, 257))


@pytest.mark.parametrize("processors", [1, 2, 100])
@pytest.mark.parametrize("tuning", [TURING, AMPERE], ids=["T4", "Ampere"])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_product_split_over_its_depth(scheme, tuning, processors):
    """Each launch must leave the arrival counters ready for the next."""
    both = backends(SMALL, torch.float16, tuning, processors=processors)
    check_product(*both, MatrixShape(scheme, 9, 4256), (1, 17, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_every_level_is_widened_exactly(scheme, dtype):
    """Each level is tried in both bytes of a word, beside every other byte."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    weight = torch.cat([every_byte.expand(256, 256), every_byte[:, None].expand(256, 256)], dim=1)
    matrix = Matrix(weight, torch.zeros(256), torch.ones(256, 32).half())
    if scheme == "int8":
        matrix = Matrix(weight.view(torch.int8), torch.zeros(256), torch.ones(256))
    backends(SMALL, dtype)  # This skips the test if the GPU lacks the dtype.
    found = products.restore(products.pack(matrix, CUDA), slice(None), dtype)
    assert torch.equal(found.cpu().float(), widened(matrix))


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_matrix_is_restored_some_outputs_at_a_time(monkeypatch, scheme):
    monkeypatch.setattr("serve_app.model.gpu.plain.RESTORED_VALUES", 1)
    check_product(*backends(SMALL, torch.float16), MatrixShape(scheme, 300, 64), [33])


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(("tuning", "rows"), [(TURING, 9), (TURING, 32), (AMPERE, 256)])
def test_no_matrix_is_restored_for_a_small_batch(monkeypatch, scheme, tuning, rows):
    fused, plain = backends(SMALL, torch.float16, tuning)
    monkeypatch.setattr(products, "restore", pytest.fail)
    torch.manual_seed(0)
    matrix = quantize(Matrix(torch.randn(20, 64), torch.randn(20)), scheme, SMALL, "cuda")
    x = torch.randn(rows, 64).half().to(CUDA)
    compare(scheme, fused.linear(matrix)(x), plain.linear(matrix)(x), torch.float16)


@pytest.mark.parametrize("kind", [FusedBackend, Fp8Backend], ids=["restored", "the GPU's own"])
@pytest.mark.usefixtures("fp8_card")
def test_fp8_products(kind):
    check_product(
        *backends(SMALL, torch.float16, kind=kind), MatrixShape("fp8", 48, 64), (2, 7, 33)
    )


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.usefixtures("fp8_card")
def test_the_kernels_round_their_results_to_fp8(has_adapters):
    kind = partial(Fp8Backend, has_adapters=has_adapters)
    config = replace(SMALL, width=48, heads=3)
    fused, plain = backends(config, torch.float16, AMPERE, processors=9, kind=kind)
    check_norm(fused, plain)
    check_attention(fused, plain, [Span(70, 1), Span(3, 18), Span(20, 1, branches=2, prefix=17)])


@pytest.mark.usefixtures("fp8_card")
@pytest.mark.parametrize("column", [0, 100], ids=["attention", "MLP"])
def test_a_nan_survives_rounding_to_fp8_and_stays_in_its_row(column):
    fused, _ = backends(SMALL, torch.float16, kind=Fp8Backend)
    host = dummy_batch([Span(0, 1), Span(0, 1)], 4)
    batch, projected = to_device(host, CUDA), torch.ones(2, 144)
    projected[0, column] = torch.nan
    cache = torch.zeros(2, 3, 1, 16, 32, dtype=torch.float16, device=CUDA)
    found = fused.attend_and_activate(
        projected.to(CUDA, torch.bfloat16), cache, batch, fused.plan(host, batch)
    )
    assert found.scales.isnan().tolist() == [[True], [False]]


@pytest.mark.parametrize("processors", [0, 16], ids=["whole", "split"])
@pytest.mark.parametrize(
    "spans",
    [
        [Span(70, 1, branches=4, prefix=67, beams=True), Span(5, 1)],
        [Span(32, 1, branches=2, prefix=32), Span(40, 1, branches=3, prefix=21, beams=True)],
        [Span(20, 3, branches=6, prefix=19)],
        [Span(18, 17, branches=2, prefix=18), Span(0, 18), Span(16, 1, branches=17, prefix=16)],
        [Span(40, 1, window=16, branches=2, prefix=2, beams=True)],
        [Span(19, 1, bidirectional=20, branches=2, prefix=19)],
    ],
    ids=["beams", "two groups", "drafts", "more than a tile", "window", "bidirectional"],
)
@pytest.mark.parametrize(
    ("dtype", "tuning"), [(torch.float32, FLOAT32), (torch.float16, AMPERE)], ids=["4", "16"]
)
def test_groups_that_share_a_prompt(spans, processors, dtype, tuning):
    check_attention(*backends(SMALL, dtype, tuning, processors=processors), spans)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("int8_cache", [False, True])
def test_beams_at_head_size_256(dtype, int8_cache):
    both = backends(WIDE_HEADS, dtype, AMPERE, int8_cache=int8_cache)
    check_attention(*both, [Span(120, 1, branches=4, prefix=101, beams=True)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("processors", [0, 6], ids=["whole", "split"])
def test_an_int8_cache(dtype, processors):
    spans = [Span(0, 1), Span(70, 1), Span(90, 2, window=16), Span(21, 19)]
    check_attention(*backends(SMALL, dtype, processors=processors, int8_cache=True), spans)


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0)], ids=str)
@pytest.mark.parametrize("int8_cache", [False, True])
def test_each_gpus_tiles_at_a_head_size_that_is_no_power_of_two(capability, int8_cache):
    if not simulated.installed() and torch.cuda.get_device_capability() < capability:
        pytest.skip("needs a later GPU")
    config = replace(SMALL, width=160, heads=2, rotary_dim=20)
    tuning = tuning_for(capability, torch.float16, int8_cache)
    both = backends(config, torch.float16, tuning, processors=1, int8_cache=int8_cache)
    check_attention(*both, [Span(40, 1), Span(90, 19, window=16), Span(0, 20)])


def test_an_int8_caches_small_values_keep_their_precision():
    """The values' scales, times the weights of unlikely keys, are below float16's range."""
    fused, plain = backends(SMALL, torch.float16, AMPERE, int8_cache=True)
    host = dummy_batch([Span(0, 60)], 4)
    batch, projected = to_device(host, CUDA), torch.randn(60, 144).half()
    projected[:, 64:96] *= 1e-3
    results = [
        one.attend_and_activate(
            projected.to(CUDA), allocate_kv(one, 1, 5)[0], batch, one.plan(host, batch)
        )[:, :32]
        for one in (fused, plain)
    ]
    compare("attention", *results, torch.float16)


@pytest.mark.parametrize("rows", [40, 200, 300], ids=["one tile", "two tiles", "restored"])
def test_int8_products_of_many_rows(rows):
    fused, _ = backends(SMALL, torch.float16, AMPERE)
    torch.manual_seed(0)
    weight, scale = torch.randint(-127, 128, (37, 50), dtype=torch.int8), torch.rand(37) / 100
    x, bias = torch.randn(rows, 50), torch.randn(37)
    found = fused.linear(Matrix(weight, bias, scale))(x.to(CUDA))
    compare("int8", found.cpu(), x @ (weight * scale[:, None]).T + bias, torch.float16)


@pytest.mark.parametrize("rows", [3, 300], ids=["in a tile", "restored"])
def test_int8_that_was_rotated_for_a_cpu(rows):
    fused, _ = backends(SMALL, torch.float16, AMPERE)
    weight, bias, x = torch.randn(37, 32), torch.randn(37), torch.randn(rows, 32)
    matrix = quantize(Matrix(weight, bias), "int8", SMALL, "cpu")
    assert matrix.rotation == 32
    found = fused.linear(matrix)(x.to(CUDA)).cpu().float()
    assert (found - (x @ weight.T + bias)).norm() < 0.02 * found.norm()


def test_logits_are_not_rounded_to_16_bits():
    torch.manual_seed(0)
    weight, x, bias = torch.randn(5000, 32).half(), torch.randn(3, 32).half(), torch.randn(5000)
    head = PlainBackend(SMALL, CUDA, torch.float16).linear(Matrix(weight, bias), exact_output=True)
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(head(x.to(CUDA)).cpu(), expected.float(), atol=1e-4, rtol=0)
