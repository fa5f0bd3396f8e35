"""Decides, for each field of a request body, whether it is honoured, ignored or refused."""

import json
from collections.abc import Container
from typing import Any

from serve_app.api.bodies import B, Body
from serve_app.errors import RequestError
from serve_app.protocol.fields.neutral import EMPTY
from serve_app.protocol.fields.translate import in_our_fields
from serve_app.settings.declared import misspelt

_IGNORE_FIELDS_HINT = ". If it does not matter, the server's operator can list it in ignore_fields"
_MOST_EMPTY_UNKNOWN_FIELDS = 100
_STATES_FIELDS = ("hidden_states", "output_hidden_states", "return_hidden_states")
"""Our name for a generation's states, then those of transformers and SGLang."""
_STATES_ELSEWHERE = (
    "is not a field of this route. For a generation's states, send its prompt and its new tokens "
    "to /hidden_states, or use the Python Client's generate(hidden_states=True)"
)


def checked_body(
    body: type[B],
    given: dict[str, Any],
    *,
    ignored: Container[str],
    adapters: Container[str],
    sent_as: dict[str, str],
    off_at_zero: bool,
) -> B:
    """Validate the JSON object `given`, and return it as an instance of `body`.

    An unknown field raises RequestError, unless it is in `ignored` or its value is empty. With
    `off_at_zero`, 0 and false count as empty too. A likely misspelling is refused even if empty.

    On a route that runs the model, fields from other servers' APIs are first translated into ours,
    and `sent_as` receives the names that the client used. If such a route has no `model` field, a
    `model` that is one of `adapters` selects that adapter, and any other is ignored.
    """
    fields = body.model_fields
    given = {name: given[name] for name in given if name in fields or name not in ignored}
    if body.runs_model and not given.keys() <= fields.keys():
        given = _translated(body, given, adapters, sent_as)
    unknown = [name for name in given if name not in fields]
    too_many = len(unknown) > _MOST_EMPTY_UNKNOWN_FIELDS
    if too_many or any(misspelt(name[:60], fields) for name in unknown):
        body.refuse_unknown(unknown, fields)
    empty = (*EMPTY, 0) if off_at_zero else EMPTY
    try:
        body.refuse_unknown([name for name in unknown if given[name] not in empty], fields)
    except RequestError as error:
        raise RequestError(error.field, error.problem + _IGNORE_FIELDS_HINT) from None
    return body.of({name: value for name, value in given.items() if name in fields})


def _translated(
    body: type[Body], given: dict[str, Any], adapters: Container[str], sent_as: dict[str, str]
) -> dict[str, Any]:
    for name in _STATES_FIELDS:
        if given.get(name):
            raise RequestError(name, _STATES_ELSEWHERE)
    for name, accepted in body.fixed.items():
        if given.get(name) not in (*EMPTY, *accepted):
            problem = f"is always {json.dumps(accepted[0])} on this route"
            raise RequestError(name, problem + _IGNORE_FIELDS_HINT)
    given = {name: value for name, value in given.items() if name not in body.fixed}
    # On a route with no `model` field, a `model` changes the result only if it names an adapter.
    model = None if "model" in body.model_fields else given.pop("model", None)
    is_adapter = isinstance(model, str) and model in adapters
    if is_adapter and given.setdefault("adapter", model) != model:
        raise RequestError("adapter", "must not differ from the adapter that model names")
    return in_our_fields(given, body.model_fields, body.own_names, sent_as)
