"""Runs `gptj eval --tasks`: finds the harness's tasks, and runs them on one model at a time."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lm_eval.evaluator import simple_evaluate
from lm_eval.tasks import TaskManager

from serve_app.errors import GptjError, SettingsError
from serve_app.evaluation.harness.model import HarnessLM
from serve_app.evaluation.models import Candidate
from serve_app.evaluation.row_file import RowFile
from serve_app.llm import LLM
from serve_app.loading import prepare


@dataclass(frozen=True)
class TaskChoice:
    """The tasks that the user named, and how to run them."""

    names: Sequence[str]
    """Names of tasks, groups or tags, or patterns such as `blimp_*`."""
    include_path: Sequence[Path] = ()
    """Folders of the user's own task files."""
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    confirm_run_unsafe_code: bool = False


class TaskResults(NamedTuple):
    name: str
    description: str
    figures: dict[str, Any]
    """The harness's own report, without the rows."""


_REPORTED = ("results", "versions", "n-shot", "n-samples", "higher_is_better")


def evaluate_tasks(
    choice: TaskChoice, models: Sequence[Candidate], row_file: RowFile | None
) -> list[TaskResults]:
    """Run the tasks on each model. The names and the models are checked before any weights load."""
    manager, names = _find_tasks(choice)
    descriptions = list(map(_checked_description, models))
    results = []
    for model, description in zip(models, descriptions, strict=True):
        with LLM(**model.settings.model_dump(exclude_unset=True)) as llm, _running_the_harness():
            report = simple_evaluate(
                HarnessLM(llm, **model.options.model_dump(exclude_defaults=True)),
                tasks=names,
                task_manager=manager,
                limit=choice.limit,
                num_fewshot=choice.num_fewshot,
                apply_chat_template=choice.apply_chat_template,
                confirm_run_unsafe_code=choice.confirm_run_unsafe_code,
                log_samples=row_file is not None,
            )
        if row_file:
            for task, rows in report["samples"].items():
                row_file.write(model.name, ({"task": task, **row} for row in rows))
        results.append(TaskResults(model.name, description, {n: report[n] for n in _REPORTED}))
    return results


def _checked_description(model: Candidate) -> str:
    info, _ = prepare(model.settings)
    if not info.config.has_lm_head:
        raise SettingsError(f"{model.name} has no LM head, so it cannot run the harness's tasks")
    return info.describe()


@contextmanager
def _running_the_harness() -> Iterator[None]:
    """Keep the harness's messages out of standard output, and report its failures in one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except GptjError:
        raise
    except Exception as error:  # A task is a program, and may raise anything.
        causes = [f"{type(one).__name__}: {one}" for one in (error, error.__cause__) if one]
        problem = " ".join(". ".join(causes).split())[:600]
        raise GptjError(f"lm-evaluation-harness failed with {problem}") from error


def _find_tasks(choice: TaskChoice) -> tuple[TaskManager, list[str]]:
    """Return a manager that has the chosen tasks, and their names with the patterns expanded."""
    folders = list(choice.include_path)
    for folder in folders:
        _check_folder(folder)
    # Indexing the harness's own thousands of task files takes seconds, so try without them first.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not all(name in manager.task_index for name in _members(manager, choice.names)):
        manager = TaskManager(include_path=folders)
    names = []
    for given in choice.names:
        if not (matches := manager.match_tasks([given])):
            close = get_close_matches(given, manager.all_tasks, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise SettingsError(
                f"--tasks: {given!r} is unknown.{hint} A task of your own needs a valid .yaml file "
                "in a folder of --include-path"
            )
        names += matches
    for name in () if choice.confirm_run_unsafe_code else _members(manager, names):
        # The harness checks this too, but only after it has imported the task's code.
        if _config(manager, name).get("unsafe_code", False) is not False:
            raise SettingsError(
                f"{name} runs code that the model writes. To allow that, in a sandbox, add "
                "--confirm-run-unsafe-code"
            )
    return manager, list(dict.fromkeys(names))


def _check_folder(folder: Path) -> None:
    """Refuse a task file with bad YAML, which the harness would skip without a word."""
    if not folder.is_dir():
        raise SettingsError(f"--include-path: {folder} is not a folder")
    for path in sorted(folder.rglob("*.yaml")):
        try:
            with path.open("rb") as file:
                yaml.compose(file, yaml.SafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise SettingsError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def _members(manager: TaskManager, names: Sequence[str]) -> list[str]:
    """Return the names, with those of all that their groups and tags hold."""
    found: dict[str, None] = {}
    waiting: list[Any] = list(names)
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):  # A group may list a member with settings of its own.
            waiting += [item.get("group"), item.get("task")]
        elif isinstance(item, str) and item not in found:
            found[item] = None
            is_tag = item in manager.all_tags
            waiting += manager.task_index[item].tags if is_tag else [_config(manager, item)]
    return list(found)


def _config(manager: TaskManager, name: str) -> dict[str, Any]:
    entry = manager.task_index.get(name)
    return (entry and entry.cfg) or {}
