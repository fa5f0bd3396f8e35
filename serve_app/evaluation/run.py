"""`gptj eval` from start to finish: read the rows, check the models, and load one at a time."""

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
from serve_app.offline.checks import report_failures
from serve_app.offline.job import Job
from serve_app.offline.readers.inputs import read_rows
from serve_app.offline.readers.rows import InputError, Notify, Row, as_whole
from serve_app.protocol.chat.prompt import chat_prompt
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.scoring import MAX_SCORED_TOKENS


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


def evaluate(
    job: Job, models: Sequence[Candidate], choices: Sequence[str], kl_tokens: int, notify: Notify
) -> Evaluation:
    """If the job keeps a column, that holds the right labels."""
    rows, bad_rows = _usable_rows(job, notify)
    truths = [_truth(row) for row in rows] if job.settings.keep else []
    texts = _common_texts(models, rows, has_labels=bool(truths))
    try:
        with closing(Comparison(texts, kl_tokens if len(models) > 1 else 0)) as comparison:
            results = []
            for model in models:
                results.append(_measure(model, comparison, rows, truths, choices))
                gc.collect()  # The next model needs this one's memory.
                torch.cuda.empty_cache()
    except OSError as error:
        raise GptjError(f"{error}. A lower --kl-tokens needs less room in TMPDIR") from None
    return Evaluation(results, len(rows), bad_rows)


def _measure(
    model: Candidate,
    comparison: Comparison,
    rows: Sequence[Row],
    truths: Sequence[str],
    choices: Sequence[str],
) -> ModelResult:
    info, parts = prepare(model.settings)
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


def _usable_rows(job: Job, notify: Notify) -> tuple[list[Row], int]:
    rows = []
    failures = []
    for row in read_rows(job, notify):
        error = row.error
        if not (error or row.prompt or row.messages):
            error = "has no text"
        if not error and job.settings.keep and not _truth(row):
            error = "has no label"
        if error:
            failures.append({"line": row.line, "error": error})
        else:
            rows.append(row)
    if not rows:
        first = f"line {failures[0]['line']}: {failures[0]['error']}"
        raise InputError(f"no row of {job.settings.input} can be used ({first})")
    report_failures(failures, len(failures), notify)
    return rows, len(failures)


def _truth(row: Row) -> str:
    cell = next(iter(row.kept.values()), None)
    return "" if cell is None else str(as_whole(cell)).strip()


def _common_texts(models: Sequence[Candidate], rows: list[Row], *, has_labels: bool) -> list[Text]:
    """The tokens that every language model will score. No model's weights are read for this."""
    first: tuple[str, InputProcessor] | None = None
    texts: list[Text] = []
    for model in models:
        info, _ = prepare(model.settings)
        if not info.config.has_lm_head:
            if not (info.classifier and has_labels):
                advice = "Give --label-column" if info.classifier else f"It can {info.abilities()}"
                raise SettingsError(f"{model.name} has no LM head, and so no perplexity. {advice}")
            continue
        processor = InputProcessor(info)
        if first is None:
            first = (model.name, processor)
            texts = [text for row in rows for text in _texts(row, processor, model)]
        elif not _reads_alike(first[1], processor, texts):
            raise SettingsError(
                f"{first[0]} and {model.name} have different tokenizers, so their perplexities "
                "cannot be compared. Run gptj eval on each alone"
            )
    return texts


def _texts(row: Row, processor: InputProcessor, model: Candidate) -> Iterator[Text]:
    try:
        prompt: Prompt = row.prompt
        if row.messages:
            chat = processor.chat_format(model.options)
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
    """Whether each id in the texts is the same bytes to both. A fine-tune may add other tokens."""
    used = {token for text in texts for token in text.tokens + text.context}
    return all(one.tokenizer.token_bytes(n) == other.tokenizer.token_bytes(n) for n in used)
