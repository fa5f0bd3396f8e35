"""A deployment's way to the weights' owner, which may be starting again at any time."""

import asyncio
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError

import serve_app
from serve_app.checkpoints.adapters.places import listed_adapters
from serve_app.cluster.head import ON_THE_HEAD
from serve_app.errors import GptjError, UnavailableError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.card import AdapterCard
from serve_app.serving.weight_owner import RENEWAL_SECONDS, Recipe, WeightOwner
from serve_app.settings.engine import EngineSettings


def fingerprint(settings: EngineSettings, folder: Path) -> str:
    """Of the engine's settings, the files on this machine that they name, and our own code."""
    digest = hashlib.sha256(settings.model_dump_json().encode())
    for source in sorted(Path(serve_app.__file__).parent.rglob("*.[chp]*")):
        if source.suffix in (".py", ".c", ".h"):
            digest.update(source.read_bytes())
    named = (settings.model, settings.tokenizer, settings.lora, settings.training_config)
    listed = (*settings.soft_prompts, *listed_adapters(settings).values())
    for name in filter(None, (*named, settings.chat_template, *listed)):
        with suppress(OSError, RuntimeError):  # It is not on disk.
            path = (folder / Path(name).expanduser()).resolve()
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                digest.update(f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}".encode())
    return digest.hexdigest()[:12]


class Weights:
    """Applications with one fingerprint share one owner."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.fingerprint = recipe, recipe.fingerprint
        self._owner: Any = None

    def order(self, *, wait: bool) -> None:
        """From the builder, so that the conversion runs while Serve starts the rest."""
        owner = self._find_owner()
        owner.adopt.remote(self._recipe)
        card = owner.card.remote()
        while wait and not ray.wait([card], timeout=RENEWAL_SECONDS)[0]:
            owner.renew.remote()
        if wait:
            _unless_error(ray.get(card))

    async def ask(self, method: str, *arguments: object) -> Any:
        while True:
            self._owner = self._owner or await asyncio.to_thread(self._find_owner)
            with suppress(RayActorError, ObjectLostError):
                return _unless_error(await getattr(self._owner, method).remote(*arguments))
            self._owner = None
            await asyncio.sleep(1)

    async def keep(self) -> None:
        while True:
            await self.ask("renew")
            await asyncio.sleep(RENEWAL_SECONDS)

    async def fetch_adapter(self, adapter: AdapterCard) -> AdapterWeights:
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
