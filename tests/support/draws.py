"""Samples the same logits with a kernel and with plain torch, for tests to compare."""

import torch

from serve_app.engine.sampling import choosing
from serve_app.engine.sampling.params import params_of
from serve_app.model.noise import noise_keys
from serve_app.protocol.options import Options

OPTIONS = [
    {"temperature": 0},
    {},
    {"temperature": 2e-5},
    {"temperature": 3},
    {"top_p": 0.9},
    {"top_p": 0.1},
    {"top_p": 1e-9},
    {"top_k": 5, "top_p": 0.7},
    {"min_p": 0.2, "temperature": 1.5},
    {"typical_p": 0.5, "temperature": 0.7},
]


def _both(sample_tokens, device, logits, options):
    params = params_of(options)
    keys = noise_keys((7, 0, row) for row in range(len(options)))
    found = choosing.choose_in_kernel(sample_tokens, logits.to(device, copy=True), params, keys)
    expected = choosing.choose_plainly(logits, params, keys)
    return found.flatten().tolist(), expected.flatten().tolist()


def draws_of_random_logits(sample_tokens, device, width, repeats, ties):
    options = [Options.of(given) for given in OPTIONS * repeats]
    logits = 2 * torch.randn(len(options), width, generator=torch.manual_seed(0))
    logits[:, :7] = -torch.inf
    return _both(sample_tokens, device, logits.round() if ties else logits, options)


def draws_of_broken_rows(sample_tokens, device, value):
    options = [Options(top_p=0.5), Options(temperature=0)]
    return _both(sample_tokens, device, torch.full((2, 45), value), options)[0]
