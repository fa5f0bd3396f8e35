import pickle

import pytest
import torch

from serve_app.cluster.store import _Array, _map_leaves, _to_array, _to_tensor
from serve_app.model.weights import Layer, Matrix, Norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_matrices_travel_without_a_copy_and_vectors_do_not_pin_them(dtype):
    def matrix():
        return Matrix((torch.randn(6, 4) * 9).to(dtype).T, torch.randn(4), torch.rand(4), 128)

    layer = Layer(Norm(torch.randn(4), torch.randn(4)), matrix(), matrix())
    buffers = []
    # Serialise the layer as Ray does, with the arrays outside the pickle and read-only.
    data = pickle.dumps(
        _map_leaves(layer, torch.Tensor, _to_array), 5, buffer_callback=buffers.append
    )
    stored = pickle.loads(data, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    fetched = _map_leaves(stored, _Array, _to_tensor)

    assert fetched.expand.rotation == 128 and fetched.expand.weight.dtype == dtype
    for name in ("weight", "bias", "scale"):
        assert torch.equal(getattr(fetched.contract, name), getattr(layer.contract, name))
    assert fetched.expand.weight.data_ptr() == stored.expand.weight.data.ctypes.data
    assert fetched.expand.bias.data_ptr() != stored.expand.bias.data.ctypes.data
