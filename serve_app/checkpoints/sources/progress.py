"""A progress bar that is also readable in a log."""

import sys
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from serve_app.errors import say

_AS_LINES = {
    "bar_format": "{desc}: {percentage:.0f}% of {total_fmt}{unit} ({remaining} left)",
    "mininterval": 5,
    "leave": False,
    "position": 0,
}


class ProgressBar(tqdm):
    """Draws a bar on a terminal, and prints whole lines elsewhere, as Ray forwards only lines."""

    def __init__(self, **options: Any) -> None:
        self._as_lines = not sys.stderr.isatty()
        options = {"unit": "B", "unit_scale": True, **options}
        options["disable"] = bool(options.get("disable"))
        super().__init__(**options | (_AS_LINES if self._as_lines else {}))  # type: ignore[no-untyped-call]

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self._as_lines:
            return super().display(msg, pos)
        if msg is None:
            say(self)
        return False

    def close(self) -> None:
        if self._as_lines and not self.disable:
            self.display()
        super().close()
