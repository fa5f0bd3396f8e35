"""Reads and changes the residual stream as researchers do without us: transformers with hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import AutoModelForCausalLM

Hook = Callable[[int, torch.Tensor], None]
"""A function of a layer's number and its states [batch, positions, width], which it may change."""


class _ReachedError(Exception):
    """Ends a forward pass at the deepest layer that is wanted."""


class Hooked:
    """A transformers model in float32. Each method takes the batch size to run at."""

    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        trunk = self.model.base_model
        is_pythia = hasattr(trunk, "layers")
        self._readers = (
            [*trunk.layers, trunk.final_layer_norm] if is_pythia else [*trunk.h, trunk.ln_f]
        )
        """For each layer of the residual stream, the module whose input it is."""

    @contextmanager
    def _hooked(self, hook: Hook) -> Iterator[None]:
        handles = [
            module.register_forward_pre_hook(lambda _, given, layer=layer: hook(layer, given[0]))
            for layer, module in enumerate(self._readers)
        ]
        try:
            with torch.inference_mode():
                yield
        except _ReachedError:
            pass
        finally:
            for handle in handles:
                handle.remove()

    def last_states(self, prompts: list[list[int]], layers: list[int], batch: int) -> np.ndarray:
        """Return [prompts, layers, width]. Batches are sorted by length, with no head."""
        states = torch.empty(len(prompts), len(layers), self.model.config.hidden_size)
        order = torch.tensor([len(prompt) for prompt in prompts]).argsort()
        for own in order.split(batch):
            ids = [torch.tensor(prompts[index]) for index in own]
            lasts = [len(one) - 1 for one in ids]

            def read(layer, hidden, own=own, lasts=lasts):
                if layer in layers:
                    states[own, layers.index(layer)] = hidden[range(len(own)), lasts]
                if layer == max(layers):
                    raise _ReachedError

            with self._hooked(read):  # Padding on the right needs no mask.
                padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
                self.model.base_model(padded, use_cache=False)
        return states.numpy()

    def trace(
        self,
        prompt: list[int],
        answer: int,
        noise: dict,
        restored: list[dict],
        batch: int,
    ) -> np.ndarray:
        """Return the answer's log-probability with the noise and each of the restored states."""
        logprobs = []
        for start in range(0, len(restored), batch):
            own = restored[start : start + batch]

            def change(layer, hidden, own=own):
                if layer == noise["layer"]:
                    hidden[:, noise["positions"]] += torch.from_numpy(noise["add"])
                for row, one in enumerate(own):
                    if one["layer"] == layer:
                        hidden[row, one["positions"]] = torch.from_numpy(one["set"])

            with self._hooked(change):
                ids = torch.tensor([prompt] * len(own))
                logits = self.model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]
                logprobs += logits.log_softmax(1)[:, answer].tolist()
        return np.array(logprobs)

    def steered(
        self, prompts: list[list[int]], layer: int, vectors: np.ndarray, count: int, batch: int
    ) -> np.ndarray:
        """Return `count` greedy tokens for each prompt, with its own vector added at `layer`."""
        tokens = []
        for start in range(0, len(prompts), batch):
            own = [torch.tensor(prompt) for prompt in prompts[start : start + batch]]
            ids = torch.nn.utils.rnn.pad_sequence(own, True, -1, "left")
            added = torch.from_numpy(vectors[start : start + batch, None])

            def steer(reached, hidden, added=added):
                if reached == layer:
                    hidden += added

            with self._hooked(steer):
                tokens += self.model.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    max_new_tokens=count,
                    do_sample=False,
                    eos_token_id=None,
                    pad_token_id=0,
                )[:, -count:].tolist()
        return np.array(tokens)
