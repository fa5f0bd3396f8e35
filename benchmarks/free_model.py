"""Writes a GPT-J whose arithmetic is nearly free, so that a benchmark measures only the server."""

import random
import string
from pathlib import Path

END = "<|endoftext|>"
VOCABULARY = 512
FIRST_WORD = 257


def write_free_model(folder: Path) -> None:
    """Write a one-layer GPT-J of width 64. It samples only merged tokens, which are valid text."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import GPTJConfig, GPTJForCausalLM, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, draw = pre_tokenizers.ByteLevel.alphabet(), random.Random(0)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    words = ("".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(5000))
    tokenizer.train_from_iterator([" ".join(words)], trainer)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END)
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"n_embd": 64, "n_layer": 1, "n_head": 1, "rotary_dim": 16, "vocab_size": VOCABULARY}
    config = GPTJConfig(**shape, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    model = GPTJForCausalLM(config).requires_grad_(False)
    model.lm_head.bias[:FIRST_WORD] = -30
    model.save_pretrained(folder)
