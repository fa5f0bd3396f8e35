"""The client of the weight owner, and the fingerprint by which an owner is named."""

import asyncio
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError

from serve_app.checkpoints.adapters.places import AdapterFolder
from serve_app.checkpoints.identity import Identity, identify, identify_code
from serve_app.checkpoints.sources.commits import Commits, pinned_commits
from serve_app.cluster.head import ON_THE_HEAD
from serve_app.cluster.store import act_as_deployer, download_variables
from serve_app.errors import CheckpointError, GptjError, UnavailableError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.model_info import AdapterInfo
from serve_app.serving.weight_owner import RENEWAL_SECONDS, Recipe, WeightOwner
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import public_name

_FINGERPRINT_LENGTH = 12


def make_recipe(settings: EngineSettings, pack: bool, *, on_head: bool) -> Recipe:
    """Fingerprint the resolved settings on the head node, where the model's files are."""
    folder = Path.cwd()
    variables = download_variables()
    if on_head:
        mark, identity = fingerprint_of(settings)
        commits = dict(pinned_commits)
    else:
        # The worker exits after this task, so that no other task inherits the credentials.
        task: Any = ray.remote(max_calls=1, **ON_THE_HEAD)(_fingerprint_as_deployer)
        mark, identity, commits = ray.get(task.remote(settings, folder, variables))
    return Recipe(mark, settings, folder, pack, variables, identity, commits)


def fingerprint_of(settings: EngineSettings) -> tuple[str, Identity | None]:
    """Return a hash of the engine's settings, its files and our code, and the files' identity."""
    try:
        identity = identify(settings)
        draft = identify(EngineSettings(model=settings.draft_model))
    except CheckpointError:
        # The conversion will report the fault or outlast it. Until then the files are unknown,
        # so the fingerprint is random, and matches no other deployment's.
        return secrets.token_hex(_FINGERPRINT_LENGTH // 2), None
    lasting = settings.but(model=public_name(str(settings.model)))  # A URL's signature changes.
    if settings.draft_model:
        lasting = lasting.but(draft_model=public_name(settings.draft_model))
    if settings.adapters_dir:
        lasting = lasting.but(
            adapters_dir=str(AdapterFolder(settings.adapters_dir).path.absolute())
        )
    facts = f"{lasting.model_dump_json()} {identity!a} {draft} {identify_code()}"
    digest = hashlib.sha256(facts.encode())
    return digest.hexdigest()[:_FINGERPRINT_LENGTH], identity


def _fingerprint_as_deployer(
    settings: EngineSettings, folder: Path, variables: Mapping[str, str]
) -> tuple[str, Identity | None, Commits]:
    act_as_deployer(folder, variables)
    return *fingerprint_of(settings), pinned_commits


class Weights:
    """A client of the weight owner that survives the owner's restarts.

    Applications with the same fingerprint share one owner.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.fingerprint = recipe.fingerprint
        self._owner: Any = None

    @staticmethod
    def order(models: Sequence["Weights"], *, wait: bool) -> None:
        """Start the models' conversions. With `wait`, see them finish, and raise if one fails."""
        owners = [model._find_owner() for model in models]
        for model, owner in zip(models, owners, strict=True):
            owner.adopt.remote(model._recipe)
        unfinished = [owner.info.remote() for owner in owners] if wait else []
        while unfinished:
            finished, unfinished = ray.wait(unfinished, timeout=RENEWAL_SECONDS)
            for info in finished:
                _unless_error(ray.get(info))
            for owner in owners:
                owner.renew.remote(starting=True)

    async def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the owner, retrying if the owner dies, and raise any error it
        returns.
        """
        while True:
            self._owner = self._owner or await asyncio.to_thread(self._find_owner)
            with suppress(RayActorError, ObjectLostError):
                return _unless_error(await getattr(self._owner, method).remote(*arguments))
            self._owner = None
            await asyncio.sleep(1)

    async def keep(self) -> None:
        """Renew the owner's lease for as long as this process lives."""
        while True:
            await self.ask("renew")
            await asyncio.sleep(RENEWAL_SECONDS)

    async def fetch_adapter(self, adapter: AdapterInfo) -> AdapterWeights:
        while references := await self.ask("adapter_weights", adapter):
            with suppress(ObjectLostError):
                return dict(await references[0])
            await asyncio.sleep(1)
        raise UnavailableError(
            f"the adapter {adapter.name} was replaced, and its old weights are gone"
        )

    def _find_owner(self) -> Any:
        owner: Any = ray.remote(WeightOwner).options(
            name=f"weights-{self.fingerprint}",
            namespace="gptj-serve",
            get_if_exists=True,
            lifetime="detached",
            scheduling_strategy="DEFAULT",  # Not in the placement group of a replica that asks.
            max_restarts=-1,
            max_task_retries=-1,
            **ON_THE_HEAD,
        )
        return owner.remote(self._recipe)


def _unless_error(answer: Any) -> Any:
    if isinstance(answer, GptjError):
        raise answer
    return answer
