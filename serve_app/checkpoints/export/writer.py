"""Writes any checkpoint as a stock Hugging Face GPT-J folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import tokenizers
import torch
from torch import Tensor

from serve_app.checkpoints.chat import TEMPLATE_FILE, spelt
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.export.stock import stock_config, stock_tensors
from serve_app.checkpoints.formats.files import first_line
from serve_app.checkpoints.formats.stored import dtype_name
from serve_app.checkpoints.generation import GENERATION_FILE
from serve_app.checkpoints.layouts.configs import PYTHIA
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.checkpoints.tokenizer import SPARE_ROW
from serve_app.errors import CheckpointError
from serve_app.model.precision import cast

SHARD_BYTES = 1_000_000_000


def default_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """As stored, but attention's biases, once folded away, keep their logits only in float32."""
    biased = any(name.endswith("_proj.bias") for name in checkpoint.weights.tensors)
    if checkpoint.layout == PYTHIA or biased or checkpoint.dtype == "float64":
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
            _write_configs(checkpoint, folder, dtype)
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
    tokenizer.no_padding()
    tokenizer.no_truncation()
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
    _write_json(folder / "tokenizer_config.json", settings | _special_tokens(checkpoint, tokenizer))
    if checkpoint.notes.template:
        (folder / TEMPLATE_FILE).write_text(checkpoint.notes.template, "utf-8", newline="")


def _special_tokens(checkpoint: Checkpoint, tokenizer: tokenizers.Tokenizer) -> dict[str, object]:
    """Those that the model has: transformers would give any other a row that is not there."""

    def known(name: str | None) -> bool:
        return name is not None and tokenizer.token_to_id(name) is not None

    notes = checkpoint.notes
    kept: dict[str, object] = {role: name for role, name in notes.tokens().items() if known(name)}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(others := notes.settings.get(key), list):
            kept[key] = list(filter(known, map(spelt, others)))
        elif isinstance(others, dict):
            kept[key] = {role: spelt(name) for role, name in others.items() if known(spelt(name))}
    return kept


def _write_configs(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    generation, end = checkpoint.generation, checkpoint.config.eos_token_id
    if values := generation.values:
        emptied = values.get("eos_token_id") == []
        _write_json(folder / GENERATION_FILE, values | {"eos_token_id": end} if emptied else values)
    config = stock_config(checkpoint.config, dtype_name(dtype))
    if len(generation.configured_ends) > 1:
        config["eos_token_id"] = list(dict.fromkeys([end, *generation.configured_ends]))
    # Last, so that what a killed run leaves behind does not load.
    _write_json(folder / "config.json", config)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
