"""Checks and caches grammars. Each new one is compiled in a subprocess, which may safely crash."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from cachetools import LRUCache

from serve_app.errors import OverloadedError, RequestError
from serve_app.protocol.constraints.forms import Constraint
from serve_app.protocol.messages import Grammar

MAX_COMPILE_SECONDS = 3
"""This limits CPU time, so that a busy machine refuses no more grammars than an idle one."""
_PATIENCE_SECONDS = 60
_REMEMBERED = 256
_TRIAL = Path(__file__).with_name("trial.py")
_IMPORT_ROOT = str(Path(__file__).parents[3])
"""The folder to add to the subprocess's path, since Ray may have added it only to this process."""


class Grammars:
    """Compiles constraints into grammars, and caches the recent grammars and errors.

    Any thread may call its methods.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._verdicts: LRUCache[Constraint, dict[str, str]] = LRUCache(_REMEMBERED)

    def cached(self, constraint: Constraint) -> Grammar | None:
        """Return the constraint's grammar, or None if it would first have to be compiled.

        Raises RequestError if the constraint has failed to compile before. A list of labels needs
        no compiling, and is returned as a tuple.
        """
        if constraint.kind == "choice":
            return tuple(json.loads(constraint.text))
        with self._lock:
            verdict = self._verdicts.get(constraint)
        return _grammar_of(verdict, constraint) if verdict else None

    def compile(self, constraint: Constraint) -> Grammar:
        """Return the grammar, or raise RequestError. A new constraint can block for seconds."""
        if grammar := self.cached(constraint):
            return grammar
        verdict = _compile_in_subprocess(constraint)
        with self._lock:
            self._verdicts[constraint] = verdict
        return _grammar_of(verdict, constraint)


def _grammar_of(verdict: dict[str, str], constraint: Constraint) -> str:
    if "fault" in verdict:
        raise RequestError(constraint.field, verdict["fault"])
    return verdict["grammar"]


def _compile_in_subprocess(constraint: Constraint) -> dict[str, str]:
    """Compile a constraint by running `trial.py`.

    Returns {"grammar": ...}, or {"fault": ...} with the reason why the constraint is refused.
    """
    path = os.pathsep.join(filter(None, [_IMPORT_ROOT, os.environ.get("PYTHONPATH")]))
    try:
        trial = subprocess.run(
            [sys.executable, "-P", _TRIAL, str(MAX_COMPILE_SECONDS)],
            input=json.dumps(constraint[1:]).encode(),
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OverloadedError("the machine is too busy to compile a grammar") from None
    if trial.returncode == -signal.SIGVTALRM:
        return {"fault": f"takes more than {MAX_COMPILE_SECONDS} s to compile; simplify it"}
    if trial.returncode < 0:
        return {"fault": "is too large or too deeply nested to compile; simplify it"}
    if trial.returncode:
        raise RuntimeError(f"grammars cannot be compiled: {trial.stderr[-2000:]!r}")
    return dict(json.loads(trial.stdout))
