"""Opens a source of any layout."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from serve_app.checkpoints.adapters.lora import Adapter
from serve_app.checkpoints.adapters.merging import merged
from serve_app.checkpoints.chat import TokenizerNotes, chat_format, read_notes
from serve_app.checkpoints.formats.stored import CheckedTensors, dtype_name, main_dtype
from serve_app.checkpoints.generation import GenerationConfig, read_generation
from serve_app.checkpoints.layouts.detect import find_source, read_source
from serve_app.checkpoints.sources.folders import open_folder
from serve_app.checkpoints.tokenizer import TOKENIZER_FILES, read_tokenizer
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Part
from serve_app.protocol.chat.formats import ChatFormat


@dataclass(frozen=True)
class Checkpoint:
    layout: str
    config: ModelConfig
    dtype: str
    """What most of the weights are stored as."""
    tokenizer_json: str = field(repr=False)
    notes: TokenizerNotes
    chat: ChatFormat
    generation: GenerationConfig
    weights: CheckedTensors = field(repr=False)

    @property
    def other_end_tokens(self) -> tuple[int, ...]:
        ends = {*self.generation.end_tokens, *self.generation.configured_ends}
        return tuple(sorted(ends - {self.config.eos_token_id}))

    def parts(self) -> Iterator[Part]:
        """Read, check and fuse one part at a time. Matrices are of any float type, or quantised."""
        return self.weights.fuse(self.config, self.weights.tensors)


def open_checkpoint(
    source: str,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    lora: str | None = None,
    training_config: str | None = None,
    chat_template: str | None = None,
) -> Checkpoint:
    """Download what is not at hand, and check every name and shape without reading a tensor."""
    adapter = Adapter(open_folder(lora)) if lora else None
    weights, folder = read_source(find_source(source, revision), training_config)
    folders = [folder]
    if adapter:
        weights = merged(weights, adapter)
        folders.insert(0, adapter.folder)
        if not tokenizer and adapter.folder.find_optional(*TOKENIZER_FILES):
            folder = adapter.folder
    found = read_tokenizer(weights, folder, tokenizer or None)
    config = replace(weights.config, eos_token_id=found.end_token)
    notes = read_notes(found.folder)
    chat = chat_format(notes, chat_template, found.end_name)
    generation = read_generation(folders, found.json, config.vocab_size)
    dtype = dtype_name(main_dtype(weights.tensors))
    return Checkpoint(weights.layout, config, dtype, found.json, notes, chat, generation, weights)
