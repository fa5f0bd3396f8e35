"""Draft models for tests, and a way to read a draft model's logits."""

import shutil
from unittest.mock import patch

import torch

from serve_app.engine.request_state import RequestState
from tests.support.engines import ask


def gpt_neo_folder(folder, tokenizer_from, **shape):
    """Save a random GPT-Neo with another model's tokenizer, and return its folder."""
    from transformers import GPTNeoConfig, GPTNeoForCausalLM

    shape = {"vocab_size": 257, "hidden_size": 32, "num_heads": 2, "window_size": 24} | shape
    layers = {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    config = GPTNeoConfig(**shape, **layers, **ends, initializer_range=0.2)
    GPTNeoForCausalLM(config).save_pretrained(folder)
    for file in tokenizer_from.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@torch.inference_mode()
def guesses_of(engine, prompt, count):
    """Return the draft model's greedy tokens after a prompt, and their logits."""
    draft, seen = engine.draft_model, []
    logits = draft.runner.logits
    state = RequestState(ask(engine, prompt, temperature=0), engine.processor, [])
    with patch.object(draft.runner, "logits", lambda x: seen.append(logits(x)) or seen[-1]):
        (guess,) = draft.guess(state.sequences, count)
    return guess, torch.cat(seen).cpu()
