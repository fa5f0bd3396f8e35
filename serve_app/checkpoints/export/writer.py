"""Writes any checkpoint as a folder: a stock Hugging Face GPT-J, or our quantised one."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import tokenizers
import torch
from torch import Tensor

from serve_app.checkpoints.adapters.folded_norms import NORMS_KEY, read_origin, write_origin
from serve_app.checkpoints.adapters.sketches import SKETCH_FILE, write_sketches
from serve_app.checkpoints.chat import TEMPLATE_FILE, spelt
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.embedder import BRACKETS_KEY
from serve_app.checkpoints.export.stock import stock_config, stock_tensors
from serve_app.checkpoints.formats.stored import dtype_name
from serve_app.checkpoints.generation import GENERATION_FILE
from serve_app.checkpoints.layouts.configs import OWN_TYPE, OWN_VERSION, PYTHIA, QUANTISED
from serve_app.checkpoints.layouts.heads import SCORE, classifier_config
from serve_app.checkpoints.layouts.masks import full_masks
from serve_app.checkpoints.layouts.quantised import named_tensors
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.checkpoints.tokenizer import SPARE_ROW
from serve_app.errors import CheckpointError, first_line
from serve_app.model.precision import cast
from serve_app.model.weights import Part
from serve_app.settings.engine import Quantization

SHARD_BYTES = 1_000_000_000


class WeightsToWrite(NamedTuple):
    tensors: Iterable[tuple[str, Tensor]]
    size: int
    dtype: torch.dtype
    marks: Mapping[str, object] = {}
    """Fields of config.json that add to or replace a stock GPT-J's."""


