"""Builds a prompt from a row's columns. A cell's text is never read as part of the template."""

import re
from collections.abc import Mapping

from serve_app.errors import SettingsError

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
BRACES_ADVICE = "for a brace that is text, write {{ or }}"


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns: list[str] = []
        for place in _PLACE.finditer(text):
            if place[1] and place[1].strip():
                self.columns.append(place[1])
            elif place[0] not in ("{{", "}}"):
                problem = f"the {place[0]} at character {place.start() + 1} names no column"
                raise SettingsError(f"template: {problem}; {BRACES_ADVICE}")
        if not self.columns:
            raise SettingsError("template: names no column; write one like {Review}")

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PLACE.sub(lambda place: cells[place[1]] if place[1] else place[0][0], self._text)
