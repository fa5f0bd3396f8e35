"""`gptj eval`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.batch import SOME_ROWS_FAILED
from serve_app.cli.flags import with_flags
from serve_app.cli.status import AsJson
from serve_app.cli.tables import printable, table
from serve_app.errors import SettingsError, say
from serve_app.evaluation.row_file import RowFile, as_json, open_row_file
from serve_app.protocol.perplexity import Estimate
from serve_app.settings.engine import EngineSettings
from serve_app.tables.settings import INPUT_HELP, ReadingSettings

if TYPE_CHECKING:
    from serve_app.evaluation.harness.tasks import TaskResults
    from serve_app.evaluation.run import Evaluation, ModelResult

_ENGINE_FLAGS = ("device", "dtype", "quantize", "kv_dtype", "kv_cache_tokens", "tokenizer")
_KL_TOKENS = 4096


def _task_flag(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="lm-evaluation-harness", **details)


@with_flags(
    ReadingSettings, EngineSettings, skip=EngineSettings.model_fields.keys() - _ENGINE_FLAGS
)
def eval(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[INPUT] MODEL...",
            help=f"INPUT, which --tasks replaces: {INPUT_HELP} MODEL: A model or an adapter, "
            "perhaps with settings: my-model,quantize=int4",
        ),
    ],
    label_column: Annotated[
        str | None, typer.Option(help="The column of correct labels. Adds each model's accuracy.")
    ] = None,
    choice: Annotated[
        list[str] | None,
        typer.Option(help="A label to choose among. Repeatable. Default: the column's labels."),
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="Read only this many rows, of INPUT or of each task.")
    ] = None,
    kl_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Tokens for the KL divergence, at 200 kB of disk each.",
            show_default=str(_KL_TOKENS),
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="A .jsonl file for each model's result on each row.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    in_json: AsJson = False,
    tasks: Annotated[
        list[str] | None, _task_flag(help="The harness's tasks, with commas: piqa,hellaswag")
    ] = None,
    include_path: Annotated[
        list[Path] | None, _task_flag(help="A folder of your own task files. Repeatable.")
    ] = None,
    num_fewshot: Annotated[
        int | None, _task_flag(min=0, help="Examples before each question. Default: the task's.")
    ] = None,
    apply_chat_template: Annotated[
        bool, _task_flag("--apply-chat-template", help="Put each prompt in the chat template.")
    ] = False,
    confirm_run_unsafe_code: Annotated[
        bool, _task_flag("--confirm-run-unsafe-code", help="Let tasks run the model's code.")
    ] = False,
    **given: Any,
) -> None:
    """Measure models on your own text or on lm-evaluation-harness's tasks, and compare them."""
    reading = {name: given.pop(name) for name in ReadingSettings.model_fields if name in given}
    for_text = {"label_column": label_column, "choice": choice, "kl_tokens": kl_tokens, **reading}
    for_tasks = {
        "include_path": include_path,
        "num_fewshot": num_fewshot,
        "apply_chat_template": apply_chat_template or None,
        "confirm_run_unsafe_code": confirm_run_unsafe_code or None,
    }
    for name, value in (for_text if tasks else for_tasks).items():
        if value not in (None, []):
            problem = "cannot be combined with" if tasks else "needs"
            raise SettingsError(f"--{name.replace('_', '-')} {problem} --tasks")
    row_file = open_row_file(output, overwrite) if output else nullcontext()
    if tasks:
        results = _run_tasks(tasks, arguments, given, row_file, limit=rows, **for_tasks)
        described = [{"name": name, "description": text, **rest} for name, text, rest in results]
        print(as_json({"models": described}, 2) if in_json else _task_report(results))
        return
    source, *models = arguments
    if not models:
        raise SettingsError("give a file and a model, or --tasks and a model")
    if output and output.resolve() == Path(source).expanduser().resolve():
        raise SettingsError(f"{source} is the input, and the output would replace it")
    labels = list(dict.fromkeys(label.strip() for label in choice or ()))
    if labels and not label_column:
        raise SettingsError("--choice needs --label-column")
    settings = ReadingSettings.from_flags(reading)

    from serve_app.evaluation.models import candidates
    from serve_app.evaluation.run import evaluate, read_dataset

    with row_file as opened:
        measured = candidates(models, given)
        dataset = read_dataset(source, settings, label_column, rows, say)
        kl_tokens = _KL_TOKENS if kl_tokens is None else kl_tokens
        found = evaluate(dataset, measured, labels, kl_tokens, opened)
    print(as_json(_as_json(found), 2) if in_json else _report(found))
    if found.bad_rows:
        raise typer.Exit(SOME_ROWS_FAILED)


