"""Parses the server-sent events of a streamed reply, for `Client` and `gptj bench`."""

import json
from collections.abc import Iterator
from typing import Any


class EventParser:
    """Turns a stream's bytes, however they are split, into the JSON objects of its events.

    An event counts only once the blank line after it has arrived, so a stream that breaks never
    gives half an event. Lines may end with LF or CRLF. Comments, fields other than `data`, and
    data that is not an object, such as `[DONE]`, are skipped.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytearray] = []

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        """Yield the events that `chunk` completes. Invalid JSON raises ValueError."""
        *line_ends, rest = chunk.split(b"\n")
        for end in line_ends:
            line, self._line = (self._line + end).removesuffix(b"\r"), bytearray()
            if line.startswith(b"data:"):
                self._data.append(line.removeprefix(b"data:"))
            elif not line:
                data, self._data = b"\n".join(self._data).lstrip(), []
                if data.startswith(b"{"):
                    yield json.loads(data)
        self._line += rest
