"""Converts our fused layers back to the tensors and config of transformers' (stock) GPT-J."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from serve_app.model.config import ModelConfig
from serve_app.model.quantize import restored, widened
from serve_app.model.weights import Embedding, Layer, Matrix, Norm, Part

_SHIFT = 0.25


def stock_config(config: ModelConfig, dtype: str) -> dict[str, object]:
    return {
        "architectures": ["GPTJForCausalLM" if config.has_lm_head else "GPTJModel"],
        "model_type": "gptj",
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.inner,
        "rotary_dim": config.rotary_dim,
        "activation_function": "gelu" if config.activation == "gelu" else "gelu_new",
        "layer_norm_epsilon": config.norm_eps,
        "bos_token_id": config.eos_token_id,
        "eos_token_id": config.eos_token_id,
        "tie_word_embeddings": False,
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def is_stock_config(config: Collection[str]) -> bool:
    """Return whether `gptj convert` wrote a config.json, given the config's keys.

    Ours has both `dtype` and `torch_dtype`, and lacks the `transformers_version` that transformers
    adds whenever it saves a config.
    """
    return "dtype" in config and "torch_dtype" in config and "transformers_version" not in config


def stock_tensors(config: ModelConfig, parts: Iterable[Part]) -> Iterator[tuple[str, Tensor]]:
    for number, part in enumerate(parts):
        if isinstance(part, Embedding):
            yield "transformer.wte.weight", part.weight if part.scale is None else widened(part)
        elif isinstance(part, Layer):
            for name, tensor in _layer(config, part).items():
                yield f"transformer.h.{number - 1}.{name}", tensor
        else:
            yield "transformer.ln_f.weight", part.norm.weight
            yield "transformer.ln_f.bias", part.norm.bias
            if part.output:
                yield "lm_head.weight", restored(part.output).weight
                yield "lm_head.bias", part.output.bias


def _layer(config: ModelConfig, layer: Layer) -> dict[str, Tensor]:
    width = config.width
    norm = layer.norm
    expand = restored(layer.expand)
    if expand.bias[: 3 * width].any():
        norm, expand = _without_attention_bias(norm, expand, width)
    q, k, v, fc_in = expand.weight.split([width, width, width, config.inner])
    out, fc_out = restored(layer.contract).weight.split([width, config.inner], dim=1)
    return {
        "ln_1.weight": norm.weight,
        "ln_1.bias": norm.bias,
        "attn.q_proj.weight": q,
        "attn.k_proj.weight": k,
        "attn.v_proj.weight": v,
        "attn.out_proj.weight": out,
        "mlp.fc_in.weight": fc_in,
        "mlp.fc_in.bias": expand.bias[3 * width :],
        "mlp.fc_out.weight": fc_out,
        "mlp.fc_out.bias": layer.contract.bias,
    }


def _without_attention_bias(norm: Norm, expand: Matrix, width: int) -> tuple[Norm, Matrix]:
    """Return an equivalent norm and input matrix with no q, k or v bias, since GPT-J has none.

    `expand` is the fused q, k, v and fc_in matrix. A normalised vector sums to zero, so a constant
    added to a row of weights multiplies only the norm's shift. The new norm has a constant shift,
    and each row gets the constant that makes this term equal its old bias.
    """
    weight = expand.weight.float() * norm.weight.float()
    bias = expand.bias.float() + expand.weight.float() @ norm.bias.float()
    weight -= weight.mean(1, keepdim=True)
    weight[: 3 * width] += bias[: 3 * width, None] / (_SHIFT * width)
    bias[: 3 * width] = 0
    return Norm(torch.ones(width), torch.full((width,), _SHIFT)), Matrix(weight, bias)
