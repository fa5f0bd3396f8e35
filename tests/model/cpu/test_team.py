import numpy as np
import pytest
import torch

from serve_app.model.batch import to_device
from serve_app.model.config import ModelConfig
from serve_app.model.cpu.backend import CompiledBackend
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv
from tests.support.gpu import random_parts

CPU = torch.device("cpu")
CONFIG = ModelConfig(
    vocab_size=8, width=96, layers=2, heads=3, inner=288, rotary_dim=8, context=999, eos_token_id=0
)


@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
@pytest.mark.parametrize("spans", [[Span(0, 1)], [Span(0, 500), Span(0, 3), Span(0, 90)]], ids=len)
def test_any_number_of_threads_gives_the_same_bits(library, set_threads, scheme, spans):
    """With more threads than cores or tasks, some start late and others steal their tasks."""
    host = dummy_batch(spans, 0)
    batch, hidden, results = to_device(host, CPU), torch.randn(len(host.tokens), 96), []
    parts = random_parts(CONFIG, torch.bfloat16, scheme=scheme, device="cpu")
    for threads in (1, 2, 3, 11):
        set_threads(threads)
        backend = CompiledBackend(CONFIG, CPU, torch.bfloat16, library=library)
        model, kv = GPTJ(backend, parts), allocate_kv(backend, 2, 1 + np.max(host.block_tables))
        results.append(model.transform(hidden.clone(), kv, batch, backend.plan(host, batch)))
    assert all(torch.equal(result, results[0]) for result in results[1:])
