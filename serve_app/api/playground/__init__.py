"""The playground: one page, which loads nothing else."""

from functools import cache
from importlib.resources import files
from string import Template

_SCRIPTS = ("server.js", "tokens.js", "controls.js", "generate.js")


@cache
def page() -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(read, _SCRIPTS))
    return Template(read("page.html")).substitute(style=read("style.css"), script=script)
