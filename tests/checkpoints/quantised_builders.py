"""Quantised files as other programs write them. Each builder returns the model they stand for."""

import copy
import struct

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tests.checkpoints.builders import END, byte_tokenizer, edit_json, save

Kind = gguf.GGMLQuantizationType


def _with(model, state):
    model = copy.deepcopy(model)
    model.load_state_dict(state, strict=False)
    return model


def _older_blocks(blocks, kind, version):
    """Today's blocks with float32 scales and, in version 0, neighbours in one byte."""
    blocks = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    reals = 4 if kind.name.endswith("_1") else 2
    head, rest = blocks[:, :reals].copy(), blocks[:, reals:].copy()
    if not kind.name.startswith("Q5"):
        head = head.view("<f2").astype("<f4").view(np.uint8)
    if version == 0 and kind != Kind.Q8_0:
        levels = np.hstack([rest[:, -16:] & 15, rest[:, -16:] >> 4])
        rest[:, -16:] = levels[:, 0::2] | levels[:, 1::2] << 4
    return np.hstack([head, rest])


def _planar_rows(blocks, kind, rows):
    """As ggml's first quantisers wrote a row: q4_1's minima, then the scales, then the levels."""
    blocks = blocks.reshape(rows, -1, blocks.shape[1])
    fields = [slice(4, 8)] if kind == Kind.Q4_1 else []
    fields += [slice(0, 4), slice(-16, None)]
    return np.hstack([blocks[:, :, field].reshape(rows, -1) for field in fields])


def save_ggml(model, path, kind, version=2, type_number=None, planar=False, transposed=False):
    """`planar` is KoboldCpp's GPTJ_2, and with `transposed` its GPTJ_1."""
    config, tokenizer, state = model.config, byte_tokenizer(), {}
    sizes = [config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer]
    data = struct.pack(
        "<9i", 0x67676D6C, *sizes, config.rotary_dim, kind + 1000 * version, sizes[0]
    )
    for token in range(config.vocab_size):
        text = tokenizer.decode([token], False).encode() if token <= END else b"<|extratoken|>"
        data += struct.pack("<i", len(text)) + text
    for name, tensor in model.state_dict().items():
        own = kind if tensor.ndim == 2 else Kind.F32
        turned = transposed and name.endswith(("_proj.weight", "fc_in.weight"))
        tensor = tensor.T.contiguous() if turned else tensor
        blocks = gguf.quantize(tensor.numpy(), own)
        values = torch.tensor(gguf.dequantize(blocks, own))
        state[name] = values.T if turned else values
        if version < 2 and own.name.startswith("Q"):
            blocks = _older_blocks(blocks, own, version)
            blocks = _planar_rows(blocks, own, len(tensor)) if planar else blocks
        head = [tensor.ndim, len(name), type_number or own, *reversed(tensor.shape)]
        data += struct.pack(f"<{len(head)}i", *head) + name.encode() + blocks.tobytes()
    path.write_bytes(data)
    tokenizer.save(str(path.with_name("tokenizer.json")))
    return _with(model, state)


def _words(levels, bits):
    """Down each column, lowest bits first."""
    fields = levels.numpy().astype(np.uint32).reshape(-1, 32 // bits, levels.shape[1])
    shifts = np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    return torch.from_numpy(np.bitwise_or.reduce(fields << shifts, axis=1).view(np.int32))


def save_gptq(model, folder, bits=4, group=32, shuffled=False, form="gptq", early=False, sym=False):
    """`early` files have no g_idx, no settings, a name of their own, and biases in attention."""
    save(model, folder)
    (folder / "model.safetensors").unlink()
    tensors, state = dict(model.state_dict()), {}
    random = torch.Generator().manual_seed(0)
    for name in [n for n, tensor in tensors.items() if ".h." in n and tensor.ndim == 2]:
        weight, module = tensors.pop(name).T, name.removesuffix(".weight")
        places = torch.randperm(len(weight), generator=random) if shuffled else range(len(weight))
        groups = torch.tensor([int(place) // group for place in places])
        members = [weight[groups == number] for number in groups.unique()]
        low, high = (torch.stack([end(m, 0) for m in members]) for end in (torch.amin, torch.amax))
        if sym:
            high = torch.maximum(high, -low)
            low = -high
        scales = ((high - low) / (2**bits - 1)).half()
        zeros = (-low / scales).round().clamp(1, 2**bits - 1)
        zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
        levels = (weight / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
        state[name] = ((levels - zeros[groups]) * scales[groups]).T
        tensors[f"{module}.qweight"] = _words(levels, bits)
        tensors[f"{module}.qzeros"] = _words((zeros - int(form == "gptq")).T, bits).T
        tensors[f"{module}.scales"] = scales
        if early:
            tensors.setdefault(f"{module}.bias", torch.zeros(weight.shape[1]))
        else:
            tensors[f"{module}.g_idx"] = groups.int()
    file = f"pygmalion-{bits}bit-{group}g.safetensors" if early else "model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file)
    if not early:
        settings = {"bits": bits, "group_size": group, "desc_act": shuffled}
        settings |= {"quant_method": "gptq", "checkpoint_format": form}
        edit_json(folder / "config.json", quantization_config=settings)
    return _with(model, state)


def save_hivemind(model, folder, up=None):
    """`up` names the second factor of a fine-tune's low-rank terms."""
    save(model, folder)
    (folder / "model.safetensors").unlink()
    torch.manual_seed(0)
    tensors, state, code = dict(model.state_dict()), {}, torch.linspace(-1, 1, 256) ** 3
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        weight, module = tensors[name], name.removesuffix("weight")
        blocks = weight.flatten().split(4096)
        absmax = torch.stack([block.abs().max() for block in blocks])
        each = absmax.repeat_interleave(4096)[: weight.numel()].view(weight.shape)
        picks = ((weight / each)[..., None] - code).abs().argmin(2)
        tensors |= {name: picks.byte(), f"{module}absmax": absmax, f"{module}code": code}
        state[name] = code[picks] * each
        if up:
            rows, columns = weight.shape
            if "wte" in name:
                first, second = torch.nn.Embedding(rows, 4), torch.nn.Linear(4, columns, bias=False)
                state[name] += second(first(torch.arange(rows))).detach()
            else:
                first = torch.nn.Linear(columns, 4, bias=False)
                second = torch.nn.Linear(4, rows, bias=False)
                state[name] += second(first(torch.eye(columns))).detach().T
            tensors[f"{module}adapter.0.weight"] = first.weight.detach()
            tensors[f"{module}adapter.{up}.weight"] = second.weight.detach()
    torch.save(tensors, folder / "pytorch_model.bin")
    return _with(model, state)
