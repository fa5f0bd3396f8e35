import pytest
import torch

from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.weights import Matrix

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
KINDS = [*DTYPES, "int4", "int4 with offsets"]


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


@pytest.mark.slow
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


def random_int4(outputs, inputs, with_offsets):
    """Return a random int4 matrix, and its values as worked out from the bytes."""
    torch.manual_seed(outputs)
    stored = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    scale, offset = (torch.randn(2, outputs, inputs // 32) / 8).half()
    pairs = stored.view(outputs, -1, 16).double()
    values = (torch.cat([pairs % 16, pairs // 16], 2) - 8) * scale[..., None]
    values += with_offsets * offset[..., None]
    matrix = Matrix(stored, torch.randn(outputs), scale, offset=offset if with_offsets else None)
    return matrix, values.flatten(1)


def matrix_of_kind(outputs, inputs, kind):
    if isinstance(kind, str):
        return random_int4(outputs, inputs, kind != "int4")[0]
    return random_matrix(outputs, inputs, kind)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize(("activations", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 32), (67, 96), (128, 1024), (200, 2336)])
def test_int4_matches_float64(library, pack, with_offsets, activations, limit, outputs, inputs):
    matrix, values = random_int4(outputs, inputs, with_offsets)
    linear = CompiledProducts(library, activations, pack).place(matrix, False)
    for rows in [*range(1, 15), 31, 601]:
        x = torch.randn(rows, inputs)
        assert error(linear(x), x.double() @ values.T + matrix.bias) < limit


def test_an_int4_row_is_untouched_by_its_neighbours(library):
    matrix, _ = random_int4(100, 1504, True)
    linear = CompiledProducts(library, torch.bfloat16, True).place(matrix, True)
    x = torch.randn(20, 1504)
    x[3, 5], x[4, 1400], x[5] = torch.nan, torch.inf, 0
    together = linear(x)
    assert not together[3:5].isfinite().any()
    assert torch.equal(together[5], matrix.bias)
    for row in (0, 2, 6, 19):
        assert torch.equal(linear(x[row : row + 1])[0], together[row])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("byte", "value"), [(255, 7.0), (0, -8.0)])
def test_the_largest_int4_sums_do_not_overflow(library, sign, byte, value):
    levels = torch.full((16, 2048), byte, dtype=torch.uint8)
    matrix = Matrix(levels, torch.zeros(16), torch.ones(16, 128).half())
    linear = CompiledProducts(library, torch.bfloat16, True).place(matrix, False)
    assert error(linear(torch.full((2, 4096), sign)), torch.tensor(value * 4096 * sign)) < 1e-5


@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_row_has_the_same_bits_whichever_kernel_its_crowd_picks(library, kind, activations):
    matrix = matrix_of_kind(70, 1120, kind)
    linear = CompiledProducts(library, activations, True).place(matrix, True)
    x = torch.randn(600, 1120)
    together = linear(x)
    for rows in (1, 5, 7, 11, 12, 17, 33, 63, 64, 290):
        assert torch.equal(linear(x[-rows:]), together[-rows:])


@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("outputs", [509, 600])
def test_panels_side_by_side_give_a_row_the_bits_it_has_in_a_crowd(
    library, set_threads, kind, activations, outputs
):
    """Two threads get panels. The last panel is partial, and is in a group of four or left over."""
    set_threads(2)
    matrix = matrix_of_kind(outputs, 2144, kind)
    if kind == torch.bfloat16:  # Zeros are stored plain, so these panels' chunks differ in size.
        matrix.weight[::50, ::7] = 0
    linear = CompiledProducts(library, activations, True).place(matrix, True)
    x = torch.randn(13, 2144)
    together = linear(x)
    for rows in range(5):
        assert torch.equal(linear(x[:rows]), together[:rows])


def weights_of_every_kind():
    """Return weights like trained ones, which compress, and then kinds that must stay as they
    are.
    """
    torch.manual_seed(0)
    trained = (0.02 * torch.randn(200, 1100)).bfloat16()
    pruned = trained * (torch.rand(200, 1100) < 0.5)
    outliers = trained.clone()
    outliers[::70, ::300] = 3e4
    finite = torch.randint(0x7000, (200, 1100), dtype=torch.int16).view(torch.bfloat16)
    # Just inside and just outside the 16 octaves under the largest, with every pattern of bits.
    edges = 0x3F80 - torch.randint(2048, (200, 1100)) - torch.randint(2, (200, 1100))
    edges[:, ::16] = 0x3F80
    edges = edges.to(torch.int16).view(torch.bfloat16) * trained.sign()
    return [trained, pruned, outliers, finite * trained.sign(), edges, trained * 1e-33]


@pytest.mark.parametrize("kind", range(6))
def test_compressed_bfloat16_gives_the_bits_of_the_weights_as_they_were(library, kind):
    weight = weights_of_every_kind()[kind]
    matrix = Matrix(weight, torch.zeros(200))
    packed, shared = (
        CompiledProducts(library, torch.bfloat16, pack).place(matrix, True)
        for pack in (True, False)
    )
    for rows in (1, 6, 7, 40):
        x = torch.randn(rows, 1100)
        assert torch.equal(packed(x), shared(x))
    normal = weight.abs() >= torch.finfo(torch.bfloat16).tiny  # Some processors flush the rest.
    assert torch.equal(packed(torch.eye(1100)).T[normal], weight.float()[normal])


def test_a_weight_that_is_not_finite_survives_compression(library):
    weight = torch.ones(64, 64, dtype=torch.bfloat16)
    weight[1, 2], weight[2, 3], weight[3, 4] = torch.nan, torch.inf, -torch.inf
    linear = CompiledProducts(library, torch.bfloat16, True).place(Matrix(weight, torch.zeros(64)))
    expected = weight.float().sum(1)[None]
    torch.testing.assert_close(linear(torch.ones(1, 64)), expected, atol=0, rtol=0, equal_nan=True)


def test_bfloat16_takes_three_quarters_of_its_size_and_never_much_more_than_all(library):
    torch.manual_seed(0)
    products = CompiledProducts(library, torch.bfloat16, True)
    trained = (0.02 * torch.randn(256, 2048)).bfloat16()
    pruned = trained * (torch.rand(256, 2048) < 0.5)
    for weight, share in [(trained, 0.76), (pruned, 1.005)]:
        packed = products.packed(Matrix(weight, torch.zeros(256)))
        assert packed.weight.nbytes < share * weight.nbytes
