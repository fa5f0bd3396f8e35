import torch

from serve_app.model import torch_compat


def test_torchs_private_parts_are_where_torch_compat_expects_them():
    if torch.backends.mkldnn.is_available():
        x, weight = torch.randn(2, 8, 8, generator=torch.manual_seed(0))
        found = torch_compat.onednn_linear(x, torch_compat.onednn_pack(weight), x[0])
        torch.testing.assert_close(found, x @ weight.T + x[0])
