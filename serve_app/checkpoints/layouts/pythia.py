"""Reads Pythia (GPT-NeoX with a parallel residual), and folds its two norms to fit GPT-J's
block.
"""

import re
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from serve_app.checkpoints.formats.stored import CheckedTensors, Shape, Tensors, check_tensors
from serve_app.checkpoints.layouts.configs import PYTHIA, Declaration
from serve_app.checkpoints.layouts.gptj import read_norm, with_stored_rows
from serve_app.checkpoints.layouts.masks import is_prefix_lm
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part

EMBEDDING = "gpt_neox.embed_in.weight"
_HEAD = "lm_head.weight"
_BUFFER = re.compile(r"\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)$")


def rename(name: str) -> str:
    """Rename the LM head to lm_head, since versions of transformers differ in what they call it."""
    return re.sub(r"^embed_out\.", "lm_head.", name)


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    prefix_lm = is_prefix_lm(tensors, where)
    tensors = {rename(name): stored for name, stored in tensors.items() if not _BUFFER.search(name)}
    is_tied = declared.fields.get("tie_word_embeddings") and declared.config.has_lm_head
    if is_tied and EMBEDDING in tensors:
        tensors = {_HEAD: tensors[EMBEDDING]} | tensors
    config = with_stored_rows(declared.config, tensors, EMBEDDING)
    check_tensors(tensors, _shapes(config), where)
    return CheckedTensors(PYTHIA, config, tensors, _fuse, prefix_lm=prefix_lm)


def _shapes(config: ModelConfig) -> dict[str, Shape]:
    width = config.width
    inner = config.inner
    layer: dict[str, Shape] = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "attention.query_key_value": (3 * width, width),
        "attention.dense": (width, width),
        "mlp.dense_h_to_4h": (inner, width),
        "mlp.dense_4h_to_h": (width, inner),
    }
    modules = {f"layers.{n}.{name}": layer[name] for n in range(config.layers) for name in layer}
    modules["final_layer_norm"] = (width,)
    tables = (EMBEDDING, _HEAD) if config.has_lm_head else (EMBEDDING,)
    shapes: dict[str, Shape] = dict.fromkeys(tables, (config.vocab_size, width))
    for name, shape in modules.items():
        shapes |= {f"gpt_neox.{name}.weight": shape, f"gpt_neox.{name}.bias": shape[:1]}
    return shapes


def folded_norms(weights: CheckedTensors) -> Tensor:
    """Return the parameters of each layer's two LayerNorms, which we fold into the weights.

    The shape is [layers, 2 (attention, MLP), 2 (scale, shift), width].
    """
    names = product(
        range(weights.config.layers),
        ("input_layernorm", "post_attention_layernorm"),
        ("weight", "bias"),
    )
    norms = [weights.tensors["gpt_neox.layers.{}.{}.{}".format(*name)].read() for name in names]
    return torch.stack(norms).float().view(-1, 2, 2, weights.config.width)


def _fuse(config: ModelConfig, tensors: Tensors) -> Iterator[Part]:
    yield Embedding(tensors[EMBEDDING].read().clone())
    for index in range(config.layers):
        yield _layer(config, tensors, f"gpt_neox.layers.{index}")
    merged_bias = tensors.get("lm_head.bias")
    bias = merged_bias.read() if merged_bias else torch.zeros(config.vocab_size)
    output = Matrix(tensors[_HEAD].read().clone(), bias) if config.has_lm_head else None
    yield Head(read_norm(tensors, "gpt_neox.final_layer_norm"), output)


def _layer(config: ModelConfig, tensors: Tensors, prefix: str) -> Layer:
    """Fuse one layer. Weights are written straight into place, since every copy is slow."""

    def read(name: str) -> Tensor:
        return tensors[f"{prefix}.{name}"].read()

    def fold(norm: str, linear: str, rows: Tensor | slice, into: Tensor) -> Tensor:
        """Write a linear layer's rows with the norm before it folded in, and return their bias.

        Both of a layer's norms have the same input, so one plain norm can then replace them.
        """
        into.copy_(read(f"{linear}.weight")[rows])
        bias = read(f"{linear}.bias")[rows].float() + into @ read(f"{norm}.bias").float()
        into *= read(f"{norm}.weight").float()
        return bias

    width = config.width
    out, down = read("attention.dense.weight"), read("mlp.dense_4h_to_h.weight")
    inner = down.shape[1]
    expand = torch.empty(3 * width + inner, width, dtype=torch.float32)
    qkv, up = expand.split([3 * width, inner])
    biases = [
        fold("input_layernorm", "attention.query_key_value", qkv_order(config), qkv),
        fold("post_attention_layernorm", "mlp.dense_h_to_4h", slice(None), up),
    ]
    contract = torch.empty(width, width + inner, dtype=torch.float32)
    contract[:, :width], contract[:, width:] = out, down
    bias = read("attention.dense.bias").float() + read("mlp.dense_4h_to_h.bias").float()
    return Layer(
        Norm(torch.ones(width), torch.zeros(width)),
        Matrix(expand, torch.cat(biases)),
        Matrix(contract, bias),
    )


def qkv_order(config: ModelConfig) -> Tensor:
    """Return the row order that turns Pythia's query_key_value into GPT-J's q, k and v.

    Pythia keeps each attention head's q, k and v together. Its rotary embedding pairs dimension i
    with i + rotary / 2, where GPT-J's pairs neighbours, so the rows of q and k are interleaved too.
    """
    rotary = config.rotary_dim
    size = config.head_size
    neighbours = torch.arange(rotary).view(2, -1).T.flatten()
    within_head = torch.cat([neighbours, torch.arange(rotary, size)])
    q, k, v = torch.arange(3 * config.width).view(config.heads, 3, size).unbind(1)
    return torch.stack([q[:, within_head], k[:, within_head], v]).flatten()
