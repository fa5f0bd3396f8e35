"""Kobold's samplers against their formulas, written out a token at a time."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

from serve_app.model.noise import gumbel_noise, noise_keys
from serve_app.protocol.chain import Chain
from serve_app.protocol.options import Options
from tests.support.engines import drain, load_engine, reference_logits, run_together

PROMPT = [5, 6, 7, 5, 8, 9, 5, 6, 10, 11]


def likelihoods(logits):
    """Of the tokens that are left, best first."""
    weights = {token: math.exp(x - max(logits.values())) for token, x in logits.items()}
    total = sum(weights.values())
    return {token: weights[token] / total for token in sorted(weights, key=weights.get)[::-1]}


def kept_by(stage, value, p):
    ranked, best = list(p), max(p.values())
    if stage == "top_k":
        return ranked[: int(value)]
    if stage in ("top_a", "min_p"):
        return [t for t in ranked if p[t] >= value * best ** (2 if stage == "top_a" else 1)]
    if stage == "tfs":
        bends = [abs(b - a) for a, b in pairwise([b - a for a, b in pairwise([*p.values(), 0, 0])])]
        running = accumulate(bend / sum(bends) for bend in bends)
        return [
            ranked[0],
            *(t for t, total in zip(ranked[1:], running, strict=False) if total <= value),
        ]
    if stage == "typical_p":
        entropy = -sum(x * math.log(x) for x in p.values())
        ranked.sort(key=lambda t: abs(-math.log(p[t]) - entropy))
    before = accumulate((p[t] for t in ranked), initial=0)
    return [t for t, total in zip(ranked, before, strict=False) if total < value]


def kept_by_mirostat(version, mu, p):
    if version == 2:
        return [t for t in p if -math.log2(p[t]) <= mu] or list(p)[:1]
    ratios = [math.log(a / b) for a, b in pairwise(list(p.values())[:100])]
    steps = [math.log((rank + 2) / (rank + 1)) for rank in range(99)]
    s = sum(map(math.prod, zip(ratios, steps, strict=True))) / sum(t * t for t in steps)
    return list(p)[: max(int(((s - 1) * 2**mu / (1 - len(p) ** (1 - s))) ** (1 / s)), 1)]


def penalised(logits, text, chain):
    reach, slope, changed = chain.penalty_range or len(text), chain.penalty_slope, dict(logits)
    for place, token in enumerate(text[-reach:], max(reach - len(text), 0)):
        penalty = chain.stages["repetition_penalty"]
        if slope and chain.penalty_range:
            x = 2 * place / (reach - 1) - 1
            penalty = 1 + (penalty - 1) * (slope * x / (1 + abs(x) * (slope - 1)) + 1) / 2
        if token in logits:
            changed[token] = (
                logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
            )
    return changed


def expected_tokens(folder, chain, seed, count):
    text, mu = list(PROMPT), 2 * chain.mirostat_tau
    for position in range(count):
        row = reference_logits(folder, text)[-1]
        logits = dict(enumerate(row.tolist()))
        for stage, value in chain.stages.items():
            if stage == "temperature":
                logits = {token: x / value for token, x in logits.items()}
            elif stage == "repetition_penalty":
                logits = penalised(logits, text, chain)
            elif stage == "mirostat":
                logits = {t: logits[t] for t in kept_by_mirostat(value, mu, likelihoods(logits))}
            else:
                logits = {t: logits[t] for t in kept_by(stage, value, likelihoods(logits))}
        noise = gumbel_noise(noise_keys([(seed, 0, position)]), row[None])[0].tolist()
        text.append(max(logits, key=lambda token: logits[token] + noise[token]))
        mu -= chain.mirostat_eta * (-math.log2(likelihoods(logits)[text[-1]]) - chain.mirostat_tau)
    return text[len(PROMPT) :]


CHAINS = [
    Chain(stages={}),
    Chain(stages={"top_a": 0.9}),
    Chain(stages={"tfs": 0.7}),
    Chain(stages={"tfs": 0.95}),
    Chain(stages={"temperature": 0.1, "repetition_penalty": 1.5}),
    Chain(stages={"repetition_penalty": 0.5}, penalty_range=4),
    Chain(stages={"repetition_penalty": 0.1}, penalty_range=8, penalty_slope=1),
    Chain(stages={"repetition_penalty": 0.4}, penalty_range=40, penalty_slope=6.5),
    Chain(stages={"repetition_penalty": 0.4}, penalty_range=24, penalty_slope=0.2),
    Chain(stages={"temperature": 4, "top_p": 0.6}),
    Chain(stages={"top_p": 0.6, "temperature": 4}),
    Chain(stages={"top_k": 3, "repetition_penalty": 3}),
    Chain(stages={"temperature": 2, "typical_p": 0.7, "top_k": 20, "tfs": 0.9, "min_p": 0.1}),
    Chain(stages={"temperature": 1.5, "mirostat": 1}, mirostat_tau=2, mirostat_eta=0.5),
    Chain(stages={"temperature": 1.5, "mirostat": 2}, mirostat_tau=2, mirostat_eta=0.5),
]


@pytest.fixture(scope="module")
def engine(offline_folder):
    return load_engine(offline_folder)


def request_of(engine, chain, seed, **how):
    options = Options(max_tokens=24, seed=seed, ignore_eos=True, logprobs=0)
    return engine.processor.request(PROMPT, options, chain=chain, **how)


@pytest.fixture(scope="module")
def expected(offline_folder):
    with torch.inference_mode():
        return [expected_tokens(offline_folder, chain, 1, 24) for chain in CHAINS]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_every_chain_in_one_batch_draws_what_its_formulas_do(engine, expected, overlap):
    engine.runner.asynchronous = overlap
    found = run_together(engine, [request_of(engine, chain, 1) for chain in CHAINS])
    for chain, [choice], tokens in zip(CHAINS, found, expected, strict=True):
        assert choice.token_ids == tokens, chain
    assert len({tuple(choice.token_ids) for [choice] in found}) == len(CHAINS)


def test_mirostat_resumes_with_its_state(engine):
    request = request_of(engine, CHAINS[-1], 2, stream=True)
    engine.add(request)
    events = drain(engine)
    engine.add(request.after(events[:9]))
    assert [event.token_ids for event in drain(engine)] == [e.token_ids for e in events[9:]]
