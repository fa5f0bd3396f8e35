"""Describes the model's outputs besides logits: pooled embeddings and classification heads."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from serve_app.settings.engine import ProblemType, RewardPosition

PoolingMode = Literal["weightedmean", "mean", "mean_sqrt_len_tokens", "lasttoken", "cls"]
"""sentence-transformers' pooling modes. Each is a weighted sum of a prompt's final states."""


def pooling_weights(mode: PoolingMode, tokens: int) -> tuple[int, NDArray[np.float64]]:
    """Return the index of the first pooled token, and the weights of the tokens from there on."""
    if mode in ("lasttoken", "cls"):
        return tokens - 1 if mode == "lasttoken" else 0, np.ones(1)
    weights = np.arange(1.0, tokens + 1) if mode == "weightedmean" else np.ones(tokens)
    return 0, weights / (np.sqrt(tokens) if mode == "mean_sqrt_len_tokens" else weights.sum())


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """A checkpoint's settings for embedding a text, from its sentence-transformers files.

    The defaults apply to whatever those files do not set.
    """

    mode: PoolingMode = "weightedmean"
    normalizes: bool = True
    max_tokens: int | None = None
    keeps_end: bool = False
    """Whether truncation cuts off a text's start, and not its end."""
    dimensions: int | None = None
    """The default number of dimensions to keep. As in sentence-transformers, they are cut after
    normalising.
    """
    lower_case: bool = False
    prefixes: dict[str | None, str] = field(default_factory=dict)
    """Maps "query", "document" or None (no stated type) to the text that goes before an input."""
    brackets: bool | None = None
    """Whether a query's tokens go within `[` and `]`, and a document's within `{` and `}`.

    None if neither a setting, the config nor the model's name says.
    """
    fault: str | None = None
    """The reason why embedding is refused, if the files ask for something that is not supported."""

    @property
    def may_be_sgpt(self) -> bool:
        """Whether this may be an SGPT model, with no setting or file to say if it needs brackets.

        Some SGPT models need `[]` around a query and `{}` around a document. A model is a candidate
        if it uses SGPT's weighted-mean pooling and has no sentence-transformers prompts.
        """
        has_prompts = any(self.prefixes.values())
        return self.brackets is None and self.mode == "weightedmean" and not has_prompts

    def describe(self) -> str:
        facts = [f"embeds by {self.mode}"]
        if self.normalizes:
            facts.append("normalised")
        if self.brackets:
            facts.append("with SGPT's brackets")
        return ", ".join(facts)


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A linear classification head on one token's final hidden state.

    A reward model is treated as a regression with one label.
    """

    weight: NDArray[np.float32] = field(repr=False)
    """[labels, width]"""
    labels: tuple[str, ...]
    problem_type: ProblemType
    pad_token: int | None
    """The head reads the last token that is not this one, unless `reward_position` is set."""
    reward_position: RewardPosition | None = None
    """Whether the head reads the input's first end token, or the token before that."""
