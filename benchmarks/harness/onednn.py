"""Gives the float32 peers oneDNN's matrix product, as `torch.compile` with frozen weights would.

torch's float32 product is MKL's, which runs at half its speed on an AMD processor with AVX-512. A
ratio against the peers as they are installed includes that loss, and one against oneDNN does not.
"""

import argparse

import torch
from torch.nn import Linear

_NARROWEST = 64
"""A narrower matrix, such as a LoRA's, stays with MKL, whose calls cost less."""


def add_onednn_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--onednn", action="store_true", help="run the peer's products in oneDNN")


def use_onednn() -> None:
    """Make every `Linear` of this process pack its weight at its first call. Our model has none."""
    with_mkl = Linear.forward

    def forward(self: Linear, rows: torch.Tensor) -> torch.Tensor:
        if min(self.weight.shape) < _NARROWEST:
            return with_mkl(self, rows)
        if not hasattr(self, "packed"):
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach())
        return torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")

    Linear.forward = forward
