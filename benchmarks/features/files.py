"""Writes the files that both sides load: adapters, a soft prompt, a classifier and a template."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

ADAPTERS = [f"tune{number}" for number in range(8)]
SOFT_PROMPT = "style"
_RANK = 16
_SOFT_TOKENS = 20
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ '\\n' }}"
    "{% endfor %}Assistant:"
)


@dataclass
class Files:
    """The files for one model. Each is written into `folder` when it is first asked for."""

    model: str
    folder: Path

    @cached_property
    def adapters(self) -> list[Path]:
        """Random LoRAs on every linear map of the layers, as PEFT saves them."""
        torch.manual_seed(0)
        config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear")
        tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(self.model), config)
        for name in ADAPTERS:
            for weight in tuned.parameters():
                if weight.requires_grad:
                    torch.nn.init.normal_(weight, std=0.01)
            tuned.save_pretrained(self.folder / name, save_embedding_layers=False)
        return [self.folder / name for name in ADAPTERS]

    @cached_property
    def soft_prompt(self) -> Path:
        shape = (_SOFT_TOKENS, AutoConfig.from_pretrained(self.model).hidden_size)
        path = self.folder / f"{SOFT_PROMPT}.npy"
        np.save(path, np.random.default_rng(0).normal(0, 0.03, shape).astype(np.float32))
        return path

    @cached_property
    def chat_template(self) -> Path:
        path = self.folder / "chat.jinja"
        path.write_text(_TEMPLATE)
        return path

    @cached_property
    def classifier(self) -> Path:
        """The model with a random head of three labels."""
        torch.manual_seed(0)
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        model = AutoModelForSequenceClassification.from_pretrained(
            self.model, num_labels=3, pad_token_id=tokenizer.eos_token_id, dtype=torch.float32
        )
        for part in (model, tokenizer):
            part.save_pretrained(self.folder / "classifier")
        return self.folder / "classifier"
