"""Questions to the weights' owner, which may be starting again at any time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import ObjectLostError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from serve_app.errors import UnavailableError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.card import AdapterCard


async def until_answered(ask: Callable[[], Awaitable[Any]]) -> Any:
    while True:
        with suppress(RayActorError, DeploymentUnavailableError, ObjectLostError):
            return await ask()
        await asyncio.sleep(1)


async def fetch_adapter(owner: Any, adapter: AdapterCard) -> AdapterWeights:
    async def ask() -> Any:
        for reference in await owner.adapter_weights.remote(adapter):
            return await reference
        raise UnavailableError(
            f"the adapter {adapter.name} was replaced, and its old weights are gone"
        )

    return dict(await until_answered(ask))
