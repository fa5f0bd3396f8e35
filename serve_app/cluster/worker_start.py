"""Starts a worker of a local Ray, in place of Ray's `setup_worker.py`.

That script imports all of Ray to apply a runtime environment, and then starts the worker, which
imports Ray again. This one imports no Ray, and handles an environment that is only variables.
"""

import argparse
import json
import os
import sys


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    options, command = parser.parse_known_args()
    context = json.loads(options.context or "{}")
    variables = context.pop("env_vars", {})
    is_simple = (
        options.language == "PYTHON"
        and context.pop("py_executable", sys.executable) == sys.executable
        and not any(context.values())
        and not any("$" in value for value in variables.values())  # Ray would expand these.
    )
    if is_simple:
        os.environ.update(variables)
    else:
        command = ["-m", "ray._private.workers.setup_worker", *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main()
