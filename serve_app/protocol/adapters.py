"""The table of the adapters that requests may name."""

from collections.abc import Mapping

from serve_app.errors import GenerationError, RequestError
from serve_app.protocol.model_info import AdapterInfo

_MOST_NAMES_IN_AN_ERROR = 20


class AdapterTable:
    """Maps each adapter's name to the version that serves new requests.

    The adapters that the `adapters` setting lists never change. Those of `adapters_dir` come and
    go, so a caller looks a name up in the `AdapterRegistry` and records the result with `update`
    before it makes a request.
    """

    def __init__(self, listed: Mapping[str, AdapterInfo]) -> None:
        self._listed = listed
        self._from_folder: dict[str, AdapterInfo] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._listed or name in self._from_folder

    def is_listed(self, name: str) -> bool:
        return name in self._listed

    def update(self, name: str, adapter: AdapterInfo | None) -> None:
        """Record the adapter in the `adapters_dir` folder `name`, or with None forget the name."""
        if adapter:
            self._from_folder[name] = adapter
        else:
            self._from_folder.pop(name, None)

    def get(self, name: str) -> AdapterInfo:
        """Return the named adapter.

        Raises RequestError if the name is unknown, and GenerationError if its files are broken.
        """
        adapter = self._listed.get(name) or self._from_folder.get(name)
        if adapter is None:
            listed = ", ".join(list(self._listed)[:_MOST_NAMES_IN_AN_ERROR]) or "none"
            raise RequestError(
                "adapter", f"{name!r:.60} is not served; the adapters setting lists {listed}"
            )
        if adapter.fault:
            raise GenerationError(f"the adapter {name} cannot be served: {adapter.fault}")
        return adapter
