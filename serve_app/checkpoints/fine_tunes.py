"""Chooses a chat format by name for fine-tunes, such as Dolly, that predate chat templates."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from serve_app.checkpoints.sources.folders import ARCHIVE, WEIGHTS, on_disk
from serve_app.settings.resolve import public_name

DOLLY_END = "### End"
"""A token that Dolly adds. Its authors use it as the end token, though no file says so."""

_GPT_JT = r"gpt[-_]?jt(?![a-z])"
_FORMATS = {
    "pygmalion": "pygmalion",
    "gpt4all": "gpt4all",
    r"instruct[-_]?gpt[-_]?j": "gpt4all",
    "dolly": "dolly",
    "alpaca": "alpaca",
    _GPT_JT: "gpt-jt",  # Last, since other fine-tunes are based on GPT-JT.
}
_INSIDE_A_MODEL = re.compile(r"/(snapshots/\w+|resolve/[^/]+|checkpoint-\d+|step_\d+)(?=/|$)")


class FineTune(NamedTuple):
    name: str
    """The file's or folder's name by which the fine-tune was recognised."""
    format: str


def recognise(sources: Iterable[str]) -> FineTune | None:
    """Search model paths or hub ids for the name of a well-known fine-tune, such as `dolly`.

    Return the first file or folder name that matches, with that fine-tune's chat format, or None if
    none matches. `sources` are searched in order.
    """
    for source in sources:
        for name in own_names(source):
            for pattern, chat_format in _FORMATS.items():
                if re.search(pattern, name, re.IGNORECASE):
                    return FineTune(name, chat_format)
    return None


def is_gpt_jt(names: Iterable[str]) -> bool:
    return any(re.search(_GPT_JT, name, re.IGNORECASE) for name in names)


def own_names(source: str) -> list[str]:
    """Return the last components of a path, URL or hub id, which may hold the model's name.

    They are the folder's name, after the file's if the source is a file. Components that say
    nothing about the model, such as snapshots/HASH or checkpoint-N, are skipped.
    """
    path = on_disk(source)
    place = os.path.normpath(path.absolute()) if path else public_name(source)
    inner = PurePosixPath(_INSIDE_A_MODEL.sub("", place))
    if WEIGHTS.search(place) or ARCHIVE.search(place) or inner.name == "config.json":
        return [inner.name, inner.parent.name]
    return [inner.name]
