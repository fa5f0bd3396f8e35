from dataclasses import replace

import gguf
import pytest
import torch

from serve_app import LLM
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B, ModelConfig
from serve_app.model.cpu.backend import cpu_backend
from serve_app.model.plain.backend import Backend
from serve_app.model.quantize import fitting, int4, quantize, widened
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.weights import Matrix
from tests.support.models import TRAINED

CONFIG = ModelConfig(
    vocab_size=8, width=256, layers=1, heads=4, inner=1024, rotary_dim=8, context=8, eos_token_id=0
)
TEXT = (
    "The ferry left the harbour an hour late, and by the time it had cleared the lighthouse the "
    "wind had turned. Most of the passengers went below. Anna stayed on deck with her brother, who "
    "had never seen the sea before and would not be talked out of watching it. When the rain came "
    "she gave him her coat, and they stood together at the rail until the island was out of sight."
)


def random_matrix(columns):
    torch.manual_seed(0)
    return Matrix(torch.randn(300, columns), torch.randn(300))


@pytest.mark.parametrize(("device", "rotation"), [("cpu", 128), ("cuda", 0)])
def test_weights_come_back_within_half_a_step(device, rotation):
    matrix = random_matrix(256)
    matrix.weight[7] = 0
    original = matrix.weight.clone()
    small = quantize(matrix, "int8", CONFIG, device)
    assert (small.weight.dtype, small.rotation) == (torch.int8, rotation)
    assert torch.equal(matrix.weight, original)
    steps = small.weight - hadamard(original, rotation) / small.scale[:, None]
    assert steps.abs().max() <= 0.5001


def test_the_transform_is_sylvesters():
    signs = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    assert torch.equal(hadamard(torch.eye(16), 16), torch.tensor(signs) / 4)


@pytest.mark.parametrize(("inner", "rotation"), [(1024, 64), (96, 8), (7, 0)])
def test_no_rotation_straddles_a_tensor_parallel_cut(inner, rotation):
    config = replace(CONFIG, inner=inner)
    assert quantize(random_matrix(256 + inner), "int8", config, "cpu").rotation == rotation


def test_a_huge_activation_does_not_flatten_the_others():
    matrix = random_matrix(256)
    matrix.weight[:, 3] = 0
    x = torch.randn(8, 256)
    x[:, 3] = 200
    small = quantize(matrix, "int8", CONFIG, "cpu")
    weights_only = Backend(CONFIG, torch.device("cpu"), torch.bfloat16).linear(small)(x)
    got = cpu_backend(CONFIG, torch.bfloat16, sinks=0).linear(small)(x)
    # Unrotated, rounding to steps of 200 / 127 would lose about 45%.
    assert (got - weights_only).norm() < 0.05 * weights_only.norm()


def test_exact_output_is_not_rounded_to_16_bits():
    matrix = random_matrix(4096)
    matrix = replace(matrix, weight=matrix.weight.bfloat16())
    x = torch.randn(3, 4096)
    linear = Backend(CONFIG, torch.device("cpu"), torch.bfloat16).linear(matrix, exact_output=True)
    expected = x.double() @ matrix.weight.double().T + matrix.bias
    torch.testing.assert_close(linear(x).double(), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def perplexity():
    return LLM(TRAINED, device="cpu").score(TEXT)[0].perplexity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "limit"),
    [({"quantize": "int8"}, 0.05), ({"quantize": "fp8"}, 0.5), ({"quantize": "int4"}, 0.5)],
    ids=str,
)
def test_a_trained_model_survives_rounding(perplexity, given, limit):
    """The limits are wide because rounding harms so small a model far more than a large one."""
    (small,) = LLM(TRAINED, device="cpu", **given).score(TEXT)
    assert small.perplexity == pytest.approx(perplexity, rel=limit)
    assert small.perplexity != perplexity


def as_q4_0(weight):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def test_plain_int4_is_ggmls_q4_0():
    matrix = random_matrix(256)
    matrix.weight[7] = 0
    # ggml picks the levels before it rounds the scale, which tips a few the other way.
    assert (widened(int4.rounded(matrix)) != as_q4_0(matrix.weight)).float().mean() < 2e-3


def test_int4_takes_at_most_four_and_a_half_bits_a_weight():
    small = quantize(random_matrix(256), "int4", CONFIG, "cpu")
    assert 8 * (small.weight.nbytes + small.scale.nbytes) == 4.5 * 300 * 256
    assert 8 * GPTJ_6B.weight_bytes(2, "int4") / GPTJ_6B.parameters == pytest.approx(4.5)


def test_a_weight_beyond_float16_scales_is_refused():
    with pytest.raises(CheckpointError, match="does not fit int4"):
        int4.rounded(Matrix(torch.full((1, 32), 1e6), torch.zeros(1)))


@pytest.mark.parametrize(("fit", "limit"), [(fitting.weighted, 0.6), (fitting.compensated, 0.25)])
def test_fitting_beats_q4_0_on_inputs_that_it_has_not_seen(fit, limit):
    matrix = random_matrix(256)
    mixing = torch.randn(256, 256) / torch.arange(1, 257)[:, None]
    seen, unseen = (torch.randn(4096, 256) @ mixing + torch.randn(256)).chunk(2)
    seen[:, 9] = unseen[:, 9] = 0
    fitted = fit(matrix, seen)
    ours = unseen @ (widened(fitted) - matrix.weight).T + fitted.bias - matrix.bias
    theirs = unseen @ (as_q4_0(matrix.weight) - matrix.weight).T
    assert ours.square().sum() < limit * theirs.square().sum()
