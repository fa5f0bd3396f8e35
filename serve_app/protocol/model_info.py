"""Describes a prepared model and its adapters, without their weights."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.model.config import ModelConfig
from serve_app.protocol.chat.formats import BUILT_IN, ChatFormat
from serve_app.protocol.heads import Classifier, Embedder
from serve_app.protocol.options import Options
from serve_app.settings.engine import Device, EngineSettings, Precision


@dataclass(frozen=True, kw_only=True)
class AdapterInfo:
    """A LoRA adapter's metadata. Two are equal if their names and weight hashes are."""

    name: str
    version: str = ""
    """A hash of the weights."""
    source: str = field(default="", compare=False)
    commit: str | None = field(default=None, compare=False)
    """The commit that a hub adapter was read at. A later push does not change a running model."""
    rank: int = field(default=0, compare=False)
    end_tokens: tuple[int, ...] = field(default=(), compare=False)
    chat: ChatFormat | None = field(default=None, compare=False)
    defaults: dict[str, float] | None = field(default=None, compare=False)
    """The sampling defaults that replace the model's, if the adapter has a generation_config.json.
    """
    embedder: Embedder | None = field(default=None, compare=False)
    """Replaces the model's way to embed, if the adapter has sentence-transformers' files."""
    fault: str | None = field(default=None, compare=False)
    """The reason why an adapter of `adapters_dir` cannot be served, if it is broken."""


class AdapterStatus(NamedTuple):
    """What `/v1/models` and `/status` report of one folder of `adapters_dir`."""

    version: str | None = None
    """The hash of the weights being served, or None if none have loaded."""
    error: str | None = None
    """The reason why the folder's current files are not served."""
    loaded_at: float | None = None
    """When the served version was prepared, in seconds since 1970."""
    load_seconds: float | None = None
    last_failure: str | None = None
    """The most recent loading error. It is kept even after a later version has loaded."""
    failed_at: float | None = None


class StoredVector(NamedTuple):
    """A vector that interventions may name, and the layer that they change unless they give one."""

    layer: int
    vector: NDArray[np.float32]
    """[width]"""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A prepared model's shape, tokenizer and defaults."""

    name: str
    config: ModelConfig
    device: Device
    dtype: Precision
    settings: EngineSettings
    tokenizer_json: str = field(repr=False)
    soft_prompts: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False)
    """Maps a soft prompt's name to its [tokens, width] array. Its task number is its position."""
    vectors: dict[str, StoredVector] = field(default_factory=dict, repr=False)
    """The vectors of the `vectors` setting, by name."""
    chat: ChatFormat = BUILT_IN["plain"]
    embedder: Embedder = field(default_factory=Embedder)
    classifier: Classifier | None = None
    other_end_tokens: tuple[int, ...] = ()
    defaults: dict[str, float] = field(default_factory=dict)
    """The checkpoint's sampling defaults, for options that a request does not give."""
    adapters: dict[str, AdapterInfo] = field(default_factory=dict)
    """The adapters that the `adapters` setting lists, by name."""
    folded_norms: NDArray[np.float32] | None = field(default=None, repr=False)
    """Pythia's original LayerNorm weights: [layers, attention | MLP, scale | shift, width].

    They are folded into the model's matrices, so must be folded into its LoRA adapters too.
    """
    has_gptj_names: bool = True
    """Whether an adapter that names GPT-J's modules can have been trained on this model."""
    sketches: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False)
    """Small summaries of the token embedding and the LM head.

    Some adapters include copies of those weights, which are compared with these summaries.
    """
    source_paths: tuple[str, ...] = ()
    """A local model's absolute path, and the same path with links resolved. Otherwise empty."""
    working_folder: str = "/"
    fingerprint: str = ""
    """On a server, a hash of the settings, the model's files and our code."""

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return (self.config.eos_token_id, *self.other_end_tokens)

    def describe(self) -> str:
        """Return the one-line summary that is logged at the start."""
        count = self.config.parameters
        scheme = self.settings.quantize
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
        precision = self.dtype if scheme == "none" else f"{self.dtype} with {scheme} weights"
        if self.settings.kv_dtype == "int8":
            precision += ", int8 cache"
        facts = [f"{size} parameters, {precision}, {self.device}"]
        if self.settings.prefix_lm:
            facts.append("bidirectional prompts")
        if self.classifier:
            facts.append(f"classifies into {len(self.classifier.labels)} label(s)")
        elif not self.config.has_lm_head:
            facts.append(self.embedder.describe())
        if self.defaults:
            options = ", ".join(f"{name}={value:g}" for name, value in self.defaults.items())
            facts.append(f"defaults from generation_config.json: {options}")
        return f"{self.name} ({'; '.join(facts)})"

    @property
    def tasks(self) -> list[str]:
        """The tasks that the model supports, out of generate, classify and embed."""
        supported = {
            "generate": self.config.has_lm_head,
            "classify": self.classifier is not None,
            "embed": self.embedder.fault is None,
        }
        return [task for task in supported if supported[task]]

    def abilities(self) -> str:
        """Return the model's tasks (generate, classify, embed) as words for an error message.

        The text completes a sentence that begins "It can".
        """
        words = {
            "generate": "generate and score text",
            "classify": "classify (/classify, LLM.classify or --classify)",
            "embed": "embed (/v1/embeddings, LLM.embed or --embed)",
        }
        return ", and ".join(words[task] for task in self.tasks) or "do nothing else"

    def soft_length(self, options: Options) -> int:
        """Return the number of tokens in the options' soft prompt, or 0 if they name none.

        The options must have been through `InputProcessor.resolve`.
        """
        name = options.soft_prompt
        return len(self.soft_prompts[name]) if isinstance(name, str) else 0
