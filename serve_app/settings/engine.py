"""Settings that choose the model and shape the engine, with or without Ray."""

from typing import Any, Literal

from pydantic import Field

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared, Source, Texts

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16", "float16"]
MIN_WINDOW = 16


class EngineSettings(Declared):
    model: Source | None = Field(
        None,
        description="Hub id, folder, archive or URL. Default: GPT-J-6B on a GPU, else pythia-410m.",
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    tokenizer: Source | None = Field(
        None, description="Hub id or folder of a tokenizer to use instead."
    )
    lora: Source | None = Field(None, description="A PEFT LoRA adapter to merge into the weights.")
    training_config: Source | None = Field(
        None, description="The training JSON of a mesh-transformer-jax checkpoint."
    )
    soft_prompts: Texts = Field((), description="Soft prompt files or folders.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Precision of the weights and KV cache."
    )
    quantize: Literal["none", "int8"] = Field("none", description="Keep the weights in 8 bits.")
    pack_weights: bool = Field(
        True,
        description="On a CPU, keep a faster private copy of the weights instead of sharing them.",
    )
    kv_cache_tokens: int | None = Field(
        None, ge=16, description="Tokens the KV cache holds. Default: sized from free memory."
    )
    max_batch_size: int = Field(128, ge=1, le=1024, description="Most sequences in one step.")
    max_step_tokens: int | None = Field(
        None, ge=16, description="Most tokens in one step. Default: 512 on a CPU, 2048 on a GPU."
    )
    speculate: int = Field(
        4, ge=0, le=16, description="Most draft tokens to verify a step; 0 turns speculation off."
    )
    attention_window: int | None = Field(
        None,
        ge=MIN_WINDOW,
        description="Attend to only this many recent tokens, unless a request says.",
    )
    attention_sinks: int = Field(
        4, ge=0, le=16, description="First tokens that stay visible under an attention window."
    )
    prefix_lm: bool = Field(
        False,
        description="Read prompts bidirectionally, as GPT-JT was trained, unless a request says.",
    )
    gpu_path: Literal["graphs", "kernels", "plain"] = Field(
        "graphs",
        description="The fastest GPU path to try: CUDA graphs, Triton kernels or plain torch.",
    )
    tensor_parallel: int = Field(1, ge=1, description="GPUs that share each layer.")
    pipeline_parallel: int = Field(1, ge=1, description="Stages that the layers are divided into.")

    def model_post_init(self, _: Any) -> None:
        if self.prefix_lm and self.attention_window:
            raise SettingsError("prefix_lm cannot be combined with attention_window")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def step_tokens(self, device: Device) -> int:
        return self.max_step_tokens or (2048 if device == "cuda" else 512)
