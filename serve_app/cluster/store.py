"""Converts a checkpoint in a Ray task, puts its weights in the object store, and fetches them.

Only the functions that touch tensors import torch, so that a process that merely holds the
references stays small.
"""

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.checkpoints.identity import Identity, identify
from serve_app.checkpoints.sources.commits import Commits, begin_start, pinned_commits
from serve_app.cluster.logs import show_logs
from serve_app.cluster.process import import_engine
from serve_app.errors import CheckpointError, GptjError, OutageError, say
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from torch import Tensor

    from serve_app.model.draft import DraftWeights
    from serve_app.model.weights import Part

_ATTEMPTS = 4
_ADAPTERS_AT_ONCE = 2
_FOR_DOWNLOADS = ("HF_", "AWS_", "GOOGLE_APPLICATION_CREDENTIALS")
_SECONDS_BETWEEN_REPORTS = 2


class StoredModel(NamedTuple):
    """A prepared model's info, and references to its weights in the object store."""

    info: ModelInfo
    parts: list["ray.ObjectRef[Any]"]
    """The embedding, each layer and the head. They live as long as the caller of `convert`."""
    adapters: dict[AdapterInfo, "ray.ObjectRef[Any]"]
    """The weights of the adapters that the `adapters` setting lists."""
    draft: "ray.ObjectRef[Any] | None" = None


class _Array(NamedTuple):
    """A tensor as a numpy array of bytes, and the name of its dtype.

    Ray shares numpy arrays without copying, but numpy has no bfloat16.
    """

    data: NDArray[np.uint8]
    dtype: str


def convert(
    settings: EngineSettings,
    folder: Path | None = None,
    pack: bool = False,
    variables: Mapping[str, str] | None = None,
    identity: Identity | None = None,
    commits: Commits = pinned_commits,
) -> StoredModel:
    """Prepare a model's weights in a task on this node, and return references to them.

    Relative paths in `settings` start from `folder`. With `pack`, the weights are stored in the CPU
    kernels' layout: replicas need no copy, but must have this kind of processor. `variables` are
    the environment variables for downloads, and default to this process's. With an `identity`, the
    conversion fails if the model's files have changed since that was taken. `commits` are the hub
    commits that this start has already pinned.
    """
    task: Any = _convert.options(scheduling_strategy=_here()).remote(
        settings,
        folder or Path.cwd(),
        pack,
        download_variables() if variables is None else variables,
        identity,
        commits,
    )
    results = list(task)
    try:
        ray.get(task.completed())
    except ray.exceptions.RayTaskError as error:
        raise CheckpointError(f"the weights could not be prepared: {error.cause!r}") from error
    except ray.exceptions.RayError as error:
        raise CheckpointError(
            f"the conversion task died {_ATTEMPTS} times, perhaps for lack of memory or disk: "
            + str(error).strip().partition("\n")[0]
        ) from None
    outcome = ray.get(results.pop())
    if isinstance(outcome, GptjError):
        raise outcome
    draft = results.pop(0) if settings.draft_model else None
    parts = len(results) - len(outcome.adapters)
    adapters = dict(zip(outcome.adapters.values(), results[parts:], strict=True))
    return StoredModel(outcome, results[:parts], adapters, draft)


class AdapterConverter:
    """Converts the adapters in `adapters_dir`, in an actor that lives as long as this object.

    The actor runs on this node. It imports torch while the replicas load, so that no request has to
    wait for that.
    """

    def __init__(self, info: ModelInfo) -> None:
        self._info = ray.put(info)
        reader: Any = ray.remote(_AdapterReader)
        self._reader = reader.options(
            num_cpus=0,
            max_restarts=-1,
            max_task_retries=_ATTEMPTS - 1,
            max_concurrency=_ADAPTERS_AT_ONCE,
            scheduling_strategy=_here(),
        ).remote()
        self._reader.warm_up.remote(self._info)

    def convert(self, name: str, source: str) -> tuple[AdapterInfo, "ray.ObjectRef[Any]"]:
        read = self._reader.read.options(num_returns=2)
        adapter, weights = read.remote(self._info, name, source)
        try:
            return ray.get(adapter), weights
        except ray.exceptions.RayError as error:
            raise OutageError(str(error)) from None


def download_variables() -> dict[str, str]:
    """Return this process's environment variables for the hub and for buckets.

    They must be passed to tasks, since Ray's workers have only their node's environment.
    """
    return {name: text for name, text in os.environ.items() if name.startswith(_FOR_DOWNLOADS)}