def _run_tasks(
    tasks: list[str],
    models: list[str],
    settings: dict[str, Any],
    row_file: AbstractContextManager[RowFile | None],
    **how: Any,
) -> list["TaskResults"]:
    names = [name.strip() for listed in tasks for name in listed.split(",")]
    with row_file as opened:
        try:
            from serve_app.evaluation.harness.tasks import TaskChoice, evaluate_tasks
        except ModuleNotFoundError as error:
            raise SettingsError(str(error)) from None
        from serve_app.evaluation.models import candidates

        choice = TaskChoice(names, **{name: one for name, one in how.items() if one is not None})
        return evaluate_tasks(choice, candidates(models, settings), opened)


def _task_report(models: list["TaskResults"]) -> str:
    """Return a table with a row for each metric of each task, and a column for each model."""
    first = models[0].figures
    rows: list[list[object]] = [["Task", "Shots", "Rows", "Metric", *(one.name for one in models)]]
    for task, figures in first["results"].items():
        shots = str(first["n-shot"].get(task, ""))
        count = first["n-samples"].get(task, {}).get("effective")
        # The harness names a figure "METRIC,FILTER", and its standard error "METRIC_stderr,FILTER".
        for key in (key for key in figures if "," in key and "_stderr," not in key):
            cells = [_figure(model.figures["results"][task], key) for model in models]
            metric = key.removesuffix(",none")
            rows.append([task, shots, f"{count:,}" if count else "", metric, *cells])
    return f"{table(rows)}\n\n± gives the standard error."


def _figure(figures: dict[str, Any], key: str) -> str:
    value, error = figures[key], figures.get(key.replace(",", "_stderr,", 1))
    shown = f"{value:.4f}" if isinstance(value, float) else str(value)
    return f"{shown} ± {error:.4f}" if isinstance(error, float) else shown


def _as_json(found: "Evaluation") -> dict[str, Any]:
    def described(model: "ModelResult") -> dict[str, Any]:
        figures = vars(model.quality) if model.quality else {}
        return {
            "name": model.name,
            "description": model.description,
            **{n: v._asdict() if isinstance(v, Estimate) else v for n, v in figures.items()},
            "bits_per_byte": model.bits_per_byte,
            "accuracy": model.accuracy and asdict(model.accuracy),
        }

    return found._asdict() | {"models": list(map(described, found.models))}


def _report(found: "Evaluation") -> str:
    header = ["Model", "Perplexity", "Bits per byte", "Against the first", "KL"]
    header += ["Same top token", "Accuracy"]
    notes = [f"{found.rows:,} rows"]
    qualities = [model.quality for model in found.models if model.quality]
    if qualities:
        notes.append(f"{qualities[0].tokens:,} tokens")
        if 0 < (compared := max(one.kl_tokens or 0 for one in qualities)) < qualities[0].tokens:
            notes.append(f"KL over the first {compared:,}")
    if found.bad_rows:
        notes.append(f"{found.bad_rows:,} bad rows left out")
    parts = [
        table([header, *map(_row, found.models)]),
        f"{', '.join(notes)}. Brackets hold 95% intervals.",
    ]
    if others := [printable(one.name) for one in found.models if not one.has_first_tokenizer]:
        parts.append(
            f"Only bits per byte and accuracy compare the first model with {', '.join(others)}, "
            "since the tokenizers differ."
        )
    for model in found.models:
        if model.accuracy:
            confusion = model.accuracy.confusion
            counts = [[truth, *given.values()] for truth, given in confusion.items()]
            title = f"{printable(model.name)}: correct labels in rows, predicted labels in columns"
            parts.append(f"{title}\n{table([['', *confusion], *counts])}")
    return "\n\n".join(parts)


def _row(model: "ModelResult") -> list[str]:
    cells = [model.name, "", "", "", "", "", ""]
    if quality := model.quality:
        cells[1] = str(quality.perplexity)
        cells[2] = "" if model.bits_per_byte is None else f"{model.bits_per_byte:.4f}"
        if quality.perplexity_ratio:
            cells[3] = quality.perplexity_ratio.as_change()
            cells[4] = "" if quality.kl is None else f"{quality.kl:.4f}"
            cells[5] = f"{quality.top_token_agreement:.1%}"
    if right := model.accuracy:
        cells[6] = f"{right.value:.1%} ({right.low:.1%} to {right.high:.1%})"
    return cells
