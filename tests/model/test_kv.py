import random

import torch

from serve_app.model.kv import copy_blocks


def test_blocks_are_copied_as_if_all_at_once():
    """The random copies include chains, cycles, cycles with branches, and self-copies."""
    draw = random.Random(0)
    for _ in range(200):
        kv = torch.arange(2 * 2 * 8 * 3.0).view(2, 2, 8, 3)
        destinations = draw.sample(range(8), draw.randint(1, 8))
        sources = draw.choice([draw.choices, draw.sample])(range(8), k=len(destinations))
        expected = kv.clone()
        expected[:, :, destinations] = kv[:, :, sources]
        copy_blocks(kv, torch.tensor([sources, destinations]).T)
        assert torch.equal(kv, expected)