def default_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the stored dtype, or float32 where a narrower one would lose accuracy.

    That is so for our quantised folders, and when attention's biases are folded into the weights.
    """
    biased = any(name.endswith("_proj.bias") for name in checkpoint.weights.tensors)
    if checkpoint.layout in (PYTHIA, QUANTISED) or biased or checkpoint.dtype == "float64":
        return torch.float32
    dtype: torch.dtype = getattr(torch, checkpoint.dtype)
    return dtype


def check_output(out: Path, overwrite: bool, inputs: Iterable[str | None] = ()) -> None:
    """Raise unless `out` is new or empty, or is a model that may be replaced and holds no input."""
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
    """Write a checkpoint as a stock Hugging Face GPT-J."""
    config = checkpoint.config
    tensors = stock_tensors(config, checkpoint.parts())
    tensors = ((name, cast(tensor, dtype, name)) for name, tensor in tensors)
    size = config.weight_bytes(dtype.itemsize, "none")
    if checkpoint.weights.prefix_lm:
        tensors = chain(tensors, full_masks(config))
        size += config.layers * config.context**2
    _write_folder(checkpoint, out, WeightsToWrite(tensors, size, dtype), overwrite)


def write_quantised(
    checkpoint: Checkpoint,
    out: Path,
    parts: Iterable[Part],
    scheme: Quantization,
    dtype: torch.dtype,
    *,
    overwrite: bool = False,
) -> None:
    """Write our quantised folder from `parts`: the checkpoint's layers, quantised for a CPU.

    `parts` may be lazy, and is not started until `out` is known to be writable.
    """
    config = checkpoint.config
    marks = {
        "architectures": None,
        "model_type": OWN_TYPE,
        "quantization_config": {
            "quant_method": OWN_TYPE,
            "version": OWN_VERSION,
            "weights": scheme,
            "prefix_lm": bool(checkpoint.weights.prefix_lm),
        },
    }
    size = config.weight_bytes(dtype.itemsize, scheme)
    _write_folder(
        checkpoint, out, WeightsToWrite(named_tensors(config, parts), size, dtype, marks), overwrite
    )


def _write_folder(
    checkpoint: Checkpoint, out: Path, weights: WeightsToWrite, overwrite: bool
) -> None:
    check_output(out, overwrite)
    if fault := checkpoint.embedder.fault:
        raise CheckpointError(f"{checkpoint.folder} cannot be converted, because {fault}")
    if classifier := checkpoint.classifier:
        head = [(SCORE, torch.from_numpy(classifier.weight))]
        weights = weights._replace(tensors=chain(weights.tensors, head))
    try:
        with atomic_folder(out.resolve(), overwrite=overwrite) as folder:
            check_space(folder, weights.size, out)
            _write_weights(weights, folder)
            is_stock = weights.marks.get("model_type") != OWN_TYPE
            if not is_stock:
                write_sketches(folder / SKETCH_FILE, checkpoint.sketches())
            if origin := read_origin(checkpoint.weights, checkpoint.folder):
                write_origin(folder, origin._replace(was_stock=origin.was_stock or is_stock))
                weights = weights._replace(marks={**weights.marks, NORMS_KEY: True})
            _write_tokenizer(checkpoint, folder)
            for name, file in checkpoint.embedder_files.paths.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)
            _write_configs(checkpoint, folder, weights)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{out} could not be written ({first_line(error)}). Check the free space and the "
            "permissions; nothing was changed"
        ) from None


def _write_weights(weights: WeightsToWrite, folder: Path) -> None:
    saved: list[list[str]] = []
    total = 0
    tensors = iter(weights.tensors)
    first = next(tensors)  # Calibration runs here, and shows its own progress bar.
    with ProgressBar(desc="Converting", total=weights.size) as bar:
        for shard in _shards(chain([first], tensors), bar):
            safetensors.torch.save_file(shard, folder / str(len(saved)), {"format": "pt"})
            saved.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(saved):
        file = folder / f"model-{number + 1:05}-of-{len(saved):05}.safetensors"
        # safetensors makes its files private, whatever the umask says.
        (folder / str(number)).rename(file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _shards(tensors: Iterable[tuple[str, Tensor]], bar: ProgressBar) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        size = sum(held.nbytes for held in shard.values())
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
        bar.update(min(tensor.nbytes, bar.total - bar.n))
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
        "model_max_length": min(checkpoint.embedder.max_tokens or config.context, config.context),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "truncation_side": "left" if checkpoint.embedder.keeps_end else "right",
    }
    _write_json(folder / "tokenizer_config.json", settings | _special_tokens(checkpoint, tokenizer))
    if checkpoint.notes.template:
        (folder / TEMPLATE_FILE).write_text(checkpoint.notes.template, "utf-8", newline="")


def _special_tokens(checkpoint: Checkpoint, tokenizer: tokenizers.Tokenizer) -> dict[str, object]:
    """Return the tokenizer config's special tokens, without those that the vocabulary lacks.

    transformers would give such a token an id beyond the embedding's rows.
    """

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


def _write_configs(checkpoint: Checkpoint, folder: Path, weights: WeightsToWrite) -> None:
    generation = checkpoint.generation
    end = checkpoint.config.eos_token_id
    if values := generation.values:
        emptied = values.get("eos_token_id") == []
        _write_json(folder / GENERATION_FILE, values | {"eos_token_id": end} if emptied else values)
    config = stock_config(checkpoint.config, dtype_name(weights.dtype))
    if checkpoint.classifier:
        config |= classifier_config(checkpoint.classifier)
        if not checkpoint.config.has_lm_head:
            config["architectures"] = ["GPTJForSequenceClassification"]
    if checkpoint.embedder.brackets is not None:
        config[BRACKETS_KEY] = checkpoint.embedder.brackets
    config |= weights.marks
    if others := [token for token in generation.configured_ends if token != end]:
        config["eos_token_id"] = [end, *others]
    if checkpoint.fine_tune:
        config["_name_or_path"] = checkpoint.fine_tune.name
    # The config is written last, so that what a killed run leaves behind does not load.
    _write_json(folder / "config.json", config)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
