"""The playground: one page, which loads nothing else."""

from functools import cache
from importlib.resources import files
from string import Template

_SCRIPTS = (
    "server.js",
    "request.js",
    "reply.js",
    "tokens.js",
    "views.js",
    "storage.js",
    "generate.js",
    "controls.js",
)


@cache
def page() -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(read, _SCRIPTS))
    return Template(read("page.html")).substitute(style=read("style.css"), script=script)
