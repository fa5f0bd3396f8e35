from dataclasses import replace

import pytest
import torch

from serve_app import LLM
from serve_app.model.config import ModelConfig
from serve_app.model.cpu import cpu_backend
from serve_app.model.plain.backend import Backend
from serve_app.model.quantize import hadamard, quantize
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
    small = quantize(matrix, CONFIG, device)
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
    assert quantize(random_matrix(256 + inner), config, "cpu").rotation == rotation


def test_a_huge_activation_does_not_flatten_the_others():
    matrix = random_matrix(256)
    matrix.weight[:, 3] = 0
    x = torch.randn(8, 256)
    x[:, 3] = 200
    small = quantize(matrix, CONFIG, "cpu")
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


def test_int8_keeps_a_trained_models_perplexity():
    (full,) = LLM(TRAINED, device="cpu").score(TEXT)
    (small,) = LLM(TRAINED, device="cpu", quantize="int8").score(TEXT)
    assert small.perplexity == pytest.approx(full.perplexity, rel=0.05)
