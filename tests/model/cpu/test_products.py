import pytest
import torch

from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.quantize import hadamard
from serve_app.model.weights import Matrix

DTYPES = [torch.float32, torch.bfloat16, torch.int8]


def random_matrix(outputs, inputs, dtype, rotation=0):
    torch.manual_seed(outputs)
    if dtype != torch.int8:
        return Matrix(torch.randn(outputs, inputs).to(dtype), torch.randn(outputs))
    levels = torch.randint(-127, 128, (outputs, inputs), dtype=dtype)
    return Matrix(levels, torch.randn(outputs), torch.rand(outputs) / 64, rotation)


def exact(x, matrix):
    product = hadamard(x, matrix.rotation).double() @ matrix.weight.double().T
    return product * (1 if matrix.scale is None else matrix.scale) + matrix.bias


def error(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (67, 37), (128, 1024), (200, 2318)])
def test_every_shape_matches_float64(library, dtype, pack, outputs, inputs):
    matrix = random_matrix(outputs, inputs, dtype)
    linear = CompiledProducts(library, torch.float32, pack).place(matrix, False)
    for rows in [*range(1, 15), 31, 601]:
        x = torch.randn(rows, inputs).bfloat16().float()
        assert error(linear(x), exact(x, matrix)) < (1e-4 if dtype == torch.int8 else 3e-6)
    assert linear(torch.empty(0, inputs)).shape == (0, outputs)


@pytest.mark.parametrize("rotation", [2, 8, 16, 32, 128])
@pytest.mark.parametrize(("activations", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_int8_rotates_its_inputs(library, rotation, activations, limit):
    matrix = random_matrix(70, 1280, torch.int8, rotation)
    x = torch.randn(9, 1280)
    linear = CompiledProducts(library, activations, True).place(matrix, False)
    assert error(linear(x), exact(x, matrix)) < limit


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_is_untouched_by_its_neighbours(library, dtype):
    matrix = random_matrix(100, 1500, dtype)
    linear = CompiledProducts(library, torch.bfloat16, True).place(matrix, True)
    x = torch.randn(20, 1500)
    x[3, 5], x[4, 1400], x[5] = torch.nan, torch.inf, 0
    together = linear(x)
    assert together[3].isnan().all()
    assert not together[4].isfinite().any()
    assert torch.equal(together[5], matrix.bias)
    for row in (0, 2, 6, 19):
        assert torch.equal(linear(x[row : row + 1])[0], together[row])


def test_rows_of_the_wrong_length_are_refused(library):
    matrix = random_matrix(16, 64, torch.float32)
    linear = CompiledProducts(library, torch.float32, True).place(matrix, False)
    with pytest.raises(ValueError, match="rows of 64"):
        linear(torch.zeros(2, 32))


@pytest.mark.parametrize("level", [127, -127])
def test_the_largest_int8_sums_do_not_overflow(library, level):
    matrix = Matrix(
        torch.full((16, 4096), level, dtype=torch.int8), torch.zeros(16), torch.ones(16)
    )
    x = torch.ones(2, 4096)
    linear = CompiledProducts(library, torch.float32, True).place(matrix, False)
    assert error(linear(x), exact(x, matrix)) < 1e-6
