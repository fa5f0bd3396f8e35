"""Writes random weights of GPT-J-6B's shape, as one float16 .bin and as bfloat16 mesh shards."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.stock import stock_config
from serve_app.checkpoints.export.writer import write_quantised
from serve_app.checkpoints.layouts.gptj import shapes
from serve_app.checkpoints.tokenizer import GPT2
from serve_app.loading import prepare_checkpoint
from serve_app.model.config import GPTJ_6B, ModelConfig
from serve_app.settings.engine import EngineSettings

SHARDS = 8
_STRIDE = 4099
_MESH_LAYER = (
    *(f"attn.{name}_proj.weight" for name in ("q", "v", "k", "out")),
    *(
        f"{name}.{kind}"
        for name in ("mlp.fc_in", "mlp.fc_out", "ln_1")
        for kind in ("bias", "weight")
    ),
)


def random_state(config: ModelConfig) -> dict[str, torch.Tensor]:
    """Return random weights as overlapping views of one pool, so 12 GB of weights take 0.4 GB."""
    named = shapes(config)
    count = config.vocab_size * config.width + _STRIDE * len(named)
    pool = torch.randn(count, generator=torch.Generator().manual_seed(0)).mul_(0.01)
    # The values are exact in both 16-bit types, so every conversion can be checked bit for bit.
    values = pool.half().bfloat16().half().numpy()
    state = {}
    for number, (name, shape) in enumerate(named.items()):
        window = torch.from_numpy(values[number * _STRIDE :][: np.prod(shape)]).view(shape)
        state[name] = torch.ones_like(window) if ".ln_" in name and "weight" in name else window
    return state


def write_bin(config: ModelConfig, folder: Path) -> None:
    folder.mkdir(parents=True)
    torch.save(random_state(config), folder / "pytorch_model.bin")
    shutil.copyfile(hf_hub_download(GPT2, "tokenizer.json"), folder / "tokenizer.json")
    (folder / "config.json").write_text(json.dumps(stock_config(config, "float16")))


def write_mesh(config: ModelConfig, step: Path) -> None:
    state = random_state(config) | {"wte.bias": torch.zeros(config.width)}
    names = ["wte.bias", "transformer.wte.weight"]
    for layer in sorted(map(str, range(config.layers))):
        names += [f"transformer.h.{layer}.{name}" for name in _MESH_LAYER]
    names += ["lm_head.bias", "lm_head.weight", "transformer.ln_f.bias", "transformer.ln_f.weight"]
    for shard in range(SHARDS):
        (step / f"shard_{shard}").mkdir(parents=True)
        for piece, held in enumerate(np.array_split([*names, "step"], 16)):
            leaves = [_leaf(n, state[n], shard) if n != "step" else np.int32(1) for n in held]
            np.savez(step / f"shard_{shard}/{piece}.npz", *leaves)
    if config != GPTJ_6B:
        training = {
            "n_heads": config.heads,
            "pe_rotary_dims": config.rotary_dim,
            "seq": config.context,
        }
        (step / "training.json").write_text(json.dumps(training))


def _leaf(name: str, tensor: torch.Tensor, shard: int) -> np.ndarray:
    if name.endswith(("wte.bias", "fc_out.bias")):
        tensor = tensor.float() / SHARDS
    elif ".ln_" not in name:
        tensor = tensor.chunk(SHARDS, dim=int("out" in name))[shard]
    tensor = tensor.bfloat16() if "wte" in name else tensor.bfloat16().t()
    return tensor.contiguous().view(torch.int16).numpy().view("V2")


def check_converted(config: ModelConfig, folder: Path) -> None:
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for name, wanted in random_state(config).items():
        with safe_open(folder / places[name], "pt") as file:
            if not torch.equal(file.get_tensor(name).half(), wanted):
                raise SystemExit(f"{name} changed in the conversion")


def write_int4(source: Path, out: Path) -> None:
    """Write an int4 folder as `gptj convert` does, but with the quick calibration.

    The model's speed and size do not depend on the calibration.
    """
    checkpoint = open_checkpoint(str(source))
    settings = EngineSettings(model=str(source), device="cpu", quantize="int4")
    _, parts = prepare_checkpoint(checkpoint, settings)
    write_quantised(checkpoint, out, parts, "int4", torch.bfloat16, overwrite=True)
