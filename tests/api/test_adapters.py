"""An ingress's lookups in `adapters_dir`, in orders that a real registry gives only by chance."""

import asyncio

import pytest

from serve_app.api.adapters import AdapterRefresher
from serve_app.errors import UnavailableError
from serve_app.protocol.adapters import AdapterTable
from serve_app.protocol.model_info import AdapterInfo


class SlowRegistry:
    """Reads the folder when it is asked, and answers when the test lets it."""

    def __init__(self):
        self.version, self.lookups = "old", 0
        self.asked, self.may_answer = asyncio.Event(), asyncio.Event()

    async def folder_adapter(self, name):
        version = self.version
        self.lookups += 1
        self.asked.set()
        await self.may_answer.wait()
        if isinstance(version, Exception):
            raise version
        return version and AdapterInfo(name=name, version=version)


def start():
    registry, table = SlowRegistry(), AdapterTable({})
    refresher = AdapterRefresher(table, registry)

    async def version(name="mine"):
        await refresher.refresh(name)
        return table.get(name).version if name in table else None

    return registry, version


def test_requests_sent_after_a_swap_do_not_take_the_answer_of_an_earlier_lookup():
    async def scenario():
        registry, version = start()
        early = asyncio.create_task(version())
        await registry.asked.wait()
        registry.version = "new"
        late = asyncio.gather(*(version() for _ in range(50)))
        await asyncio.sleep(0)
        registry.may_answer.set()
        assert await late == ["new"] * 50 and await early
        assert registry.lookups == 2
        registry.version = None
        assert await version() is None

    asyncio.run(scenario())


def test_only_a_known_adapter_is_served_while_the_registry_fails():
    async def scenario():
        registry, version = start()
        registry.may_answer.set()
        assert await version() == "old"
        registry.version = UnavailableError("the weights could not be prepared")
        assert await version() == "old"
        with pytest.raises(UnavailableError):
            await version("other")

    asyncio.run(scenario())
