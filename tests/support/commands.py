"""Runs `gptj` in this process."""

import sys
from typing import NamedTuple

import pytest

from serve_app.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def gptj(capsys, *arguments):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["gptj", *map(str, arguments)])
        main()
    return Ran(ended.value.code, *capsys.readouterr())


def one_line(ran):
    """Return a failed command's error, and assert that it printed only that line."""
    assert (ran.code, ran.out, ran.err.count("\n")) == (1, "", 1), ran
    return ran.err
