"""Runs `gptj eval`: reads the rows, checks the models, and measures one model at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch

from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import GptjError, RequestError, SettingsError
from serve_app.evaluation.labels import Accuracy, accuracy
from serve_app.evaluation.models import Candidate
from serve_app.evaluation.scores import Comparison, Quality, Text
from serve_app.loading import build_engine, prepare
from serve_app.model.weights import Part
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.prompt import chat_prompt
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.scoring import MAX_SCORED_TOKENS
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
    dataset: Dataset, models: Sequence[Candidate], choices: Sequence[str], kl_tokens: int
) -> Evaluation:
    """Measure each model on the dataset. All are checked before the first one's weights load."""
    opened = [_Opened(model, *prepare(model.settings)) for model in models]
    texts = _common_texts(opened, dataset.rows, has_labels=bool(dataset.truths))
    try:
        with closing(Comparison(texts, kl_tokens if len(models) > 1 else 0)) as comparison:
            results = []
            while opened:
                results.append(_measure(opened.pop(0), comparison, dataset, choices))
                gc.collect()  # The next model needs this model's memory.
                torch.cuda.empty_cache()
    except OSError as error:
        raise GptjError(f"{error}. A lower --kl-tokens needs less room in TMPDIR") from None
    return Evaluation(results, len(dataset.rows), dataset.bad_rows)


def _measure(
    opened: _Opened, comparison: Comparison, dataset: Dataset, choices: Sequence[str]
) -> ModelResult:
    model, info, parts = opened
    rows, truths, _ = dataset
    counting = {"unit_scale": False, "leave": False}
    loading = {"desc": f"Loading {model.name}", "total": info.config.layers + 2, "unit": " parts"}
    engine = build_engine(info, ProgressBar(iterable=parts, **loading, **counting))
    quality = right = None
    if info.config.has_lm_head:
        with ProgressBar(
            desc="Scoring", total=comparison.tokens, unit=" tokens", **counting
        ) as bar:
            quality = comparison.add_engine(engine, model.options, bar.update)
    if truths:
        with ProgressBar(desc="Labelling", total=len(rows), unit=" rows", **counting) as bar:
            right = accuracy(engine, model.options, rows, truths, choices, bar.update)
    return ModelResult(model.name, info.describe(), quality, right)


def _truth(row: Row) -> str:
    """Return the row's correct label as text. It is the only cell in `row.kept`."""
    cell = next(iter(row.kept.values()), None)
    return "" if cell is None else str(as_whole(cell)).strip()


def _common_texts(models: Sequence[_Opened], rows: list[Row], *, has_labels: bool) -> list[Text]:
    """Tokenise the rows into the texts that every language model will score.

    Raise SettingsError if the tokenizers differ, or if a model has nothing that can be measured. No
    weights are read.
    """
    first: tuple[str, InputProcessor] | None = None
    texts: list[Text] = []
    for model, info, _ in models:
        if not info.config.has_lm_head:
            if not (info.classifier and has_labels):
                advice = "Give --label-column" if info.classifier else f"It can {info.abilities()}"
                raise SettingsError(f"{model.name} has no LM head, and so no perplexity. {advice}")
            continue
        processor = InputProcessor(info)
        if first is None:
            first = (model.name, processor)
            chat = processor.chat_format(model.options)
            texts = [text for row in rows for text in _texts(row, processor, chat)]
        elif not _reads_alike(first[1], processor, texts):
            raise SettingsError(
                f"{first[0]} and {model.name} have different tokenizers, so their perplexities "
                "cannot be compared. Run gptj eval on each alone"
            )
    return texts


def _texts(row: Row, processor: InputProcessor, chat: ChatFormat) -> Iterator[Text]:
    """Tokenise a row, and yield it in chunks of at most MAX_SCORED_TOKENS tokens.

    Each chunk has the tokens before it as unscored context, as far as the model's context allows.
    """
    try:
        prompt: Prompt = row.prompt
        if row.messages:
            prompt = chat_prompt(processor, chat, row.messages, invite=False)
        tokens = processor.tokens(prompt, "text")
        context = processor.tokens(row.context, "context")
    except RequestError as error:
        raise InputError(f"line {row.line}: {error}") from None
    while row.padded and len(tokens) > 1 and tokens[-1] == processor.info.config.eos_token_id:
        tokens.pop()
    for start in range(0, len(tokens), MAX_SCORED_TOKENS):
        before = (context + tokens[:start])[-processor.info.config.context :]
        yield Text(tokens[start : start + MAX_SCORED_TOKENS], before)


def _reads_alike(one: InputProcessor, other: InputProcessor, texts: list[Text]) -> bool:
    """Return True if both tokenizers give the same bytes for each token id in the texts.

    Other ids are not compared, since a fine-tune may add tokens.
    """
    used = {token for text in texts for token in text.tokens + text.context}
    return all(one.tokenizer.token_bytes(n) == other.tokenizer.token_bytes(n) for n in used)
