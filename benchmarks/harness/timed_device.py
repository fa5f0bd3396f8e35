"""A stand-in for a GPU in a real server's workers, which delays each step's results."""

import json
import os
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
JOURNAL = "device-steps"


def server_env(step_seconds: float, overlap: bool) -> dict[str, str]:
    hook = {"worker_process_setup_hook": f"{__name__}.install"}
    return {
        "PYTHONPATH": str(ROOT),
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": hook}),
        "TIMED_DEVICE": json.dumps([step_seconds, overlap]),
    }


def install() -> None:
    from serve_app.cluster import engines

    load = engines.load_engine

    def load_with_stand_in(*arguments):
        engines.import_engine()
        from serve_app import loading

        build = loading.build_runner
        loading.build_runner = lambda *given, **named: _timed(build(*given, **named))
        return load(*arguments)

    engines.load_engine = load_with_stand_in


def _timed(runner):
    """Make a runner's steps finish on the stand-in's clock.

    The free model still computes the tokens. Its time counts as the host's, as launching kernels
    would.
    """
    step_seconds, runner.asynchronous = json.loads(os.environ["TIMED_DEVICE"])
    journal, run, free_at = Path(Path.home(), JOURNAL).open("w", buffering=1), runner.run, 0.0  # noqa: SIM115

    def timed_run(batch, carried=None):
        nonlocal free_at
        hidden = run(batch, carried)
        start = max(time.monotonic(), free_at)
        free_at = start + step_seconds
        print(start, len(batch.lengths), file=journal)
        return hidden

    def fence():
        ready = free_at
        return lambda: time.sleep(max(ready - time.monotonic(), 0))

    runner.run, runner.fence = timed_run, fence
    return runner
