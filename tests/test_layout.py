"""Rules of the source tree that import-linter cannot state."""

import re
from pathlib import Path

import pytest

SOURCES = {
    path: path.read_text() for path in (Path(__file__).parents[1] / "serve_app").rglob("*.py")
}


@pytest.mark.parametrize(
    ("home", "private"),
    [
        ("torch_compat.py", r"\btorch(\.\w+)*\._[a-zA-Z]|torch\.ops\."),
        (
            "ray_compat.py",
            r"\b(ray|serve)(\.\w+)*\._[a-z]|ray\.(dashboard|experimental)|__internal"
            r'|[(,] ?_[a-z][a-z_]*=|"RAY_(?!DATA_LOG_LEVEL)',
        ),
    ],
)
def test_private_parts_are_used_in_one_module(home, private):
    assert [path.name for path, text in SOURCES.items() if re.search(private, text)] == [home]
