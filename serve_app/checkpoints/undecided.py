"""Facts about a model that its files do not record, and that a setting must therefore give."""

from dataclasses import replace

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import CheckpointError, SettingsError
from serve_app.settings.engine import EngineSettings

_CLASSIFIER_SETTINGS = {"problem_type", "reward_position"}
_ADVICE = {
    "prefix_lm": "is named like GPT-JT, but was saved without the attention masks that tell how it "
    "reads a prompt. Set prefix_lm (--prefix-lm or --no-prefix-lm): true for GPT-JT itself, or "
    "false if it was then trained left to right",
    "problem_type": "has a classifier from a LoRA, for which PEFT does not save the kind of task. "
    "Set problem_type (--problem-type) to single_label_classification, "
    "multi_label_classification or regression",
    "reward_position": "is a reward model, and its files do not say at which token its score is "
    "read. Set reward_position (--reward-position) to at_end_token, as for trlX's HH model, or to "
    "before_end_token, as for its summary model",
}


def decided(checkpoint: Checkpoint, settings: EngineSettings) -> Checkpoint:
    """Return the checkpoint with the settings that override it applied.

    They are `prefix_lm`, `sgpt_brackets`, `problem_type` and `reward_position`. Raise
    CheckpointError if one that is named in `checkpoint.undecided` is not set.
    """
    given = settings.model_dump(exclude_none=True)
    if settings.attention_window:  # Sliding-window attention is always causal.
        given["prefix_lm"] = False
    for name in checkpoint.undecided:
        if name not in given:
            raise CheckpointError(f"{checkpoint.folder} {_ADVICE[name]}")
    classifier = checkpoint.classifier
    if changes := {name: given[name] for name in _CLASSIFIER_SETTINGS & given.keys()}:
        if classifier is None:
            raise SettingsError(f"{min(changes)}: {checkpoint.folder} has no classifier head")
        classifier = replace(classifier, **changes)
    weights, embedder = checkpoint.weights, checkpoint.embedder
    return replace(
        checkpoint,
        weights=replace(weights, prefix_lm=given.get("prefix_lm", bool(weights.prefix_lm))),
        embedder=replace(embedder, brackets=given.get("sgpt_brackets", embedder.brackets)),
        classifier=classifier,
        undecided=(),
    )
