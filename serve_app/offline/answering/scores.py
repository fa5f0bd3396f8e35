"""Scores several rows together, so that the continuations of one context share their requests."""

import json
from collections.abc import Iterator
from functools import partial

from serve_app.errors import RequestError
from serve_app.offline.answering.results import Result, RowBundle, SharedWork, failure, records_of
from serve_app.offline.answering.translation import Translator
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.scoring import Scorer


def scoring_work(translator: Translator, bundle: RowBundle) -> Iterator[SharedWork | Result]:
    """Yield the work that scores a bundle's rows, and the result of each row that is refused."""
    by_options: dict[str, RowBundle] = {}
    for index, row in bundle:
        by_options.setdefault(json.dumps(row.options), []).append((index, row))
    for rows in by_options.values():
        yield from _with_one_set_of_options(translator, rows)


def _with_one_set_of_options(
    translator: Translator, rows: RowBundle
) -> Iterator[SharedWork | Result]:
    try:
        options = translator.options(*rows[0])
        scorer = Scorer(translator.processor, options)
    except RequestError as error:
        yield from (failure(index, row, "score", str(error)) for index, row in rows)
        return
    added: RowBundle = []
    for index, row in rows:
        try:
            scorer.add(translator.scored_text(row, options), row.context)
            added.append((index, row))
        except RequestError as error:
            yield failure(index, row, "score", str(error))
    for numbers, requests in scorer.groups():
        own = [added[number] for number in numbers]
        yield SharedWork(own, requests, partial(_results, scorer, own, numbers, requests))


def _results(
    scorer: Scorer,
    rows: RowBundle,
    numbers: list[int],
    requests: list[Request],
    outputs: list[Output],
) -> list[Result]:
    scores = scorer.scores(requests, {output.request_id: output for output in outputs}, numbers)
    # A window's last token is an answer, and not in its request's prompt.
    prompt_tokens = sum(len(request.prompt) + 1 for request in requests)
    results = []
    for (index, row), score in zip(rows, scores, strict=True):
        record = {
            "perplexity": score.perplexity,
            "logprob": score.logprob,
            "scored_tokens": len(score.tokens),
            "is_greedy": score.is_greedy,
            "token_logprobs": score.token_logprobs,
        }
        results.append(Result(index, records_of(index, row, "score", [record]), prompt_tokens))
    return results
