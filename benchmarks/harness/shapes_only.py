"""Builds an engine on the simulated GPU in which no kernel runs, so that any shape is quick."""

from contextlib import ExitStack
from unittest.mock import patch

import torch

from benchmarks.gpu_loads import numbered_tokenizer
from serve_app.engine.sampling import choosing
from serve_app.loading import build_engine
from serve_app.model import gpu
from serve_app.model.config import INT4_GROUP
from serve_app.model.precision import torch_dtype
from serve_app.model.quantize import STORED_AS
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.settings.engine import EngineSettings
from tests.support import card as simulated


def engine_of_shapes(config, dtype="float16", **settings):
    """Build the engine without the checks at start, which need real numbers. Adapters are zeros."""
    simulated.card.computes = False
    settings = EngineSettings(device="cuda", speculate=0, max_adapter_rank=16, **settings)
    info = ModelInfo(
        name="shapes",
        config=config,
        device="cuda",
        dtype=dtype,
        settings=settings,
        tokenizer_json=numbered_tokenizer(config.vocab_size),
        adapters={name: AdapterInfo(name=name, version=name) for name in settings.adapters},
    )
    parts = _parts(config, torch_dtype(dtype), settings.quantize)
    with ExitStack() as stack:
        stack.enter_context(patch.object(gpu, "check_kernels", lambda *_: None))
        stack.enter_context(patch.object(gpu, "check_graphs", lambda *_: None))
        stack.enter_context(
            patch.object(choosing, "checked", lambda sample_tokens, _: sample_tokens)
        )
        return build_engine(info, parts, fetch_adapter=lambda _: {})


def _parts(config, dtype, scheme):
    def blank(*shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype).expand(shape)

    def matrix(outputs, inputs, scheme):
        if scheme == "none":
            return Matrix(blank(outputs, inputs, dtype=dtype), blank(outputs))
        if scheme == "int4":
            scales = blank(outputs, inputs // INT4_GROUP, dtype=torch.float16)
            return Matrix(blank(outputs, inputs // 2, dtype=torch.uint8), blank(outputs), scales)
        weight = blank(outputs, inputs, dtype=STORED_AS[scheme])
        return Matrix(weight, blank(outputs), blank(outputs))

    width, inner = config.width, config.inner
    norm = Norm(torch.ones(width), torch.zeros(width))
    if scheme == "int4":
        words = matrix(config.vocab_size, width, scheme)
        yield Embedding(words.weight, words.scale)
    else:
        yield Embedding(blank(config.vocab_size, width, dtype=dtype))
    for _ in range(config.layers):
        yield Layer(
            norm, matrix(3 * width + inner, width, scheme), matrix(width, width + inner, scheme)
        )
    yield Head(norm, matrix(config.vocab_size, width, "int8" if scheme == "fp8" else scheme))
