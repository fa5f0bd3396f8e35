"""Runs lm-evaluation-harness on our Python interface. It needs the `eval` extra."""

from importlib.util import find_spec

if find_spec("lm_eval") is None:
    raise ModuleNotFoundError(
        "lm-evaluation-harness is not installed. In gptj-serve's source folder, run: "
        "pip install -c constraints.txt '.[eval]'",
        name="lm_eval",
    )

from serve_app.evaluation.harness.model import HarnessLM

__all__ = ["HarnessLM"]
