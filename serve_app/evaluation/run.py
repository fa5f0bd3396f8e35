"""Runs `gptj eval`: reads the rows, checks the models, and measures one model at a time."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import GptjError, SettingsError
from serve_app.evaluation.labels import Accuracy, accuracy
from serve_app.evaluation.models import Candidate
from serve_app.evaluation.row_file import RowFile
from serve_app.evaluation.row_texts import RowTexts, texts_for_each
from serve_app.evaluation.scores import Comparison, Quality
from serve_app.loading import build_engine, prepare
from serve_app.model.weights import Part
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.perplexity import perplexity
from serve_app.tables.inputs import read_rows
from serve_app.tables.row_maker import RowSpec
from serve_app.tables.rows import InputError, Notify, Row, as_whole, report_bad_rows
from serve_app.tables.settings import ReadingSettings


@dataclass(frozen=True)
class ModelResult:
    name: str
    description: str
    quality: Quality | None
    """None for a classifier, which predicts no tokens."""
    bits_per_byte: float | None
    has_first_tokenizer: bool
    """False if the model's perplexity cannot be compared with the first language model's."""
    accuracy: Accuracy | None


class Evaluation(NamedTuple):
    models: list[ModelResult]
    rows: int
    bad_rows: int


class Dataset(NamedTuple):
    """The rows that every model is measured on."""

    rows: list[Row]
    truths: list[str]
    """Each row's correct label. It is empty if there is no label column."""
    bad_rows: int


class _Opened(NamedTuple):
    """A model whose checkpoint is open. Its weights are read only when `parts` is consumed."""

    model: Candidate
    info: ModelInfo
    parts: Iterator[Part]


def read_dataset(
    source: str,
    settings: ReadingSettings,
    label_column: str | None,
    limit: int | None,
    notify: Notify,
) -> Dataset:
    """Read the first `limit` rows, or all. Bad rows are reported and left out."""
    spec = RowSpec(fields=frozenset({"context"}), keep=(label_column,) if label_column else ())
    rows = []
    failures = []
    for row in read_rows(source, settings, spec, notify, limit):
        error = row.error
        if not (error or row.prompt or row.messages):
            error = "has no text"
        if not error and label_column and not _truth(row):
            error = "has no label"
        if error:
            failures.append((row.line, error))
        else:
            rows.append(row)
    if not rows:
        line, error = failures[0]
        raise InputError(f"no row of {source} can be used (line {line}: {error})")
    report_bad_rows(failures, len(failures), notify)
    return Dataset(rows, list(map(_truth, rows)) if label_column else [], len(failures))


def evaluate(
    dataset: Dataset,
    models: Sequence[Candidate],
    choices: Sequence[str],
    kl_tokens: int,
    row_file: RowFile | None = None,
) -> Evaluation:
    """Measure each model on the dataset. All are checked before the first one's weights load."""
    opened = [_Opened(model, *prepare(model.settings)) for model in models]
    for model, info, _ in opened:
        if not (info.config.has_lm_head or (info.classifier and dataset.truths)):
            advice = "Give --label-column" if info.classifier else f"It can {info.abilities()}"
            raise SettingsError(f"{model.name} has no LM head, and so no perplexity. {advice}")
    texts = texts_for_each([(model, info) for model, info, _ in opened], dataset.rows)
    first = next(filter(None, texts), None)
    is_compared = sum(own is first for own in texts) > 1
    results = []
    try:
        with closing(Comparison(first.texts if first else [], kl_tokens * is_compared)) as common:
            for own in texts:
                alike = common if own is first else None
                result, records = _measure(opened.pop(0), own, alike, dataset, choices)
                results.append(result)
                if row_file:
                    row_file.write(result.name, records)
                gc.collect()  # The next model needs this model's memory.
                torch.cuda.empty_cache()
    except OSError as error:
        raise GptjError(f"{error}. A lower --kl-tokens needs less room in TMPDIR") from None
    return Evaluation(results, len(dataset.rows), dataset.bad_rows)


def _measure(
    opened: _Opened,
    texts: RowTexts | None,
    common: Comparison | None,
    dataset: Dataset,
    choices: Sequence[str],
) -> tuple[ModelResult, list[dict[str, Any]]]:
    """Load a model, and return its result with a record for each row.

    `common` compares it with the first language model, and is None if their tokenizers differ.
    """
    model, info, parts = opened
    rows, truths, _ = dataset
    counting = {"unit_scale": False, "leave": False}
    loading = {"desc": f"Loading {model.name}", "total": info.config.layers + 2, "unit": " parts"}
    engine = build_engine(info, ProgressBar(iterable=parts, **loading, **counting))
    records: list[dict[str, Any]] = [{"line": row.line, "id": row.id} for row in rows]
    quality = bits = right = None
    if texts:
        with (
            nullcontext(common) if common else closing(Comparison(texts.texts, 0)) as comparison,
            ProgressBar(desc="Scoring", total=comparison.tokens, unit=" tokens", **counting) as bar,
        ):
            quality = comparison.add_engine(engine, model.options, bar.update)
        totals = texts.totals(comparison.latest.logprobs)
        for record, (logprob, tokens), size in zip(records, totals, texts.sizes, strict=True):
            record |= {
                "tokens": tokens,
                "bytes": size,
                "logprob": logprob,
                "perplexity": perplexity(logprob / tokens) if tokens else None,
                "bits_per_byte": _bits_per_byte(logprob, size),
            }
        bits = _bits_per_byte(math.fsum(logprob for logprob, _ in totals), sum(texts.sizes))
    if truths:
        with ProgressBar(desc="Labelling", total=len(rows), unit=" rows", **counting) as bar:
            right, labelled = accuracy(engine, model.options, rows, truths, choices, bar.update)
        for record, (truth, label) in zip(records, labelled, strict=True):
            record |= {"label": truth, "predicted": label}
    is_alike = not texts or common is not None
    return ModelResult(model.name, info.describe(), quality, bits, is_alike, right), records


def _bits_per_byte(logprob: float, size: int) -> float | None:
    return -logprob / math.log(2) / size if size else None


def _truth(row: Row) -> str:
    """Return the row's correct label as text. It is the only cell in `row.kept`."""
    cell = next(iter(row.kept.values()), None)
    return "" if cell is None else str(as_whole(cell)).strip()
