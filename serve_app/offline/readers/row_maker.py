"""From a record of any format to a row: its prompt, id, options and the cells to keep."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from serve_app.errors import GptjError, RequestError
from serve_app.offline.answering.results import named_apart
from serve_app.offline.job import Job
from serve_app.offline.readers.rows import (
    OPTION_FIELDS,
    TEXT_FIELDS,
    TOKEN_FIELDS,
    InputError,
    Notify,
    Row,
    as_whole,
    checked_id,
    checked_prompt,
    checked_text,
    field_name,
    parse_token_ids,
)
from serve_app.offline.readers.template import BRACES_ADVICE, Template
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.fields.translate import FOREIGN_FIELDS, in_our_fields
from serve_app.protocol.options import READING_OPTIONS, Options

_MOST_NAMED = 20
_READING_FIELDS = frozenset({"truncate_prompt_tokens", "adapter_id", *READING_OPTIONS})
_OPENAI_ROUTES = ("/v1/completions", "/v1/chat/completions")
_WHOLE_REPLY_ROUTES = ("/v1/responses", "/v1/embeddings", "/classify")


class RowMaker:
    """It also says which fields it passes over."""

    def __init__(self, job: Job, notify: Notify) -> None:
        self._settings = settings = job.settings
        self._template = Template(settings.template) if settings.template else None
        columns = self._template.columns if self._template else []
        self._asked = {field_name(name): name for name in (*columns, *settings.keep)}
        self.keeps_all = settings.keeps_all
        self.names_columns = bool(columns)
        self._kept = set(map(field_name, settings.keep))
        self.prompt_fields = tuple(map(field_name, columns)) or TEXT_FIELDS + TOKEN_FIELDS
        if settings.prompt_field:
            self.prompt_fields = (field_name(settings.prompt_field),)
        generates = settings.task == "generate"
        usable = OPTION_FIELDS | FOREIGN_FIELDS if generates else _READING_FIELDS
        if settings.score:
            usable |= {"context"}
        # A column that the template or --keep names is data, whatever it is called.
        self._usable = usable - self._asked.keys()
        self._has_adapters = bool(job.engine.adapters)
        self.option_fields = self._usable - {"context"}
        self.known = {"id", *self.prompt_fields, *self._usable, *self._asked}
        self._takes_messages = (generates or settings.score) and not (
            columns or settings.prompt_field
        )
        self._takes_calls = generates and self._takes_messages
        self.defaults = job.given_options
        self.notify = notify
        self._ignored: set[str] = set()
        self._seen: dict[str, str] = {}

    def has_prompt(self, names: Iterable[str]) -> bool:
        """Among our names for a table's columns."""
        sources = set(self.prompt_fields)
        if self._takes_messages:
            sources.add("messages")
        return not sources.isdisjoint(names)

    def wanted(self, names: Iterable[str]) -> dict[str, str]:
        """Our names for the fields that matter, with the spelling each has in `names`."""
        spelt = [(field_name(written), written) for written in names]
        known = self.known
        if self._takes_messages and not any(name in self.prompt_fields for name, _ in spelt):
            known = known | {"messages"}
        found: dict[str, str] = {}
        for name, written in spelt:
            if name in found:
                raise RequestError(name, "is given twice")
            if name in self._asked or len(self._seen) < _MOST_NAMED:
                self._seen[name] = written
            if name in known or (name and self.keeps_all):
                found[name] = written
            elif name and name not in self._ignored and len(self._ignored) < _MOST_NAMED:
                self._ignored.add(name)
                self.notify(f"Ignoring the field {written!r:.60}.")
        return found

    def check_columns(self, where: object) -> None:
        """Once a header, or else every row, has been seen."""
        if unknown := [written for name, written in self._asked.items() if name not in self._seen]:
            present = ", ".join(f"{name!r:.40}" for name in self._seen.values()) or "none"
            advice = f"; {BRACES_ADVICE}" if any(":" in name for name in unknown) else ""
            names = ", ".join(f"{name!r:.40}" for name in unknown)
            raise InputError(f"{where} has no column {names}. It has {present}{advice}")

    def row(
        self,
        line: int,
        record: Mapping[str, Any],
        typed: Mapping[str, Any] = {},
        kept_as: Mapping[str, Any] = {},
    ) -> Row:
        """`typed` is how to read some fields as options, and `kept_as` how to keep some."""
        about: dict[str, Any] = {"line": line}
        try:
            if self._is_call(record):
                about["id"] = checked_id(record["custom_id"])
                if self._settings.choice or self._settings.logits:
                    raise RequestError("body", "takes neither --choice nor --logits")
                return Row(**about, call=_call(record, self._settings.openai_output))
            columns = self.wanted(record)
            cells = {name: record[written] for name, written in columns.items()}
            kept = {
                written: _portable(kept_as.get(written, cells[name]))
                for name, written in columns.items()
                if self.keeps_all or name in self._kept
            }
            if self._settings.task in ("embed", "classify"):
                kept = named_apart(kept, self._settings.task)
            about["kept"] = json.loads(
                json.dumps(kept, ensure_ascii=False).encode(errors="replace")
            )
            read = {name: typed.get(columns[name], cell) for name, cell in cells.items()}
            values = {name: value for name, value in read.items() if value is not None}
            about["id"] = checked_id(values.get("id"))
            for name, value in kept.items():
                checked_text(name, _as_text(value))
            if self._settings.openai_output:
                raise RequestError("custom_id", "and body are needed for --openai-output")
            content = self._content(cells, values)
            context = values.get("context", "") if "context" in self._usable else ""
            return Row(
                **about,
                **content,
                context=checked_prompt("context", context),
                options=self._options(values),
            )
        except GptjError as error:
            return Row(**about, error=str(error))

    def _is_call(self, record: Mapping[str, Any]) -> bool:
        shaped = "custom_id" in record and "body" in record and self._takes_calls
        return shaped and not self.has_prompt(map(field_name, record))

    def _content(self, cells: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        if self._template:
            texts = {}
            for column in self._template.columns:
                if field_name(column) not in cells:
                    raise RequestError(column, "is missing")
                texts[column] = checked_text(column, _as_text(_portable(cells[field_name(column)])))
            return {"prompt": self._template.fill(texts)}
        if (
            "messages" in values
            and self._takes_messages
            and values.keys().isdisjoint(self.prompt_fields)
        ):
            messages = values["messages"]
            with suppress(ValueError, TypeError, RecursionError):
                messages = json.loads(messages)  # As a table's cell holds them.
            return {"messages": checked_messages(messages)}
        return {"prompt": self._take_prompt(values)}

    def _options(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {
            name: as_whole(values[name]) for name in sorted(values.keys() & self.option_fields)
        }
        try:
            for value in given.values():
                if isinstance(value, RequestError):
                    raise value
            given = in_our_fields(given, OPTION_FIELDS)
            if "adapter" in given and not self._has_adapters:
                raise RequestError("adapter", "needs --adapters")
        except RequestError as error:
            advice = f"If the field is only data, add --keep {error.field}"
            raise RequestError(error.field, f"{error.problem.rstrip('.')}. {advice}") from None
        if given:
            given = Options.from_text(given)
            Options.of(self.defaults | given)
        return given

    def _take_prompt(self, values: dict[str, Any]) -> str | list[int]:
        match [name for name in self.prompt_fields if name in values]:
            case []:
                raise RequestError(
                    self.prompt_fields[0], "is missing (--prompt-field names another field)"
                )
            case [name]:
                value = values.pop(name)
                if name in TOKEN_FIELDS and isinstance(value, str):
                    return parse_token_ids(value)
                return checked_prompt(name, value)
            case names:
                raise RequestError(
                    " and ".join(names), "each could be the prompt; choose with --prompt-field"
                )


def _call(record: Mapping[str, Any], openai_output: bool) -> dict[str, Any]:
    routes = (*_OPENAI_ROUTES, *_WHOLE_REPLY_ROUTES)
    if (url := record.get("url")) not in routes:
        raise RequestError("url", f"must be {' or '.join(routes)}, not {url!a:.60}")
    if url in _WHOLE_REPLY_ROUTES and not openai_output:
        raise RequestError("url", f"{url} needs --openai-output")
    if not isinstance(record["body"], dict):
        raise RequestError("body", "must be an object")
    return {"url": url, "body": record["body"]}


def _portable(cell: Any) -> Any:
    """Parquet's dates, decimals and bytes as text."""
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return json.loads(json.dumps(cell, default=str))


def _as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
