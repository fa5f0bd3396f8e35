"""All there is to know about a prepared model apart from its weights."""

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
    """An adapter apart from its weights. Two are equal if their names and weights are."""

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
    """In place of the model's, if it has a generation_config.json."""
    embedder: Embedder | None = field(default=None, compare=False)
    """Replaces the model's way to embed, if the adapter has sentence-transformers' files."""
    fault: str | None = field(default=None, compare=False)
    """Why it cannot be served, if it lies broken in `adapters_dir`."""


class AdapterStatus(NamedTuple):
    """What `/v1/models` and `/status` report of one folder of `adapters_dir`."""

    version: str | None = None
    """Of the weights that answer requests, once there are any."""
    error: str | None = None
    """Why what the folder holds now is not served."""
    loaded_at: float | None = None
    """When that version was prepared, in seconds since 1970."""
    load_seconds: float | None = None
    last_failure: str | None = None
    """Kept even after a later version has loaded."""
    failed_at: float | None = None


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
    """[tokens, width] by name. A prompt's task number is its place in this order."""
    chat: ChatFormat = BUILT_IN["plain"]
    embedder: Embedder = field(default_factory=Embedder)
    classifier: Classifier | None = None
    other_end_tokens: tuple[int, ...] = ()
    defaults: dict[str, float] = field(default_factory=dict)
    """For the options that a request does not give."""
    adapters: dict[str, AdapterInfo] = field(default_factory=dict)
    """The listed ones."""
    folded_norms: NDArray[np.float32] | None = field(default=None, repr=False)
    """For adapters trained on a Pythia: [layers, attention | MLP, scale | shift, width]."""
    has_gptj_names: bool = True
    """Whether an adapter that names GPT-J's modules can have been trained on this model."""
    sketches: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False)
    """For adapters that bring copies of the embedding and the head: what to compare those with."""
    source_paths: tuple[str, ...] = ()
    """If the model is on disk: its absolute path, and the same with links followed."""
    working_folder: str = "/"
    fingerprint: str = ""
    """On a server, it changes whenever the weights or the engine may have."""

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return (self.config.eos_token_id, *self.other_end_tokens)

    def describe(self) -> str:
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

    def abilities(self) -> str:
        """Words that follow "It can", for whoever has asked it for something else."""
        able = {
            "generate and score text": self.config.has_lm_head,
            "classify (/classify, LLM.classify or --classify)": self.classifier is not None,
            "embed (/v1/embeddings, LLM.embed or --embed)": self.embedder.fault is None,
        }
        return ", and ".join(words for words in able if able[words]) or "do nothing else"

    def soft_length(self, options: Options) -> int:
        """The positions taken by the soft prompt that resolved options name."""
        name = options.soft_prompt
        return len(self.soft_prompts[name]) if isinstance(name, str) else 0
