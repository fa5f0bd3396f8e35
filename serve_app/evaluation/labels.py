"""Measures how often a model gives the correct label, and which labels it confuses."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from serve_app.engine.engine import Engine
from serve_app.errors import RequestError, SettingsError
from serve_app.evaluation.scores import run_in_order
from serve_app.protocol.chat.prompt import chat_prompt
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.label_scoring import MAX_LABELS, Labels
from serve_app.protocol.messages import Request
from serve_app.protocol.options import Options
from serve_app.protocol.pooling import Classifying
from serve_app.tables.rows import InputError, Row

_Z = 1.96


@dataclass(frozen=True)
class Accuracy:
    value: float
    low: float
    high: float
    """`low` and `high` are the ends of Wilson's 95% interval."""
    rows: int
    confusion: dict[str, dict[str, int]]
    """Maps each correct label to the number of times that each label was predicted for it."""


def accuracy(
    engine: Engine,
    options: Options,
    rows: Sequence[Row],
    truths: Sequence[str],
    choices: Sequence[str],
    progress: Callable[[int], object],
) -> tuple[Accuracy, list[tuple[str, str]]]:
    """Label each row, and return the accuracy with each row's correct and predicted label.

    A classifier gives its own labels. A language model chooses, as with `gptj batch --choice`.
    """
    if classifier := engine.info.classifier:
        if classifier.problem_type == "regression":
            raise SettingsError(f"{engine.info.name} gives scores, so it has no accuracy")
        labels = classifier.labels
        truths = truths if choices else _as_names(rows, truths, labels)
        given = _classified(engine, options, rows)
    else:
        labels = tuple(choices or _distinct_labels(rows, truths))
        if not 2 <= len(labels) <= MAX_LABELS:
            raise InputError(
                f"the label column has {len(labels)} different value(s), and 2 to {MAX_LABELS} "
                "are needed. Check --label-column, or list the labels with --choice"
            )
        given = _chosen(engine, options.but(temperature=0.0), rows, labels)
    for row, truth in zip(rows, truths, strict=True):
        if truth not in labels:
            raise InputError(f"line {row.line}: {truth!r:.60} is not among {labels!r:.200}")
    labelled = []
    for pair in zip(truths, given, strict=True):
        labelled.append(pair)
        progress(1)
    pairs = Counter(labelled)
    count = len(rows)
    right = sum(pairs[label, label] for label in labels)
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    confusion = {truth: {label: pairs[truth, label] for label in labels} for truth in labels}
    return Accuracy(right / count, centre - margin, centre + margin, count, confusion), labelled


def _as_names(rows: Sequence[Row], truths: Sequence[str], labels: Sequence[str]) -> Sequence[str]:
    """Return the label column as the classifier's label names.

    The column must hold only names or only label numbers. Raise InputError if it mixes the two, or
    could be either.
    """
    by_number = {str(index): label for index, label in enumerate(labels)}
    values = set(truths)
    are_names, are_numbers = values <= set(labels), values <= set(by_number)
    if are_names and are_numbers and any(by_number[value] != value for value in values):
        raise InputError(
            f"the label column could hold the classifier's names, {labels!r:.200}, or their "
            "numbers from 0. If they are names, list them with --choice. If not, write the names"
        )
    if are_numbers:
        return [by_number[truth] for truth in truths]
    if not are_names and values <= {*labels, *by_number}:
        line = next(row.line for row, own in zip(rows, truths, strict=True) if own not in labels)
        raise InputError(f"line {line} has a label's number, where other lines have names")
    return truths


def _distinct_labels(rows: Sequence[Row], truths: Sequence[str]) -> list[str]:
    """Return the distinct labels in `truths`, which has the true label of each of `rows`, sorted.

    Raise InputError if two differ only in case, spaces, punctuation or Unicode form. They would be
    two classes, between which the model must choose.
    """
    spellings: dict[object, str] = {}
    for row, truth in zip(rows, truths, strict=True):
        if (earlier := spellings.setdefault(_without_spelling(truth), truth)) != truth:
            raise InputError(
                f"line {row.line}: {truth!a:.60} differs from {earlier!a:.60} only in how it is "
                "written. Spell them alike, or if they are two labels, list all with --choice"
            )
    return sorted(spellings.values())


def _without_spelling(label: str) -> object:
    """Return a key that ignores a label's case, punctuation and spaces. A number is its value."""
    with suppress(ValueError):  # A number's sign and decimal point are part of its value.
        if math.isfinite(number := float(label)):
            return number
    folded = unicodedata.normalize("NFKC", label).casefold()
    # Drop punctuation, spaces and invisible characters.
    return "".join(one for one in folded if unicodedata.category(one)[0] not in "PZC") or folded


def _classified(engine: Engine, options: Options, rows: Sequence[Row]) -> Iterator[str]:
    task = Classifying(engine.processor, options)
    requests = _requests(engine, options, rows, lambda prompt: [task.request(prompt)])
    return (str(task.result(output).label) for output in run_in_order(engine, requests))


def _chosen(
    engine: Engine, options: Options, rows: Sequence[Row], labels: tuple[str, ...]
) -> Iterator[str]:
    task = Labels(engine.processor, labels)
    each: list[list[Request]] = []

    def for_labels(prompt: Prompt) -> list[Request]:
        each.append(task.requests(prompt, options))
        return each[-1]

    outputs = run_in_order(engine, _requests(engine, options, rows, for_labels))
    for requests in each:
        yield task.records(requests, list(islice(outputs, len(requests))), options)[0]["text"]


def _requests(
    engine: Engine, options: Options, rows: Sequence[Row], make: Callable[[Prompt], list[Request]]
) -> list[Request]:
    processor = engine.processor
    chat = processor.chat_format(options)
    requests = []
    for row in rows:
        try:
            requests += make(
                chat_prompt(processor, chat, row.messages) if row.messages else row.prompt
            )
        except RequestError as error:
            raise InputError(f"line {row.line}: {error}") from None
    return requests
