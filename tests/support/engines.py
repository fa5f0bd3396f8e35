"""Ways to drive an engine, and transformers' answer to the same question."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.loading import build_engine, prepare
from serve_app.protocol.messages import merge_outputs
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from tests.support.models import CACHE

STORY = (
    "The river rose all night, and by morning the bridge was gone. The ferryman, who had not "
    "worked in years, dragged his boat out of the shed and looked at the water for a long time. "
    "On the far bank the doctor waved her lamp. Nobody in the village could remember a flood so "
    "high, though the miller said that his grandmother had seen one, and had lost two cows to it. "
)


_open_once = cache(open_checkpoint)


def _open(source, **how):
    is_stock = Path(source).parent == CACHE and not any(how.values())
    return _open_once(source) if is_stock else open_checkpoint(source, **how)


@contextmanager
def parsing_once():
    """Open each stock test model once. Its weights are still read every time.

    Parsing a vocabulary of 50,000 tokens is three quarters of the time to load a tiny model.
    """
    with patch("serve_app.loading.open_checkpoint", _open):
        yield


@parsing_once()
def load_engine(folder, **settings):
    return build_engine(
        *prepare(EngineSettings.model_validate({"model": folder, "device": "cpu", **settings}))
    )


def ask(engine, prompt, *, stream=False, score_from=None, return_logits=False, **options):
    return engine.processor.request(
        prompt,
        Options.of(options),
        stream=stream,
        score_from=score_from,
        return_logits=return_logits,
    )


def drain(engine):
    events = []
    for _ in range(20_000):
        if not engine.busy:
            assert engine.stats().kv_blocks_used == 0
            return events
        events += engine.step()
    raise AssertionError("the engine never finished")


def choices(events, request):
    own = merge_outputs(event for event in events if event.request_id == request.id)
    return sorted(own, key=lambda event: event.index)


def run_together(engine, requests):
    """The merged choices of each request."""
    for request in requests:
        engine.add(request)
    events = drain(engine)
    return [choices(events, request) for request in requests]


def run(engine, prompt, **options):
    return run_together(engine, [ask(engine, prompt, **options)])[0]


def random_ids(count, seed=0):
    return torch.randint(50_000, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@cache
def reference(folder):
    from transformers import GPTJForCausalLM

    return GPTJForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def reference_generate(folder, ids, **options):
    model = reference(folder)
    return model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        pad_token_id=torch.tensor(model.config.eos_token_id).flatten()[0].item(),
        **options,
    )


def reference_greedy(folder, ids, count, **options):
    return reference_generate(folder, ids, max_new_tokens=count, **options)[0, len(ids) :].tolist()


def reference_logits(folder, ids, visible=None):
    """With `visible[query, key]` in place of the causal mask."""
    mask = None if visible is None else torch.where(visible, 0.0, -torch.inf)[None, None]
    return reference(folder)(torch.tensor([ids]), attention_mask=mask).logits[0]
