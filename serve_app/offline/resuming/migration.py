"""Resumes journals from releases that did not identify a model's files by `checkpoints.identity`.

Such a journal holds a hash of samples of the local weights, and its job had other defaults.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from serve_app.offline.job import Job
from serve_app.offline.resuming.identity import job_identity, text_digest
from serve_app.protocol.chat.formats import BUILT_IN

_SAMPLED = "the weights"
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "shard_*/*.npz", "step_*/shard_*/*.npz")
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_DEFAULT_MAX_TOKENS = (16, 512)
"""Those releases' defaults for `max_tokens`, without a constraint and with one."""


def as_begun(
    job: Job, identity: dict[str, Any], model: dict[str, Any]
) -> tuple[Job, dict[str, Any]]:
    """Return the job and its `job_identity`, both adjusted to match an older release's journal.

    The job gets that release's defaults, and the identity gets its sampled hash of the weights.
    `identity` and `model` are what the journal stored. With a current journal, nothing is adjusted.
    """
    if _SAMPLED not in identity:
        return job, job_identity(job)
    engine = job.engine
    options = job.options
    if "generation_defaults" not in engine.model_fields_set:
        engine = engine.but(generation_defaults=False)
    if engine.prefix_lm is None:
        engine = engine.but(prefix_lm=False)
    was_plain = model.get("the chat template") == text_digest(BUILT_IN["plain"].template)
    if was_plain and not engine.chat_template:
        engine = engine.but(chat_template="plain")
    if "max_tokens" not in job.given_options and identity["max_tokens"] in _DEFAULT_MAX_TOKENS:
        options = options.but(max_tokens=identity["max_tokens"])
    job = replace(job, engine=engine, options=options)
    samples = [_sample(source) for source in (engine.model, engine.lora)]
    return job, job_identity(job) | {"revision": engine.revision, _SAMPLED: samples}


def _sample(source: str | None) -> str | None:
    """Hash evenly spaced samples of a local model's weight files, as those releases did."""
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
