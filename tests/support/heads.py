"""Embedding models and classifiers, saved by sentence-transformers and transformers."""

import shutil
import warnings

import torch

from tests.support.engines import reference

LABELS = ["bad", "fair", "good"]


def _with_tokenizer(base, folder):
    for file in base.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def sentence_model(base, folder, mode="weightedmean", normalize=False, length=64, **options):
    """Save the GPT-J in `base` as a sentence-transformers model, and return that model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with warnings.catch_warnings(action="ignore"):
        trunk = modules.Transformer(str(base), max_seq_length=length)
        trunk.tokenizer.pad_token = trunk.tokenizer.eos_token
        parts = [trunk, modules.Pooling(reference(base).config.n_embd, mode)]
        parts += [modules.Normalize()] if normalize else []
        model = SentenceTransformer(modules=parts, device="cpu", **options)
        model.save(str(folder), create_model_card=False)
    return model


def classifier(base, folder, labels=LABELS, **config):
    from transformers import GPTJForSequenceClassification

    torch.manual_seed(0)
    config = {"id2label": dict(enumerate(labels)), "num_labels": len(labels)} | config
    config.setdefault("pad_token_id", reference(base).config.eos_token_id)
    model = GPTJForSequenceClassification.from_pretrained(base, **config)
    model.eval().requires_grad_(False).score.weight.normal_(std=0.2)
    model.save_pretrained(folder)
    _with_tokenizer(base, folder)
    return model


def reward_model(base, folder):
    """Save a reward model as trlX's example does: a state dict beside its base's config.

    Return a function from token ids to the reward.
    """
    trunk = reference(base).transformer
    torch.manual_seed(0)
    head = torch.randn(1, trunk.config.n_embd) / 5
    folder.mkdir()
    state = {f"transformer.{name}": value for name, value in trunk.state_dict().items()}
    torch.save(state | {"v_head.weight": head}, folder / "pytorch_model.bin")
    shutil.copy(base / "config.json", folder)
    _with_tokenizer(base, folder)
    return lambda ids: float(trunk(torch.tensor([ids])).last_hidden_state[0, -1] @ head[0])


def weighted_mean(trunk, ids, normalize=True):
    """Return SGPT's position-weighted mean of the final hidden states, as its README computes
    it.
    """
    states = trunk(torch.tensor([ids])).last_hidden_state[0]
    weights = torch.arange(1, len(ids) + 1.0)[:, None]
    vector = ((states * weights).sum(0) / weights.sum()).detach()
    return (vector / vector.norm() if normalize else vector).numpy()
