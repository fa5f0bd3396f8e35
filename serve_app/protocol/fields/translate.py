"""Translates other servers' fields in a request into the fields of one of our routes."""

from collections.abc import Collection, Mapping
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.fields import neutral
from serve_app.protocol.fields.synonyms import CONSTRAINT_KINDS, SYNONYMS, UNSET
from serve_app.protocol.options import MAX_CHOICES, default_of

_WHITESPACE_FIELD = "guided_whitespace_pattern"
_LISTS = ("stop", "stop_token_ids", "bad_words")
_LIKELY_COLUMNS = {"grammar", "regex", "typical", "truncate", "skew", "watermark", "max_time"}

FOREIGN_FIELDS = (
    frozenset({*SYNONYMS, *CONSTRAINT_KINDS})
    | neutral.SAMPLERS_OFF_AT_ZERO
    | neutral.SAMPLERS_OFF_AT_ONE
) - _LIKELY_COLUMNS
"""Other servers' fields that are read as options even when they name a column of a table."""


def in_our_fields(
    given: Mapping[str, Any],
    fields: Collection[str],
    own_names: Mapping[str, str] = {},
    sent_as: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Return a request body with other servers' field names translated to the route's `fields`.

    A known field that the route cannot express is dropped if its value would change nothing, and
    otherwise raises RequestError. Unknown fields are returned unchanged, for the caller to judge.
    `own_names` maps an option to the route's name for it. `sent_as` receives the name that the
    client used for each rewritten field, for error messages.
    """
    sent_as = {} if sent_as is None else sent_as
    ours = {name: value for name, value in given.items() if name in fields}
    unknown = {}
    unhonoured = {}
    for name, value in given.items():
        if name in fields:
            continue
        meaning = SYNONYMS.get(name, name)
        field = own_names.get(meaning, meaning)
        if name in CONSTRAINT_KINDS:
            if add_constraint(ours, name, value):
                if "structured_outputs" not in fields:
                    raise RequestError(name, "is not a supported field here")
                sent_as["structured_outputs"] = name
        elif field not in fields and meaning not in neutral.KNOWN:
            unknown[name] = value
        elif value is None or value == UNSET.get(name):
            continue
        elif field in fields:
            sent_as[meaning] = sent_as[field] = name
            _merge(ours, field, name, value, as_list=meaning in _LISTS)
        else:
            unhonoured[name] = value
    if ours.get("structured_outputs") == {"whitespace_pattern": given.get(_WHITESPACE_FIELD)}:
        del ours["structured_outputs"]  # A white space pattern alone constrains nothing.
    _refuse_llama_cpps_empty_range(given, ours)
    _honour_switches(ours, unhonoured, fields, sent_as)
    for name, value in unhonoured.items():
        if problem := neutral.objection(SYNONYMS.get(name, name), value, ours):
            raise RequestError(name, problem)
    return ours | unknown


def add_constraint(ours: dict[str, Any], name: str, value: Any) -> bool:
    """Translate a constraint field, such as `guided_json`, into `ours["structured_outputs"]`.

    Returns False, and adds nothing, if the value is empty.
    """
    kind = CONSTRAINT_KINDS[name]
    is_blank = kind == "grammar" and isinstance(value, str) and not value.strip()
    if is_blank or value is False or value in (None, "", {}):
        return False
    before = ours.get("structured_outputs") or {}
    if not isinstance(before, dict) or before.get(kind) not in (None, value):
        raise RequestError(name, "cannot be combined with another constraint")
    ours["structured_outputs"] = before | {kind: value}
    return True


def _merge(ours: dict[str, Any], field: str, name: str, value: Any, *, as_list: bool) -> None:
    """Set `ours[field]` to `value`, which the client sent under the synonym `name`.

    If the field is already set, `as_list` values are concatenated, and other values that differ
    raise RequestError. A repeated value is accepted, since some clients send an option under every
    name they know.
    """
    before = ours.get(field)
    if as_list:
        before = _listed(before)
        value = _listed(value)
        ours[field] = before if value == before else before + value
    elif before in (None, value):
        ours[field] = value
    else:
        raise RequestError(name, f"is another name for {field}, which has a different value")


def _listed(value: Any) -> list[Any]:
    if value in (None, ""):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _refuse_llama_cpps_empty_range(given: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Raise RequestError for `repeat_last_n: 0` beside a penalty, because it is ambiguous.

    A range of 0 turns the penalties off in llama.cpp, and covers the whole text in other servers. A
    client that also sends the range under another server's name means the whole text.
    """
    ranges = {name for name in given if SYNONYMS.get(name, name) == "rep_pen_range"}
    if ranges == {"repeat_last_n"} and given["repeat_last_n"] == 0:
        is_repeating = any(
            ours.get(name) not in (None, 1) for name in ("repetition_penalty", "rep_pen")
        )
        if is_repeating or ours.get("presence_penalty") or ours.get("frequency_penalty"):
            problem = "0 turns the penalties off in llama.cpp, and on for the whole text elsewhere"
            raise RequestError("repeat_last_n", f"{problem}. Send -1, or no penalty")


def _honour_switches(
    ours: dict[str, Any], others: dict[str, Any], fields: Collection[str], sent_as: dict[str, str]
) -> None:
    """Translate `use_beam_search`, `do_sample` and `truncation_length` into our options.

    These need more than a new name: `do_sample: false`, for example, becomes `temperature: 0`. Each
    one that the route can express is removed from `others`, and sets options in `ours`.
    """
    if others.get("use_beam_search") is True and "num_beams" in fields:
        del others["use_beam_search"]
        if ours.get("num_beams") in (None, 1):
            # Older vLLM takes the beam width from best_of, and newer from n. Width 1 is greedy.
            width = ours.pop("best_of", None) or ours.get("n") or 1
            if width not in range(1, MAX_CHOICES + 1):
                raise RequestError("use_beam_search", f"takes 1 to {MAX_CHOICES} beams")
            ours |= {"num_beams": width, "temperature": 0}
            sent_as["num_beams"] = "use_beam_search"
    if others.get("do_sample") is True and ours.get("num_beams") not in (None, 1):
        raise RequestError("do_sample", "cannot be combined with beam search")
    if others.get("do_sample") is False and "temperature" in fields:
        del others["do_sample"]
        ours["temperature"] = 0
    length = others.get("truncation_length")
    if type(length) is int and length > 0 and "truncate_prompt_tokens" in fields:
        new_tokens = ours.get("max_tokens") or default_of("max_tokens")
        if type(new_tokens) is int and new_tokens < length:
            del others["truncation_length"]
            keep = length - new_tokens
            _merge(ours, "truncate_prompt_tokens", "truncation_length", keep, as_list=False)
