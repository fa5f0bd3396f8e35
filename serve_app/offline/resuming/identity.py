"""What must stay the same for a job to resume. Speed and reporting options may change."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from serve_app.offline.job import Job
from serve_app.offline.readers import input_path
from serve_app.protocol.card import ModelCard

_JOB = (
    *("text", "lines", "prompt_field", "encoding", "input_tokens_limit", "score", "logits"),
    *("template", "keep", "keep_all", "choice", "openai_output"),
)
_ENGINE = (
    *("revision", "tokenizer", "lora", "training_config", "soft_prompts", "adapters"),
    *("chat_template", "generation_defaults"),
    *("dtype", "quantize", "kv_dtype", "attention_window", "attention_sinks", "prefix_lm"),
)
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "shard_*/*.npz", "step_*/shard_*/*.npz")
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def job_identity(job: Job) -> dict[str, Any]:
    settings = job.settings
    identity = dict(job.options)
    identity |= {name: getattr(settings, name) for name in _JOB}
    identity |= {name: getattr(job.engine, name) for name in _ENGINE}
    identity["model"] = job.public_model
    identity["steps"] = settings.row_limit
    identity["the weights"] = [_sample(source) for source in (job.engine.model, job.engine.lora)]
    if settings.input is not None:
        with input_path(settings.input).open("rb") as file:
            identity["the input"] = hashlib.file_digest(file, "sha256").hexdigest()
    return _as_stored(identity)


def model_identity(card: ModelCard) -> dict[str, Any]:
    """What `auto` and the default model turned out to be, on the machines of this run."""
    prompts = hashlib.sha256()
    for prompt in card.soft_prompts.values():
        prompts.update(prompt.tobytes())
    return {
        "the shape": asdict(card.config),
        "the precision": card.dtype,
        "the tokenizer": hashlib.sha256(card.tokenizer_json.encode()).hexdigest(),
        "the soft prompts": prompts.hexdigest(),
        "the adapters": {name: adapter.version for name, adapter in card.adapters.items()},
        "the chat template": hashlib.sha256(card.chat.template.encode()).hexdigest(),
        "the generation config": [list(card.end_tokens), card.defaults],
    }


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Only names that both know, so that a release may add an option."""
    return [
        name if name.startswith("the ") else f"{name} (was {was!r:.60})"
        for name, was in then.items()
        if now.get(name, was) != was
    ]


def _as_stored(identity: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(identity)))


def _sample(source: str | None) -> str | None:
    """Notices a fine-tune saved again under the same name, without reading gigabytes."""
    if source is None or not (path := Path(source).expanduser()).exists():
        return None
    files = [path] if path.is_file() else [f for glob in _WEIGHT_FILES for f in path.glob(glob)]
    digest = hashlib.sha256()
    for name in sorted(filter(Path.is_file, files)):
        size = name.stat().st_size
        with name.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
