"""`gptj eval`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.batch import SOME_ROWS_FAILED
from serve_app.cli.flags import with_flags
from serve_app.cli.status import AsJson
from serve_app.cli.tables import printable, table
from serve_app.errors import SettingsError, say
from serve_app.protocol.perplexity import Estimate
from serve_app.settings.engine import EngineSettings
from serve_app.tables.settings import INPUT_HELP, ReadingSettings

if TYPE_CHECKING:
    from serve_app.evaluation.run import Evaluation, ModelResult

_ENGINE_FLAGS = ("device", "dtype", "quantize", "kv_dtype", "kv_cache_tokens", "tokenizer")


@with_flags(
    ReadingSettings, EngineSettings, skip=EngineSettings.model_fields.keys() - _ENGINE_FLAGS
)
def eval(
    source: Annotated[str, typer.Argument(metavar="INPUT", help=INPUT_HELP)],
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A model or an adapter, perhaps with settings: my-model,quantize=int4",
        ),
    ],
    label_column: Annotated[
        str | None, typer.Option(help="The column of correct labels. Adds each model's accuracy.")
    ] = None,
    choice: Annotated[
        list[str] | None,
        typer.Option(help="A label to choose among. Repeatable. Default: the column's labels."),
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Read only this many rows.")] = None,
    kl_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens for the KL divergence, at 200 kB of disk each.")
    ] = 4096,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Measure models on your own text, and compare each with the first."""
    labels = list(dict.fromkeys(label.strip() for label in choice or ()))
    if labels and not label_column:
        raise SettingsError("--choice needs --label-column")
    reading = {name: given.pop(name) for name in ReadingSettings.model_fields if name in given}
    settings = ReadingSettings.from_flags(reading)

    from serve_app.evaluation.models import candidates
    from serve_app.evaluation.run import evaluate, read_dataset

    measured = candidates(models, given)
    dataset = read_dataset(source, settings, label_column, rows, say)
    found = evaluate(dataset, measured, labels, kl_tokens)
    print(json.dumps(_as_json(found), indent=2) if as_json else _report(found))
    if found.bad_rows:
        raise typer.Exit(SOME_ROWS_FAILED)


def _as_json(found: "Evaluation") -> dict[str, Any]:
    def described(model: "ModelResult") -> dict[str, Any]:
        figures = vars(model.quality) if model.quality else {}
        return {
            "name": model.name,
            "description": model.description,
            **{n: v._asdict() if isinstance(v, Estimate) else v for n, v in figures.items()},
            "accuracy": model.accuracy and asdict(model.accuracy),
        }

    return found._asdict() | {"models": list(map(described, found.models))}


def _report(found: "Evaluation") -> str:
    header = ["Model", "Perplexity", "Against the first", "KL", "Same top token", "Accuracy"]
    notes = [f"{found.rows:,} rows"]
    qualities = [model.quality for model in found.models if model.quality]
    if qualities:
        notes.append(f"{qualities[0].tokens:,} tokens")
        if (compared := qualities[-1].kl_tokens) and compared < qualities[0].tokens:
            notes.append(f"KL over the first {compared:,}")
    if found.bad_rows:
        notes.append(f"{found.bad_rows:,} bad rows left out")
    parts = [
        table([header, *map(_row, found.models)]),
        f"{', '.join(notes)}. Brackets hold 95% intervals.",
    ]
    for model in found.models:
        if model.accuracy:
            confusion = model.accuracy.confusion
            counts = [[truth, *given.values()] for truth, given in confusion.items()]
            title = f"{printable(model.name)}: correct labels in rows, predicted labels in columns"
            parts.append(f"{title}\n{table([['', *confusion], *counts])}")
    return "\n\n".join(parts)


def _row(model: "ModelResult") -> list[str]:
    cells = [model.name, "", "", "", "", ""]
    if quality := model.quality:
        cells[1] = str(quality.perplexity)
        if quality.perplexity_ratio:
            cells[2] = quality.perplexity_ratio.as_change()
            cells[3] = "" if quality.kl is None else f"{quality.kl:.4f}"
            cells[4] = f"{quality.top_token_agreement:.1%}"
    if right := model.accuracy:
        cells[5] = f"{right.value:.1%} ({right.low:.1%} to {right.high:.1%})"
    return cells
