"""Settings that choose the model and shape the engine, with or without Ray."""

from dataclasses import dataclass
from typing import Literal

from serve_app.errors import SettingsError
from serve_app.settings.fields import described
from serve_app.settings.group import SettingsGroup

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16", "float16"]
MIN_WINDOW = 16


@dataclass(frozen=True, kw_only=True)
class EngineSettings(SettingsGroup):
    model: str | None = described(
        None, "Hub id, folder, archive or URL. Default: GPT-J-6B on a GPU, else pythia-410m."
    )
    revision: str | None = described(None, "Branch, tag or commit of a hub model.")
    tokenizer: str | None = described(None, "Hub id or folder of a tokenizer to use instead.")
    lora: str | None = described(None, "A PEFT LoRA adapter to merge into the weights.")
    training_config: str | None = described(
        None, "The training JSON of a mesh-transformer-jax checkpoint."
    )
    soft_prompts: tuple[str, ...] = described((), "Soft prompt files or folders.")
    device: Literal["auto", "cpu", "cuda"] = described("auto", "Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = described(
        "auto", "Precision of the weights and KV cache."
    )
    quantize: Literal["none", "int8"] = described("none", "Keep the weights in 8 bits.")
    pack_weights: bool = described(
        True, "On a CPU, keep a faster private copy of the weights instead of sharing them."
    )
    kv_cache_tokens: int | None = described(
        None, "Tokens the KV cache holds. Default: sized from free memory.", minimum=16
    )
    max_batch_size: int = described(128, "Most sequences in one step.", minimum=1, maximum=1024)
    max_step_tokens: int | None = described(
        None, "Most tokens in one step. Default: 512 on a CPU, 2048 on a GPU.", minimum=16
    )
    speculate: int = described(
        4, "Most draft tokens to verify a step; 0 turns speculation off.", minimum=0, maximum=16
    )
    attention_window: int | None = described(
        None, "Attend to only this many recent tokens, unless a request says.", minimum=MIN_WINDOW
    )
    attention_sinks: int = described(
        4, "First tokens that stay visible under an attention window.", minimum=0, maximum=16
    )
    prefix_lm: bool = described(
        False, "Read prompts bidirectionally, as GPT-JT was trained, unless a request says."
    )
    gpu_path: Literal["graphs", "kernels", "plain"] = described(
        "graphs", "On a GPU, the fastest path to try: CUDA graphs, Triton kernels or plain torch."
    )
    tensor_parallel: int = described(1, "GPUs that share each layer.", minimum=1)
    pipeline_parallel: int = described(1, "Stages that the layers are divided into.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefix_lm and self.attention_window:
            raise SettingsError("prefix_lm cannot be combined with attention_window")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def step_tokens(self, device: Device) -> int:
        return self.max_step_tokens or (2048 if device == "cuda" else 512)
