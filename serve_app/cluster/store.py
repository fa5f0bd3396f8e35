"""The conversion task, and a model's way into and out of Ray's object store.

Only the functions that touch tensors import torch, so whoever merely holds the parts stays small.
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
    info: ModelInfo
    parts: list["ray.ObjectRef[Any]"]
    """The embedding, each layer and the head. They live as long as the caller of `convert`."""
    adapters: dict[AdapterInfo, "ray.ObjectRef[Any]"]
    """The listed ones' weights."""
    draft: "ray.ObjectRef[Any] | None" = None


class _Array(NamedTuple):
    """Ray shares numpy's memory without copying, but numpy has no bfloat16: hence plain bytes."""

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
    """Prepare the weights in a task on this node. Relative paths start from `folder`.

    With `pack`, only replicas on this kind of processor can use them, and need no copy.
    `variables` are for downloads, and are this process's own unless given.
    With an `identity`, files that no longer have it are refused.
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
    """Prepares the folders of `adapters_dir`, in an actor on this node that lives as long as this.

    The actor imports torch while the replicas load, so that no request has to wait for that.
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
    """Ray's workers have their node's environment, not that of whoever deploys."""
    return {name: text for name, text in os.environ.items() if name.startswith(_FOR_DOWNLOADS)}


def act_as_deployer(folder: Path, variables: Mapping[str, str]) -> None:
    """In a task, take on the working folder and the `download_variables` of whoever deploys."""
    for name, value in variables.items():
        # A path from another machine would do more harm than none.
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


# It asks for no CPU because waiting replicas hold them all, and ends with its process so that
# its memory is free before they load.
@ray.remote(num_cpus=0, max_calls=1, max_retries=_ATTEMPTS - 1)
def _convert(
    settings: EngineSettings,
    folder: Path,
    pack: bool,
    variables: Mapping[str, str],
    identity: Identity | None,
    commits: Commits,
) -> Iterator[Any]:
    """Yields any draft model, the parts, the adapters and the info.

    An error takes the place of the info, since raising prints a traceback.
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
        if draft := read_draft(info):  # First, so that a wrong one is refused at once.
            yield _map_leaves(draft, torch.Tensor, _to_array)
        if pack:
            info, parts = pack_for_sharing(info, parts)
        for part in with_progress("Preparing", _one_ahead(parts), info):
            yield _map_leaves(part, torch.Tensor, _to_array)
            del part
        for adapter in info.adapters.values():
            yield read_adapter(info, adapter)
        _refuse_changes(settings, identity)  # Tensors are read only as the parts are taken.
        yield info
    except GptjError as error:
        yield error


def _refuse_changes(settings: EngineSettings, identity: Identity | None) -> None:
    if identity is None:
        return
    now = identify(settings)
    if changed := [name for name in identity if now.get(name) != identity[name]]:
        raise CheckpointError(
            f"{', '.join(changed)} changed after this application was deployed, and two models "
            "must not mix. Deploy it again"
        )


def _one_ahead(parts: Iterator["Part"]) -> Iterator["Part"]:
    """Converts the next part while this one is copied into the store."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = thread.submit(next, parts, None)
            yield part


def with_progress(verb: str, parts: Iterator["Part"], info: ModelInfo) -> Iterator["Part"]:
    """Whole lines, because Ray forwards a worker's output by the line."""
    total = info.config.layers + 2
    reported = 0.0
    for done in range(total + 1):
        if done in (0, total) or time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            say(f"{verb} {info.name}: {done}/{total} parts")
        if done < total:
            yield next(parts)
    yield from parts  # Lets the reader make its closing checks.


def fetch_parts(refs: Iterable["ray.ObjectRef[Any]"]) -> Iterator["Part"]:
    """One at a time. A part leaves this process when its matrices are no longer referred to."""
    for ref in refs:
        yield _map_leaves(ray.get(ref), _Array, _to_tensor)


def fetch_draft(ref: "ray.ObjectRef[Any]") -> "DraftWeights":
    draft: DraftWeights = _map_leaves(ray.get(ref), _Array, _to_tensor)
    return draft


def _map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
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
