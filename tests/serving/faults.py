"""Faults that are installed in each Ray worker of a real deployment. A request's seed selects
one.
"""

import os
import time
from pathlib import Path

from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

# Ray reads `worker_process_setup_hook` from a job's environment, but not from an application's.
RUNTIME_ENV = {"env_vars": {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.install"}}
INSTALLED = "This engine has faults"
LOADING = "This engine never finishes loading"
ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}

POISON = 6661
"""The seed of a request that kills every replica it runs on."""
CRASH = 6662
"""The seed of a request that raises in the engine thread, the first time it runs."""
STALL = 6663
"""The seed of a request that hangs the engine thread, the first time it runs."""

STEP_SECONDS = 0.02
"""A pause in every step, so that a tiny model's generation lasts long enough to interrupt."""


def _first_time(name):
    try:
        Path(Path.home(), f"fault-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _sabotage(engine):
    add, step = engine.add, engine.step
    fuses = {}

    def faulty_add(request):
        if request.options.seed in (POISON, CRASH, STALL):
            fuses[request.options.seed] = 10
        add(request)

    def faulty_step():
        time.sleep(STEP_SECONDS)
        for seed in fuses:
            fuses[seed] -= 1
        if fuses.get(POISON) == 0:
            os._exit(1)
        if fuses.get(CRASH) == 0 and _first_time(CRASH):
            raise RuntimeError("an injected fault")
        if fuses.get(STALL) == 0 and _first_time(STALL):
            time.sleep(3600)
        return step()

    engine.add, engine.step = faulty_add, faulty_step
    print(INSTALLED, flush=True)
    return engine


def install():
    from serve_app.cluster import store
    from serve_app.engine import thread

    start, with_progress = thread.EngineThread.__init__, store.with_progress

    def faulty_start(self, build, *arguments):
        def faulty_build():
            if "HANG_WHILE_LOADING" in os.environ:
                print(LOADING, flush=True)
                time.sleep(3600)
            return _sabotage(build())

        start(self, faulty_build, *arguments)

    def dying_midway(verb, parts, info):
        for done, part in enumerate(with_progress(verb, parts, info)):
            if done == 2 and "KILL_FIRST_CONVERSION" in os.environ and _first_time("conversion"):
                os._exit(1)
            yield part

    thread.EngineThread.__init__ = faulty_start
    store.with_progress = dying_midway
