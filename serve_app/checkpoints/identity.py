"""Hashes the files that loading a model reads, to tell whether the model has changed.

Server updates, resumed batch jobs and `adapters_dir` all rely on these hashes. This imports no
torch and downloads no weights: a remote weights file is represented by its ETag or its hub hash.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from serve_app.checkpoints.adapters.places import CONFIG_FILE, WEIGHT_FILES, listed_adapters
from serve_app.checkpoints.digests import file_digest
from serve_app.checkpoints.embedder import embedder_files
from serve_app.checkpoints.layouts import configs
from serve_app.checkpoints.layouts.mesh_steps import find_step
from serve_app.checkpoints.sources.folders import ARCHIVE, BUCKET, URL, Folder, on_disk
from serve_app.checkpoints.sources.locating import open_folder, peek
from serve_app.checkpoints.vector_files import vector_files
from serve_app.settings.engine import EngineSettings

Identity = dict[str, str]
"""Maps a description for error messages, such as "the tokenizer's files", to those files' hash."""

_GENERATION_FILES = ("config.json", "generation_config.json")
_CHAT_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_PIECES = "shard_*/*.npz"
_FILES_AT_ONCE = 8


def identify(settings: EngineSettings) -> Identity:
    """Hash every source that the settings name. Raise CheckpointError if one cannot be reached."""
    own_tokenizer = not settings.tokenizer
    identity = {}
    if settings.model:
        identity["the model's files"] = _model(settings.model, settings.revision, own_tokenizer)
    if settings.tokenizer:
        identity["the tokenizer's files"] = _tokenizer(settings.tokenizer)
    if settings.lora:
        identity["the merged adapter"] = identify_adapter(settings.lora, tokenizer=own_tokenizer)
    for name, source in listed_adapters(settings).items():
        identity[f"the adapter {name}"] = identify_adapter(source)
    for source in settings.soft_prompts:
        if path := on_disk(source):
            found = identify_adapter(source) if path.is_dir() else _content(path)
            identity[f"the soft prompt {source}"] = found
    for path in vector_files(settings.vectors):
        identity[f"the vectors in {path.name}"] = _content(path)
    for source in (settings.training_config or "", settings.chat_template or ""):
        if path := on_disk(source):
            identity[f"the file {source}"] = _content(path)
    return identity


def identify_adapter(source: str, *, tokenizer: bool = False) -> str:
    """Hash a PEFT adapter's weights and config files, and its tokenizer if `tokenizer` is true.

    The tokenizer matters only for a merged adapter, whose tokenizer replaces the model's.
    """
    folder = open_folder(source)
    weights = _first_of(folder, WEIGHT_FILES)
    notes = [CONFIG_FILE, *_GENERATION_FILES, *_CHAT_FILES]
    return _with_embedder(_files(folder, weights, notes, tokenizer), folder)


def identify_code() -> str:
    """Hash this package's own source code."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*")):
        if source.suffix in (".py", ".c", ".h"):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _model(source: str, revision: str | None, tokenizer: bool) -> str:
    folder, file = peek(source, revision)
    # A URL is taken for an archive unless it ends like a weights file.
    if file is not None and (ARCHIVE.search(file) or (URL.match(source) and not folder.chosen)):
        return _files(folder, [file], [], tokenizer=False)
    if file is None:
        weights = _mesh_pieces(source, folder) or _find_weights(folder)
    else:
        weights = _find_weights(folder) if file == "config.json" else [file]
    if weights and weights[0].endswith(".index.json") and (index := folder.find(weights[0])):
        weights += configs.shard_names(index)
    elif weights == [configs.SPLIT_INDEX]:  # Reading this index would need torch.
        weights = [name for name in folder.names() if name.endswith(".pt")]
    notes = [*_GENERATION_FILES, "quantize_config.json", *(_CHAT_FILES if tokenizer else ())]
    return _with_embedder(_files(folder, weights, notes, tokenizer), folder)


def _with_embedder(identity: str, folder: Folder) -> str:
    """Return the hash `identity`, combined with any sentence-transformers files in the folder."""
    if pooling := {name: _content(path) for name, path in embedder_files(folder).paths.items()}:
        return _hash(pooling | {"": identity})
    return identity


def _tokenizer(source: str) -> str:
    path = on_disk(source)
    named = [path.name] if path and path.is_file() else []
    return _files(open_folder(source), named, _CHAT_FILES, tokenizer=named in ([], ["vocab.json"]))


def _find_weights(folder: Folder) -> list[str]:
    """List the one weights file or index that loading would read. The list may be empty."""
    if folder.find("config.json") and (usual := _first_of(folder, configs.WEIGHT_FILES)):
        return usual
    named = configs.named_weights(folder)
    return [named] if named else _first_of(folder, [configs.SPLIT_INDEX])


def _mesh_pieces(source: str, folder: Folder) -> list[str]:
    """List a mesh-transformer-jax checkpoint's .npz files, or nothing for any other source.

    The paths are relative to `folder`. A source in a bucket must be the step_N folder that holds
    the shards. A local source may also be the training run's folder above it, in which case the
    newest step_N is used.
    """
    if BUCKET.match(source):
        return [name for name in folder.names() if PurePath(name).match(_PIECES)]
    if on_disk(source) and (step := find_step(folder.path)):
        return [str(piece.relative_to(folder.path)) for piece in step.glob(_PIECES)]
    return []


def _first_of(folder: Folder, names: Sequence[str]) -> list[str]:
    """Return a list of the first of `names` that exists, or an empty list. Nothing is downloaded.

    As in `Folder.find`, a file that is already on this machine is preferred.
    """
    for look in (folder.local, folder.version):
        for name in names:
            if look(name):
                return [name]
    return []


def _files(folder: Folder, weights: Sequence[str], notes: Iterable[str], tokenizer: bool) -> str:
    """Return one hash of a folder's weight files, config files and, optionally, tokenizer.

    `weights` names the weight files. A remote one counts by its ETag or hub hash, and a local one
    by its SHA-256. `notes` names small config files, which are downloaded and hashed by content.
    Any of those that the folder lacks is skipped.
    """
    # With cached weights, loading skips the optional files that it cannot fetch, so do the same.
    find = folder.find_optional if all(map(folder.local, weights)) else folder.find
    paths = [find(name) for name in notes]
    if tokenizer:
        paths.append(vocabulary := find("tokenizer.json", "vocab.json"))
        if vocabulary is None:
            if others := folder.other_vocabularies():
                paths += [*others, find("added_tokens.json")]
        elif vocabulary.name == "vocab.json":
            paths += [find("merges.txt"), find("added_tokens.json")]
    versions = {path.name: _content(path) for path in paths if path}
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        found = threads.map(lambda name: _version(folder, name), weights)
        return _hash(versions | dict(zip(weights, found, strict=True)))


def _version(folder: Folder, name: str) -> str:
    if version := folder.version(name):
        return version
    path = folder.local(name)
    return _content(path) if path else "missing"


def _content(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:
        return "unreadable"  # Loading the file will report the error.


def _hash(versions: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(versions.items())).encode()).hexdigest()
