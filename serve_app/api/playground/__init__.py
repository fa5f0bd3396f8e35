"""The playground: one HTML page with its style and scripts inlined, so it loads no other file."""

from functools import cache
from importlib.resources import files
from string import Template

_SCRIPTS = (
    "server.js",
    "request.js",
    "reply.js",
    "tokens.js",
    "views.js",
    "model.js",
    "storage.js",
    "generate.js",
    "continuing.js",
    "lens.js",
    "controls.js",
)


@cache
def page() -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(read, _SCRIPTS))
    return Template(read("page.html")).substitute(style=read("style.css"), script=script)
