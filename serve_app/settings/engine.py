"""Settings that choose the model and configure the engine, with or without Ray."""

from typing import Any, Literal

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared, Source, Texts, described

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8", "int4", "fp8"]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
RewardPosition = Literal["at_end_token", "before_end_token"]
MIN_WINDOW = 16
USUAL_BATCH_SIZE = 128
LARGEST_BATCH_SIZE = 1024


class EngineSettings(Declared):
    model: Source | None = described(
        None, "Hub id, folder, file or URL. Default: GPT-J-6B on a GPU, else pythia-410m."
    )
    revision: str | None = described(None, "Branch, tag or commit of a hub model.")
    tokenizer: Source | None = described(None, "Hub id or folder of a tokenizer to use instead.")
    lora: Source | None = described(None, "A PEFT LoRA adapter to merge into the weights.")
    adapters: Texts = described(
        (), "LoRA folders or hub ids that requests may pick: SOURCE or NAME=SOURCE."
    )
    adapters_dir: Source | None = described(
        None, "A folder of adapters, which may be added or replaced while serving."
    )
    max_loaded_adapters: int = described(8, "Adapters that a replica holds at once.", ge=1, le=256)
    max_adapter_rank: int | None = described(
        None,
        "Largest rank of an adapter. Default: that of `adapters`, and with a folder at least 16.",
        ge=1,
        le=1024,
    )
    generation_defaults: bool = described(
        True, "The sampling options of generation_config.json fill in what a request leaves out."
    )
    training_config: Source | None = described(
        None, "The training JSON of a mesh-transformer-jax checkpoint."
    )
    soft_prompts: Texts = described((), "Soft prompt files or folders.")
    vectors: Source | None = described(
        None, "A .npy or .safetensors file, or a folder of them, of vectors for interventions."
    )
    chat_template: Source | None = described(
        None,
        "A Jinja file, or plain, pygmalion, alpaca, gpt4all or gpt-jt. Default: the checkpoint's.",
    )
    problem_type: ProblemType | None = described(
        None, "How a classifier's logits become probabilities. Default: as its config says."
    )
    reward_position: RewardPosition | None = described(
        None, "Where a reward model's score is read. A trlX checkpoint does not say."
    )
    sgpt_brackets: bool | None = described(
        None, "Put SGPT's brackets around texts to embed. Default: if the name has `specb`."
    )
    device: Literal["auto", "cpu", "cuda"] = described("auto", "Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = described(
        "auto", "Precision of the weights and KV cache."
    )
    quantize: Quantization = described("none", "Round the weights to fewer bits.")
    cache_rounded: bool = described(
        True, "Keep the weights that `quantize` rounds on disk, for the next start."
    )
    kv_dtype: Literal["auto", "int8"] = described(
        "auto", "Precision of the KV cache: that of `dtype`, or int8 for half the memory."
    )
    pack_weights: bool = described(
        True, "On a CPU, put the weights in the kernels' order, which may take a private copy."
    )
    kv_cache_tokens: int | None = described(
        None, "Tokens the KV cache holds. Default: sized from free memory.", ge=16
    )
    max_batch_size: int | None = described(
        None,
        "Most sequences in one step. Default: 128, and up to 1024 on a GPU with the memory.",
        ge=1,
        le=LARGEST_BATCH_SIZE,
    )
    max_step_tokens: int | None = described(
        None, "Most tokens in one step. Default: 512 on a CPU, 2048 on a GPU.", ge=16
    )
    speculate: int = described(
        4, "Most draft tokens to verify per step; 0 turns speculation off.", ge=0, le=16
    )
    draft_model: Source | None = described(
        None, "A small model with the same tokenizer that guesses the draft tokens."
    )
    attention_window: int | None = described(
        None,
        "Attend to only this many recent tokens, unless a request overrides it.",
        ge=MIN_WINDOW,
    )
    attention_sinks: int = described(
        4, "First tokens that stay visible under an attention window.", ge=0, le=16
    )
    prefix_lm: bool | None = described(
        None,
        "Read prompts bidirectionally, unless a request overrides it. Default: the checkpoint's.",
    )
    gpu_path: Literal["graphs", "kernels", "plain"] = described(
        "graphs", "The fastest GPU path to try: CUDA graphs, Triton kernels or plain torch."
    )
    tensor_parallel: int = described(1, "GPUs that share each layer.", ge=1)
    pipeline_parallel: int = described(1, "Stages that the layers are divided into.", ge=1)

    def model_post_init(self, _: Any) -> None:
        if self.prefix_lm and self.attention_window:
            raise SettingsError("prefix_lm cannot be combined with attention_window")
        if self.draft_model and not self.speculate:
            raise SettingsError("draft_model cannot be combined with speculate=0")

    @property
    def ranks(self) -> int:
        """The number of processes that one replica's model is divided among."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def adapter_slots(self) -> int:
        """The number of adapters that an engine can hold at once."""
        most = self.max_loaded_adapters
        return most if self.adapters_dir else min(most, len(self.adapters))

    def step_tokens(self, device: Device) -> int:
        return self.max_step_tokens or (2048 if device == "cuda" else 512)
