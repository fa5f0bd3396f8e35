"""Opens a checkpoint of any layout, with its tokenizer, chat format and any classifier head."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from serve_app.checkpoints.adapters.lora import Adapter
from serve_app.checkpoints.adapters.merging import merged
from serve_app.checkpoints.adapters.sketches import SKETCH_FILE, Sketch, read_sketches, sketch_ends
from serve_app.checkpoints.chat import TokenizerNotes, chat_format, end_tokens, read_notes
from serve_app.checkpoints.embedder import (
    EmbedderFiles,
    embedder_files,
    read_brackets,
    read_embedder,
)
from serve_app.checkpoints.export.stock import is_stock_config
from serve_app.checkpoints.fine_tunes import FineTune, is_gpt_jt, own_names, recognise
from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.stored import CheckedTensors, dtype_name, main_dtype
from serve_app.checkpoints.generation import GenerationConfig, read_first, read_generation
from serve_app.checkpoints.layouts.configs import QUANTISED
from serve_app.checkpoints.layouts.detect import find_source, read_source
from serve_app.checkpoints.layouts.heads import VALUE, read_classifier
from serve_app.checkpoints.sources.folders import Folder
from serve_app.checkpoints.sources.locating import open_folder, settled
from serve_app.checkpoints.tokenizer import (
    added_tokens,
    has_tokenizer,
    read_tokenizer,
    with_special_tokens,
)
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Part
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.heads import Classifier, Embedder


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: its config, its tokenizer and a reader of its weights."""

    layout: str
    config: ModelConfig
    dtype: str
    """The dtype in which most of the weights are stored."""
    tokenizer_json: str = field(repr=False)
    notes: TokenizerNotes
    chat: ChatFormat
    generation: GenerationConfig
    other_end_tokens: tuple[int, ...]
    fine_tune: FineTune | None
    embedder: Embedder
    embedder_files: EmbedderFiles
    classifier: Classifier | None
    undecided: tuple[str, ...]
    """The names of settings, such as `prefix_lm`, that the user must give because the files do not
    record them. `undecided.decided` applies them."""
    folder: Folder
    weights: CheckedTensors = field(repr=False)

    def sketches(self) -> dict[str, Sketch]:
        """Return random projections of the embedding and LM head, to compare with an adapter's.

        A folder from `gptj convert --quantize` stores those of the unquantised model, and they are
        read from there. See `adapters.sketches`.
        """
        if self.layout != QUANTISED:
            return sketch_ends(self.weights.tensors)
        path = self.folder.find_optional(SKETCH_FILE)
        return read_sketches(path) if path else {}

    def parts(self) -> Iterator[Part]:
        """Read and yield the embedding, each fused layer, and the final norm with the LM head.

        They are read one at a time. Their matrices may be of any float type, or quantised.
        """
        return self.weights.fuse(self.config, self.weights.tensors)


def open_checkpoint(
    source: str,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    lora: str | None = None,
    training_config: str | None = None,
    chat_template: str | None = None,
    as_draft: bool = False,
) -> Checkpoint:
    """Download any missing files, and check every tensor's name and shape. Weights load later."""
    adapter = open_adapter(lora)
    place = find_source(settled(source), revision)
    weights, folder = read_source(place, training_config, as_draft=as_draft)
    return checkpoint_of(
        weights,
        folder,
        adapter,
        source=source,
        tokenizer=tokenizer,
        lora=lora,
        chat_template=chat_template,
    )


def open_adapter(lora: str | None) -> Adapter | None:
    return Adapter(open_folder(settled(lora))) if lora else None


def checkpoint_of(
    weights: CheckedTensors,
    folder: Folder,
    adapter: Adapter | None,
    *,
    source: str,
    tokenizer: str | None,
    lora: str | None,
    chat_template: str | None,
) -> Checkpoint:
    """Merge any adapter into checked weights, and read the tokenizer and configs that go with them.

    `source` and `lora` are the names of the model and the adapter, which may reveal a fine-tune.
    """
    folders = [folder]
    tokenizer_folder = folder
    if adapter:
        weights = merged(weights, adapter, folder)
        folders.insert(0, adapter.folder)
        if not tokenizer and has_tokenizer(adapter.folder):
            tokenizer_folder = adapter.folder
    found = read_tokenizer(weights, tokenizer_folder, tokenizer or None)
    notes = read_notes(found.folder)
    added = added_tokens(found.json)
    fields = Fields(read_first([folder], "config.json"), f"{folder}/config.json")
    origins = (source, fields.get("_name_or_path"))
    sources = [name for name in origins if name and isinstance(name, str)]
    fine_tune = recognise([lora, *sources] if lora else sources)
    names = [name for one in sources for name in own_names(one)]
    files = next((own for own in map(embedder_files, folders) if own.paths), EmbedderFiles())
    brackets = read_brackets(fields, [*names, *(own_names(lora) if lora else ())])
    embedder = read_embedder(files, notes.settings, brackets)
    undecided = {
        # A folder from `gptj convert` with no stored attention masks is known to be causal.
        "prefix_lm": weights.prefix_lm is None
        and is_gpt_jt(names)
        and not is_stock_config(fields.values),
    }
    if adapter and adapter.classifier:
        # PEFT saves no labels, so they are the base model's unless a config has been put there.
        if own_config := read_first([adapter.folder], "config.json"):
            fields = Fields(own_config, f"{adapter.folder}/config.json")
        undecided["problem_type"] = not (own_config or fields.get("problem_type"))
    classifier = read_classifier(weights.classifier, fields, weights.config.width, found.end_token)
    if classifier and VALUE in weights.classifier:
        undecided["reward_position"] = classifier.reward_position is None
    chat = chat_format(chat_template, notes, fine_tune, found.end_name, added)
    generation = read_generation(folders, added.values(), weights.config.vocab_size)
    ends = {*generation.end_tokens, *generation.configured_ends, *end_tokens(notes, chat, added)}
    checkpoint = Checkpoint(
        layout=weights.layout,
        config=replace(weights.config, eos_token_id=found.end_token),
        dtype=dtype_name(main_dtype(weights.tensors)),
        tokenizer_json=with_special_tokens(found.json, {found.end_token, *ends}),
        notes=notes,
        chat=chat,
        generation=generation,
        other_end_tokens=tuple(sorted(ends - {found.end_token})),
        fine_tune=fine_tune,
        embedder=embedder,
        embedder_files=files,
        classifier=classifier,
        undecided=tuple(name for name in undecided if undecided[name]),
        folder=folder,
        weights=weights,
    )
    for read in (*folders, found.folder):
        read.mark_complete()
    return checkpoint
