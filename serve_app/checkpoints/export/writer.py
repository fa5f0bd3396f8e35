"""Writes any checkpoint as a stock Hugging Face GPT-J folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import tokenizers
import torch
from torch import Tensor

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.export.stock import stock_config, stock_tensors
from serve_app.checkpoints.formats.files import first_line
from serve_app.checkpoints.formats.stored import dtype_name
from serve_app.checkpoints.layouts.configs import PYTHIA
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.checkpoints.tokenizer import SPARE_ROW
from serve_app.errors import CheckpointError
from serve_app.model.precision import cast

SHARD_BYTES = 1_000_000_000


def default_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """As stored, but a refolded Pythia keeps its logits only in float32."""
    if checkpoint.layout == PYTHIA or checkpoint.dtype == "float64":
        return torch.float32
    dtype: torch.dtype = getattr(torch, checkpoint.dtype)
    return dtype


def check_output(out: Path, overwrite: bool, inputs: Iterable[str | None] = ()) -> None:
    try:
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
    except OSError as error:
        raise CheckpointError(f"{out} cannot be written: {error.strerror}") from None
    if not (out / "config.json").is_file():
        raise CheckpointError(f"{out} exists, and is not a model to replace. Choose another name")
    if not overwrite:
        raise CheckpointError(f"{out} exists. Choose another name, or pass --overwrite")
    for given in filter(None, inputs):
        path = Path(given).expanduser()
        if path.exists() and path.resolve().is_relative_to(out.resolve()):
            raise CheckpointError(f"Replacing {out} would delete {given}. Choose another name")


def write_checkpoint(
    checkpoint: Checkpoint, out: Path, dtype: torch.dtype, *, overwrite: bool = False
) -> None:
    check_output(out, overwrite)
    try:
        with atomic_folder(out.resolve(), overwrite=overwrite) as folder:
            check_space(folder, checkpoint.config.parameters * dtype.itemsize, out)
            _write_weights(checkpoint, folder, dtype)
            _write_tokenizer(checkpoint, folder)
            # Last, so that what a killed run leaves behind does not load.
            _write_json(folder / "config.json", stock_config(checkpoint.config, dtype_name(dtype)))
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{out} could not be written ({first_line(error)}). Check the free space and the "
            "permissions; nothing was changed"
        ) from None


def _write_weights(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    total = checkpoint.config.parameters * dtype.itemsize
    saved: list[list[str]] = []
    with ProgressBar(desc="Converting", total=total) as bar:
        for shard in _shards(checkpoint, dtype):
            safetensors.torch.save_file(shard, folder / str(len(saved)), {"format": "pt"})
            saved.append(list(shard))
            bar.update(sum(tensor.nbytes for tensor in shard.values()))
            shard.clear()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(saved):
        file = folder / f"model-{number + 1:05}-of-{len(saved):05}.safetensors"
        # safetensors makes its files private, whatever the umask says.
        (folder / str(number)).rename(file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _shards(checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in stock_tensors(checkpoint.config, checkpoint.parts()):
        size = sum(held.nbytes for held in shard.values())
        if shard and size + tensor.numel() * dtype.itemsize > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = cast(tensor, dtype, name)
    yield shard


def _write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    config = checkpoint.config
    tokenizer = tokenizers.Tokenizer.from_str(checkpoint.tokenizer_json)
    # Other servers expect a token for every row, as GPT-J-6B's own tokenizer has.
    names = (SPARE_ROW.format(number + 1) for number in range(config.vocab_size))
    unused = [name for name in names if tokenizer.token_to_id(name) is None]
    tokenizer.add_tokens(unused[: config.vocab_size - tokenizer.get_vocab_size()])
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    end = tokenizer.id_to_token(config.eos_token_id)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": end,
        "eos_token": end,
        "model_max_length": config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
