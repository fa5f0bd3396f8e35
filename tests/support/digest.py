"""An engine with a fake model, which stores in each KV slot a hash of all that its token attends
to.
"""

import numpy as np
import tokenizers
import torch

from serve_app.engine.engine import Engine
from serve_app.model.config import BLOCK_SIZE, ModelConfig
from serve_app.model.runner import ModelRunner
from serve_app.protocol.model_info import ModelInfo
from serve_app.settings.engine import EngineSettings

VOCABULARY, SINKS = 12, 2
CONFIG = ModelConfig(
    vocab_size=VOCABULARY,
    width=1,
    layers=1,
    heads=1,
    inner=1,
    rotary_dim=0,
    context=256,
    eos_token_id=11,
)
LETTERS = {letter: token for token, letter in enumerate("abcdefghijkl")}
TOKENIZER = tokenizers.Tokenizer(tokenizers.models.BPE(LETTERS, [])).to_str()
SOFT = {name: np.full((5, 1), value, np.float32) for name, value in [("one", 50), ("two", 60)]}
LOGITS = torch.randn(9973, VOCABULARY, generator=torch.Generator().manual_seed(0))
LOGITS[:, :2] += 2  # Repetitive enough for drafts to be made, and sometimes to be right.


def digest(token, position, seen):
    return hash((token, position, *seen)) % len(LOGITS)


def visible(position, window):
    first = max(position - window + 1, 0) if window else 0
    return [*range(min(SINKS, first)), *range(first, position)]


class DigestModel(ModelRunner):
    def __init__(self, blocks, asynchronous):
        self.blocks, self.asynchronous = blocks, asynchronous
        self.carried = 0
        self.kv = np.zeros((blocks, BLOCK_SIZE), np.int64)

    def run(self, batch, carried=None):
        self.kv[batch.copies[:, 1]] = self.kv[batch.copies[:, 0]]
        assert len(set(batch.slots)) == len(batch.slots) and batch.slots.min() >= BLOCK_SIZE
        self._reorder_beams(batch, carried)
        tokens = batch.tokens.copy()
        if carried:
            tokens[... if carried.rows is None else carried.rows.numpy()] = carried.tokens.numpy()
            self.carried += len(carried.tokens)
        tokens[batch.override_rows] = batch.overrides[:, 0]
        edits, reads, depth = batch.taps or ([], [], 1)
        for edit in edits:
            assert edit.layer == 0
            before = tokens[edit.rows] if edit.kind == "add" else 0
            tokens[edit.rows] = before + edit.scale * edit.vectors[:, 0]
        for index, table in enumerate(batch.block_tables):
            for row in range(*batch.starts[index : index + 2]):
                position = int(batch.positions[row])
                seen = self.kv[table].ravel()[visible(position, batch.windows[index])].tolist()
                self.kv.flat[batch.slots[row]] = digest(int(tokens[row]), position, seen)
        if not depth:
            self.kv.flat[batch.slots] = -1
        layers = [tokens, self.kv.flat[batch.slots]]
        rows = [layers[depth][batch.output_rows], *(layers[layer][own] for layer, own in reads)]
        return torch.tensor(np.concatenate(rows)).float()[:, None]

    def _reorder_beams(self, batch, carried):
        parents, before = batch.beam_parents.copy(), self.kv.copy()
        if carried and carried.parent_offsets is not None:
            chosen = ... if carried.beams is None else carried.beams.numpy()
            parents[chosen] += carried.parent_offsets.numpy()
        for beam, parent in zip(batch.beams, batch.beams[parents], strict=True):
            assert batch.groups[beam] == batch.groups[parent]
            own = slice(batch.prefixes[beam] // BLOCK_SIZE, None)
            self.kv[batch.block_tables[beam, own]] = before[batch.block_tables[parent, own]]

    def final_states(self, hidden):
        raise NotImplementedError

    def logits(self, hidden):
        return LOGITS[hidden[:, 0].long()]


def make_engine(blocks, overlap=False, **given_settings):
    info = ModelInfo(
        name="digest",
        config=CONFIG,
        device="cpu",
        dtype="float32",
        settings=EngineSettings(attention_sinks=SINKS, **given_settings),
        tokenizer_json=TOKENIZER,
        soft_prompts=SOFT,
    )
    return Engine(info, DigestModel(blocks, overlap), fetch_adapter=None)