def act_as_deployer(folder: Path, variables: Mapping[str, str]) -> None:
    """Give this task the working folder and `download_variables` of the deploying process."""
    for name, value in variables.items():
        # Skip a path that exists only on the deploying machine.
        if not value.startswith("/") or Path(value).parent.exists():
            os.environ[name] = value
    with suppress(OSError):
        os.chdir(folder)


def _here() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)


class _AdapterReader:
    def __init__(self) -> None:
        import_engine()
        show_logs()

    def warm_up(self, info: ModelInfo) -> None:
        from serve_app.checkpoints.tokenizer import added_tokens

        added_tokens(info.tokenizer_json)

    def read(self, info: ModelInfo, name: str, source: str) -> Any:
        from serve_app.checkpoints.adapters.unmerged import read_from_folder

        return read_from_folder(info, name, source)


# The task reserves no CPU, because the waiting replicas hold them all. Its process exits with it
# (max_calls=1), so that its memory is free before the replicas load.
@ray.remote(num_cpus=0, max_calls=1, max_retries=_ATTEMPTS - 1)
def _convert(
    settings: EngineSettings,
    folder: Path,
    pack: bool,
    variables: Mapping[str, str],
    identity: Identity | None,
    commits: Commits,
) -> Iterator[Any]:
    """Yield the draft model if there is one, each part, each adapter, and last the ModelInfo.

    An expected error is yielded in place of the ModelInfo, since Ray would print the traceback of a
    raised error.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Page faults are most of the work.
    act_as_deployer(folder, variables)
    begin_start(commits)
    import_engine()
    import torch

    from serve_app.checkpoints.drafts import read_draft
    from serve_app.loading import pack_for_sharing, prepare, read_adapter

    show_logs()
    torch.set_num_threads(os.cpu_count() or 1)
    try:
        info, parts = prepare(settings)
        _refuse_changes(settings, identity)
        if draft := read_draft(info):  # First, so that a bad draft model fails early.
            yield _map_leaves(draft, torch.Tensor, _to_array)
        if pack:
            info, parts = pack_for_sharing(info, parts)
        for part in with_progress("Preparing", _one_ahead(parts), info):
            yield _map_leaves(part, torch.Tensor, _to_array)
            del part
        for adapter in info.adapters.values():
            yield read_adapter(info, adapter)
        _refuse_changes(settings, identity)  # Again, since the tensors were read lazily.
        yield info
    except GptjError as error:
        yield error


def _refuse_changes(settings: EngineSettings, identity: Identity | None) -> None:
    """Raise CheckpointError if the model's files no longer match `identity`."""
    if identity is None:
        return
    now = identify(settings)
    if changed := [name for name in identity if now.get(name) != identity[name]]:
        raise CheckpointError(
            f"{', '.join(changed)} changed after this application was deployed, and two models "
            "must not mix. Deploy it again"
        )


def _one_ahead(parts: Iterator["Part"]) -> Iterator["Part"]:
    """Yield the parts, converting the next in a thread while the last is copied into the store."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = thread.submit(next, parts, None)
            yield part


def with_progress(verb: str, parts: Iterator["Part"], info: ModelInfo) -> Iterator["Part"]:
    """Yield the parts, and print the progress every few seconds.

    It prints whole lines rather than a bar, because Ray forwards a worker's output by the line.
    """
    total = info.config.layers + 2
    reported = 0.0
    for done in range(total + 1):
        if done in (0, total) or time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            say(f"{verb} {info.name}: {done}/{total} parts")
        if done < total:
            yield next(parts)
    yield from parts  # Exhausting the iterator runs the checkpoint reader's last checks.


def fetch_parts(refs: Iterable["ray.ObjectRef[Any]"]) -> Iterator["Part"]:
    """Yield the parts from the object store one at a time, without copying their matrices.

    This process releases a part once nothing refers to its matrices.
    """
    for ref in refs:
        yield _map_leaves(ray.get(ref), _Array, _to_tensor)


def fetch_draft(ref: "ray.ObjectRef[Any]") -> "DraftWeights":
    draft: DraftWeights = _map_leaves(ray.get(ref), _Array, _to_tensor)
    return draft


def _map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Return nested tuples and dataclasses with `change` applied to every value of type `kind`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is tuple:
        return tuple(_map_leaves(item, kind, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _map_leaves(item, kind, change) for name, item in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value


def _to_array(tensor: "Tensor") -> _Array:
    import torch

    data = tensor.detach().contiguous().view(torch.uint8).numpy()
    return _Array(data, str(tensor.dtype).removeprefix("torch."))


def _to_tensor(array: _Array) -> "Tensor":
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array.data).view(getattr(torch, array.dtype))
    # A bias that stayed a view would pin its whole layer in the store.
    return tensor.clone() if tensor.ndim == 1 else tensor
