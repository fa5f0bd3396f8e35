"""Reuses transformers' KV cache: for a common prefix, for a growing chat, and under a window."""

from copy import deepcopy
from itertools import takewhile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

_WINDOW_CHUNK = 256
"""The prompt tokens that are read at a time under a window."""
_SINKS = 4


def common_length(rows: list[list[int]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


class Rows:
    """A batch of sequences, of which `cache` holds the first columns. `mask` is 0 for padding."""

    def __init__(self, count: int, prefix: DynamicCache | None = None) -> None:
        self.cache = DynamicCache() if prefix is None else deepcopy(prefix)
        self.cache.batch_repeat_interleave(count)
        self.mask = torch.ones(count, self.cache.get_seq_length(), dtype=torch.int64)
        self.tokens = torch.zeros_like(self.mask)

    def extend(self, added: list[list[int]]) -> None:
        """Append tokens to each row. They are padded on the left, so that all rows end together."""
        rows = list(map(torch.tensor, added))
        tokens, mask = (
            pad_sequence(own, batch_first=True, padding_side="left")
            for own in (rows, list(map(torch.ones_like, rows)))
        )
        self.tokens = torch.cat([self.tokens, tokens], 1)
        self.mask = torch.cat([self.mask, mask], 1)

    def rewrite(self, prompts: list[list[int]]) -> None:
        """Make the rows hold `prompts`. Cached tokens that differ are masked, and the rest kept."""
        cached = self.cache.get_seq_length()
        self.tokens, self.mask = self.tokens[:, :cached], self.mask[:, :cached]
        added = []
        for tokens, mask, prompt in zip(self.tokens, self.mask, prompts, strict=True):
            kept = common_length([tokens[mask == 1].tolist(), prompt[:-1]])
            mask *= mask.cumsum(0) <= kept
            added.append(prompt[kept:])
        self.extend(added)

    def read(self, model, end: int | None = None) -> torch.Tensor:
        """Compute the columns up to `end` that are not cached, and return their final states."""
        new = slice(self.cache.get_seq_length(), end)
        return model.base_model(
            self.tokens[:, new],
            attention_mask=self.mask[:, :end],
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, new],
            cache=self.cache,
        ).last_hidden_state

    def fork(self, model, copies: int) -> None:
        """Compute each prompt once and copy its KV, where `generate` would compute every copy."""
        self.read(model, -1)
        self.cache.batch_repeat_interleave(copies)

    def generate(self, model, **arguments):
        """Run transformers' `generate`, and append the new tokens to the rows."""
        output = model.generate(
            input_ids=self.tokens,
            attention_mask=self.mask,
            cache=self.cache,
            return_dict_in_generate=True,
            **arguments,
        )
        self.new = output.sequences[:, self.tokens.shape[1] :]
        self.tokens = output.sequences
        self.mask = torch.nn.functional.pad(self.mask, (0, self.new.shape[1]), value=1)
        return output


def generate_in_window(model, prompts: list[list[int]], window: int, count: int) -> torch.Tensor:
    """Greedily generate `count` tokens, with only the window and its sinks in the cache.

    transformers has no window for these models, so this is a loop of its own with explicit masks.
    """
    rows = Rows(len(prompts))
    rows.extend(prompts)
    places = rows.mask.cumsum(1) - 1  # Padding is at -1.
    chunks = list(zip(*(own.split(_WINDOW_CHUNK, 1) for own in (rows.tokens, places)), strict=True))
    held = places[:, :0]
    new = []
    while len(new) < count:
        tokens, places = chunks.pop(0) if chunks else (new[-1], places[:, -1:] + 1)
        held = torch.cat([held, places], 1)
        keys, queries = held[:, None, None], places[:, None, :, None]
        seen = (keys <= queries) & (keys >= 0) & ((keys > queries - window) | (keys < _SINKS))
        states = model.base_model(
            tokens,
            attention_mask=torch.where(seen, 0, torch.finfo(torch.float32).min),
            position_ids=places.clamp(min=0),
            cache=rows.cache,
        ).last_hidden_state
        kept = seen[:, 0, -1].any(0)
        if not kept.all() and places.shape[1] > 1:  # A copy for each new token would cost more.
            held = held[:, kept]
            for layer in rows.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        if not chunks:
            new.append(model.get_output_embeddings()(states[:, -1:]).argmax(2))
    return torch.cat(new, 1)
