"""Checkpoints for tests, built with transformers alone and kept between runs."""

import os
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

TRAINED = "EleutherAI/pythia-70m"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gptj-serve-tests-v1"


def _cached(name, build):
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # The jobs of `make test` run side by side.
        if not folder.exists():
            scratch = Path(tempfile.mkdtemp(dir=CACHE))
            build(scratch)
            scratch.rename(folder)
    return folder


def _save(model, tokenizer_name, folder):
    """Save a model and a tokenizer. As in GPT-J's own, extra tokens name the spare vocabulary."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    spare = model.config.vocab_size - len(tokenizer)
    tokenizer.add_tokens([f"<|extratoken_{n + 1}|>" for n in range(spare)])
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def random_gptj(seed=0, **shape):
    """Return a random GPTJForCausalLM in which no bias is zero and no norm is the identity."""
    from transformers import GPTJConfig, GPTJForCausalLM

    torch.manual_seed(seed)
    model = GPTJForCausalLM(GPTJConfig(**shape, tie_word_embeddings=False)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
            else:
                gain = 3 if "lm_head" in name else 1
                parameter.normal_(std=1 if "wte" in name else gain * parameter.shape[1] ** -0.5)
    return model


def tiny_folder():
    """Return a random checkpoint of two layers of width 64, with GPT-J's vocabulary and context."""
    shape = {"vocab_size": 50400, "n_embd": 64, "n_layer": 2, "n_head": 2, "rotary_dim": 16}
    return _cached("tiny", lambda to: _save(random_gptj(**shape), "openai-community/gpt2", to))


def offline_folder():
    """Return a random checkpoint with GPT-J-6B's head size and byte tokens, made with no
    download.
    """
    shape = {"n_embd": 512, "n_head": 2, "rotary_dim": 64}
    return _cached("offline", lambda to: _save_offline(to, **shape))


def narrow_folder():
    """Return a checkpoint like `offline_folder`'s with one small head, which is quick to
    interpret.
    """
    shape = {"n_embd": 32, "n_head": 1, "rotary_dim": 8, "n_positions": 256}
    return _cached("narrow", lambda to: _save_offline(to, **shape))


def _save_offline(folder, **shape):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shape |= {"vocab_size": 257, "n_layer": 2}
    random_gptj(**shape, bos_token_id=256, eos_token_id=256).save_pretrained(folder)


def trained_folder():
    """Return pythia-70m, converted to a float32 GPT-J checkpoint."""
    return _cached("trained", lambda to: _save(_pythia_as_gptj(), TRAINED, to))


@torch.no_grad()
def _pythia_as_gptj():
    from transformers import GPTJConfig, GPTJForCausalLM, GPTNeoXForCausalLM

    source = GPTNeoXForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    old, trunk = source.config, source.gpt_neox
    width, heads = old.hidden_size, old.num_attention_heads
    head = width // heads
    rotary = int(head * old.rope_parameters["partial_rotary_factor"])
    # Pythia pairs dimension i with i + rotary / 2, and GPT-J pairs neighbours.
    order = torch.cat([torch.arange(rotary).view(2, -1).T.flatten(), torch.arange(rotary, head)])
    # A normalised vector sums to zero, so a constant shift can carry the q, k and v biases.
    shift = 0.25

    def fold(norm, linear):
        weight = linear.weight * norm.weight
        return weight - weight.mean(1, keepdim=True), linear.bias + linear.weight @ norm.bias

    state = {
        "transformer.wte.weight": trunk.embed_in.weight,
        "transformer.ln_f.weight": trunk.final_layer_norm.weight,
        "transformer.ln_f.bias": trunk.final_layer_norm.bias,
        "lm_head.weight": source.get_output_embeddings().weight,
        "lm_head.bias": torch.zeros(old.vocab_size),
    }
    for index, layer in enumerate(trunk.layers):
        weight, bias = fold(layer.input_layernorm, layer.attention.query_key_value)
        q, k, v = (weight + bias[:, None] / (shift * width)).view(heads, 3, head, width).unbind(1)
        up_weight, up_bias = fold(layer.post_attention_layernorm, layer.mlp.dense_h_to_4h)
        block = {
            "ln_1.weight": torch.ones(width),
            "ln_1.bias": torch.full((width,), shift),
            "attn.q_proj.weight": q[:, order].reshape(width, width),
            "attn.k_proj.weight": k[:, order].reshape(width, width),
            "attn.v_proj.weight": v.reshape(width, width),
            "attn.out_proj.weight": layer.attention.dense.weight,
            "mlp.fc_in.weight": up_weight,
            "mlp.fc_in.bias": up_bias,
            "mlp.fc_out.weight": layer.mlp.dense_4h_to_h.weight,
            "mlp.fc_out.bias": layer.mlp.dense_4h_to_h.bias + layer.attention.dense.bias,
        }
        state |= {f"transformer.h.{index}.{name}": value for name, value in block.items()}
    config = GPTJConfig(
        vocab_size=old.vocab_size,
        n_embd=width,
        n_layer=old.num_hidden_layers,
        n_head=heads,
        rotary_dim=rotary,
        activation_function=old.hidden_act,
        bos_token_id=old.bos_token_id,
        eos_token_id=old.eos_token_id,
        tie_word_embeddings=False,
    )
    model = GPTJForCausalLM(config)
    model.load_state_dict(state)
    return model
