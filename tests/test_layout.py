"""Rules of the source tree that import-linter cannot state."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

SOURCES = {
    path: path.read_text() for path in (Path(__file__).parents[1] / "serve_app").rglob("*.py")
}


@pytest.mark.parametrize(
    ("homes", "private"),
    [
        ({"torch_compat.py"}, r"\btorch(\.\w+)*\._[a-zA-Z]|torch\.ops\."),
        (
            {"ray_compat.py", "worker_start.py"},  # The second must run without importing Ray.
            r"\b(ray|serve)(\.\w+)*\._[a-z]|ray\.(dashboard|experimental)|__internal"
            r'|[(,] ?_[a-z][a-z_]*=|"RAY_(?!DATA_LOG_LEVEL)',
        ),
    ],
)
def test_private_parts_are_used_in_their_own_modules(homes, private):
    assert {path.name for path, text in SOURCES.items() if re.search(private, text)} == homes


def test_the_tests_folders_are_the_sources():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    strays = {
        str(folder) for folder in folders if not (tests.parent / "serve_app" / folder).is_dir()
    }
    assert strays == {"compatibility"}


def test_no_modules_import_each_other():
    graph = grimp.build_graph("serve_app", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["serve_app"] = set()  # It imports what it offers only once that is asked for.
    for name, imported in imports.items():  # Importing a module runs its packages first.
        packages = {other.rpartition(".")[0] for other in imported}
        imported |= {one for one in packages if one and not f"{name}.".startswith(f"{one}.")}
    TopologicalSorter(imports).prepare()
