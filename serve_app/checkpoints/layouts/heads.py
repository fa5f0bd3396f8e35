"""Finds a checkpoint's output heads: an LM head, a classifier's head, both or neither."""

import logging
import re
from dataclasses import replace
from typing import get_args

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.files import some
from serve_app.checkpoints.formats.stored import Stored, Tensors, check_tensors
from serve_app.checkpoints.layouts.configs import Declaration
from serve_app.errors import CheckpointError
from serve_app.protocol.heads import Classifier
from serve_app.settings.engine import ProblemType, RewardPosition

logger = logging.getLogger(__name__)

SCORE = "score.weight"
"""transformers' name for a sequence classifier's head."""
VALUE = "v_head.weight"
"""trlX's name for a reward model's head."""
REWARD_POSITION_KEY = "reward_position"
"""Our own field of config.json, in which `gptj convert` records the setting of that name."""
_OTHER_HEAD = re.compile(
    r"\b(v_head|value_head|frozen_head|ilql_heads|score|qa_outputs|ref_model)\."
)
_LM_HEADS = ("lm_head.", "embed_out.", "head.output.")


def split_heads(tensors: Tensors, where: object) -> tuple[Tensors, Tensors]:
    """Return the model's tensors with its LM head, and separately any classifier's tensor.

    Other heads are dropped, with a warning.
    """
    heads = [name for name in tensors if _OTHER_HEAD.search(name)]
    rest = {name: stored for name, stored in tensors.items() if name not in heads}
    for own in (SCORE, VALUE):
        if len(heads) == 1 and f".{heads[0]}".endswith(f".{own}"):
            return rest, {own: tensors[heads[0]]}
    if heads:
        logger.warning("Leaving out %s in %s: such a head is not supported", some(heads), where)
    return rest, {}


def with_stored_heads(
    declared: Declaration, tensors: Tensors, classifier: Tensors, where: object
) -> Declaration:
    """Set `has_lm_head` from the tensors. Raise if a head that the config promises is missing."""
    promised = str(declared.fields.get("architectures"))
    if "ForSequenceClassification" in promised and not classifier:
        raise CheckpointError(
            f"{where} lacks {SCORE}, though its config is a classifier's. Check that the copy is "
            "complete, and that the config belongs to these weights"
        )
    stored = any(name.startswith(_LM_HEADS) for name in tensors)
    is_bare = bool(classifier) or bool(re.search(r"(GPTJ|NeoX|CodeGen)Model", promised))
    has_lm_head = stored or (bool(declared.fields.get("tie_word_embeddings")) and not is_bare)
    # trlX saves a reward model beside the config of the language model that it began as.
    if "ForCausalLM" in promised and not (has_lm_head or classifier):
        raise CheckpointError(
            f"{where} has no LM head (lm_head.weight), though its config promises one. Save it "
            'from GPTJForCausalLM, or to embed with it, set "architectures" to ["GPTJModel"]'
        )
    return declared._replace(config=replace(declared.config, has_lm_head=has_lm_head))


def read_classifier(head: Tensors, fields: Fields, width: int, end_token: int) -> Classifier | None:
    """Build a Classifier from the tensor that `split_heads` found, and from the config."""
    if not head:
        return None
    [(name, stored)] = head.items()
    count = stored.shape[0] if stored.shape and stored.shape[0] else 1
    check_tensors(head, {name: (count, width)}, stored.origin)
    weight = stored.read().float().numpy().copy()
    fields.require(REWARD_POSITION_KEY, None, *get_args(RewardPosition))
    position = fields.get(REWARD_POSITION_KEY)
    if name == VALUE:
        return Classifier(
            weight=weight,
            labels=tuple(f"LABEL_{index}" for index in range(count)),
            problem_type="regression",
            pad_token=end_token,
            reward_position=position,
        )
    fields.require("problem_type", None, *get_args(ProblemType))
    # With one label, default to multi-label: transformers' text-classification pipeline applies a
    # sigmoid then, and refuses the single-label type.
    usual = "multi_label_classification" if count == 1 else "single_label_classification"
    pad_token = fields.get("pad_token_id")
    return Classifier(
        weight=weight,
        labels=_labels(fields, stored),
        problem_type=fields.get("problem_type", usual),
        pad_token=pad_token if type(pad_token) is int else None,
        reward_position=position,
    )


def classifier_config(classifier: Classifier) -> dict[str, object]:
    """Return the config.json fields that describe a classifier, to us and to transformers."""
    position = classifier.reward_position
    return {
        "id2label": dict(enumerate(classifier.labels)),
        "label2id": {label: index for index, label in enumerate(classifier.labels)},
        "problem_type": classifier.problem_type,
        # transformers skips trailing padding, so name no pad token if the score is read at the end
        # token.
        "pad_token_id": None if position == "at_end_token" else classifier.pad_token,
        **({REWARD_POSITION_KEY: position} if position else {}),
    }


def _labels(fields: Fields, head: Stored) -> tuple[str, ...]:
    keys = [str(index) for index in range(head.shape[0])]
    named = fields.section("id2label").values or {key: f"LABEL_{key}" for key in keys}
    if named.keys() != set(keys):
        fields.refuse("id2label", f"{head.origin} needs the ids 0 to {len(keys) - 1}")
    labels = tuple(str(named[key]) for key in keys)
    if len(set(labels)) < len(labels):
        fields.refuse("id2label", "each label must have a name of its own")
    return labels
