"""The settings, input and model properties that must not change for a job to resume.

Options for speed and reporting may change. The model's files are compared separately, by
`checkpoints.identity`.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from serve_app.offline.job import Job
from serve_app.protocol.model_info import ModelInfo
from serve_app.tables.inputs import input_path

_JOB = (
    "text",
    "lines",
    "prompt_field",
    "encoding",
    "input_tokens_limit",
    "score",
    "logits",
    "template",
    "keep",
    "keep_all",
    "choice",
    "openai_output",
    "sheet",
    "data_column",
    "embed",
    "input_type",
    "dimensions",
    "normalize",
    "classify",
    "truncate",
    "continuation_field",
    "hidden_states",
    "lens",
    "layers",
    "positions",
    "top",
)
LATER_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("embed", "classify", "hidden_states", "lens"), False),
    **dict.fromkeys(("continuation_field", "interventions", "vectors")),
    "data_column": [],
}
"""The values to assume for settings that an older release's journal does not record."""
_ENGINE = (
    "tokenizer",
    "lora",
    "training_config",
    "soft_prompts",
    "vectors",
    "adapters",
    "generation_defaults",
    "dtype",
    "quantize",
    "kv_dtype",
    "attention_window",
    "attention_sinks",
    "prefix_lm",
    "problem_type",
    "reward_position",
    "sgpt_brackets",
)


def job_identity(job: Job) -> dict[str, Any]:
    """Return the options, settings and input hash that decide the job's results."""
    settings = job.settings
    identity = dict(job.options)
    identity["max_tokens"] = job.given_options.get("max_tokens")
    identity |= {name: getattr(settings, name) for name in _JOB}
    identity |= {name: getattr(job.engine, name) for name in _ENGINE}
    identity["model"] = job.public_model
    identity["steps"] = settings.row_limit
    if settings.input is not None:
        with input_path(settings.input).open("rb") as file:
            identity["the input"] = hashlib.file_digest(file, "sha256").hexdigest()
    return _as_stored(identity)


def model_identity(job: Job, info: ModelInfo) -> dict[str, Any]:
    """Return the loaded model's properties that decide results.

    They are known only after loading, since `auto` and the default model depend on the machine.
    """
    prompts = hashlib.sha256()
    for prompt in info.soft_prompts.values():
        prompts.update(prompt.tobytes())
    identity = {
        "the shape": asdict(info.config),
        "the precision": info.dtype,
        "the tokenizer": text_digest(info.tokenizer_json),
        "the soft prompts": prompts.hexdigest(),
        "the adapters": {name: adapter.version for name, adapter in info.adapters.items()},
        "the chat template": text_digest(info.chat.template),
        "the generation config": [list(info.end_tokens), info.defaults],
        "the options that the checkpoint fills in": sorted(
            info.defaults.keys() - job.given_options
        ),
    }
    return _as_stored(identity)


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a description of each entry that differs between two identities.

    Only names in both are compared, so that a release may add an option or a config field.
    """
    changed = []
    for name, was in then.items():
        value = now.get(name, was)
        if name == "the shape":
            value = {field: value.get(field, was[field]) for field in was}
        if value != was:
            shown = "not given" if was is None else f"{was!r:.60}"
            changed.append(name if name.startswith("the ") else f"{name} (was {shown})")
    return changed


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _as_stored(identity: dict[str, Any]) -> dict[str, Any]:
    """Return a job's identity (the facts that must match for it to resume) after a JSON round trip.

    That turns tuples into lists, as in the copy that the journal holds.
    """
    return dict(json.loads(json.dumps(identity)))
