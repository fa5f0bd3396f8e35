"""Checked grammars. Each new one is first compiled in a process that is free to crash or hang."""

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
"""Of processor time, so that a busy machine refuses no more than an idle one."""
_PATIENCE_SECONDS = 60
_REMEMBERED = 256
_TRIAL = Path(__file__).with_name("trial.py")
_IMPORT_ROOT = str(Path(__file__).parents[3])
"""Ray may have put this package on the path of this process alone."""


class UncheckedError(Exception):
    """From `Grammars` that may not wait: call `check` where that is no harm, and ask again."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint


class Grammars:
    """The verdicts on recent constraints, refusals too. It is safe to call from any thread."""

    def __init__(self, *, waits: bool) -> None:
        self._waits = waits
        self._lock = threading.Lock()
        self._verdicts: LRUCache[Constraint, dict[str, str]] = LRUCache(_REMEMBERED)

    def grammar(self, constraint: Constraint) -> Grammar:
        if constraint.kind == "choice":
            return tuple(json.loads(constraint.text))
        if not (verdict := self._recall(constraint)) and not self._waits:
            raise UncheckedError(constraint)
        verdict = verdict or self.check(constraint)
        if "fault" in verdict:
            raise RequestError(constraint.field, verdict["fault"])
        return verdict["grammar"]

    def check(self, constraint: Constraint) -> dict[str, str]:
        verdict = self._recall(constraint) or _try(constraint)
        with self._lock:
            self._verdicts[constraint] = verdict
        return verdict

    def _recall(self, constraint: Constraint) -> dict[str, str] | None:
        with self._lock:
            return self._verdicts.get(constraint)


def _try(constraint: Constraint) -> dict[str, str]:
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
