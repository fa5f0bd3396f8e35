"""Small models for the GPU path, and ways to make its start quick in Triton's interpreter."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.gpu import checks, graphs
from serve_app.model.precision import prepare_part
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm
from tests.support import card

SMALL = ModelConfig(
    vocab_size=45, width=32, layers=1, heads=1, inner=48, rotary_dim=8, context=64, eos_token_id=0
)
WIDE_HEADS = replace(SMALL, width=512, heads=2, inner=200, rotary_dim=64, context=2048)


def shorten_start(monkeypatch, buckets=(1, 2, 4)):
    """Capture fewer graphs and check a shorter prefill. `test_runner.py` has the full start."""
    monkeypatch.setattr(graphs, "BUCKETS", buckets)
    monkeypatch.setattr(checks, "LONG_PREFILL", 18)


def on_this_card(cache):
    """Return the environment variables that give a new process a GPU, real or else simulated.

    `gptj tune` saves its results in the folder `cache`.
    """
    env = {"XDG_CACHE_HOME": str(cache)}
    if card.installed() or not torch.cuda.is_available():
        machine = Path(card.__file__).with_name("machine")
        env["PYTHONPATH"] = os.pathsep.join([str(machine), str(Path(__file__).parents[2])])
        env["PATH"] = os.pathsep.join([str(machine), os.environ["PATH"]])
        env["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
    return env


def random_parts(config, dtype=torch.float32, scheme="none", device="cuda"):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def matrix(outputs, inputs):
        return Matrix(noise(outputs, inputs) * inputs**-0.5, noise(outputs) / 10)

    def norm():
        return Norm(1 + noise(width) / 10, noise(width) / 10)

    width, inner, vocabulary = config.width, config.inner, config.vocab_size
    parts = [
        Embedding(noise(vocabulary, width)),
        *(
            Layer(norm(), matrix(3 * width + inner, width), matrix(width, width + inner))
            for _ in range(config.layers)
        ),
        Head(norm(), matrix(vocabulary, width)),
    ]
    return [prepare_part(part, "a part", config, device, dtype, scheme) for part in parts]
