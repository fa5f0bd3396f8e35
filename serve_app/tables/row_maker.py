"""Turns a record of any format into a `Row`: its prompt, id, options and the cells to keep."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from serve_app.errors import GptjError, RequestError, SettingsError
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.fields.translate import in_our_fields
from serve_app.protocol.options import Options
from serve_app.tables.cell_options import option_in_cell
from serve_app.tables.rows import (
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
from serve_app.tables.settings import ReadingSettings
from serve_app.tables.template import BRACES_ADVICE, Template

_MOST_NAMED = 20
_CONTINUATION = "continuation"
_ORDINARY_NAMES = frozenset(
    {"temperature", "n", "seed", "stop", "context", "best_of", "bad_words", "stop_sequence"}
)
"""Option names that could also be the names of a user's data columns, such as `temperature`. A
table with such a column is refused until --option-column or --data-column says which it is.
`adapter` is not among them, since a value that is no loaded adapter's name fails its row."""


@dataclass(frozen=True, kw_only=True)
class RowSpec:
    """What a command takes from each row, beside its prompt and id."""

    fields: frozenset[str] = frozenset()
    """The columns that a row may use to set options, synonyms included. It has `context` too if the
    command takes text that goes before the prompt."""
    pairs: bool = False
    """True if the text that follows a row's `context` may be called `continuation`."""
    continuation: str | None = None
    """The column that is the row's text, if what would otherwise be its prompt is its context."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The command's default options. A row's options are validated together with them."""
    messages: bool = True
    """True if a row may hold a chat in place of a prompt."""
    calls: bool = False
    """True if a row may be a call from one of OpenAI's batch files."""
    keep: tuple[str, ...] = ()
    keep_all: bool = False
    keep_formats: bool = False
    """True if the cells kept from a workbook carry their number formats."""


class RowMaker:
    """Makes the rows of one file, and tells the user once about each field that it ignores."""

    def __init__(self, settings: ReadingSettings, spec: RowSpec, notify: Notify) -> None:
        self._template = Template(settings.template) if settings.template else None
        columns = self._template.columns if self._template else []
        scored = [spec.continuation] if spec.continuation else []
        self._continuation = field_name(scored[0]) if scored else None
        self._required = {
            field_name(name): name
            for name in (*columns, *scored, *spec.keep, *settings.data_column)
        }
        self._kept = set(map(field_name, spec.keep))
        self.keeps_all = spec.keep_all
        self.keeps_formats = spec.keep_formats
        self.has_template = bool(columns)
        self.prompt_fields = tuple(map(field_name, columns)) or self._usual_prompt_fields(spec)
        if settings.prompt_field:
            self.prompt_fields = (field_name(settings.prompt_field),)
        if self._continuation in self.prompt_fields:
            raise SettingsError(f"--continuation-field: {scored[0]!r:.40} is also in the prompt")
        # A column that another flag or the template names is data, whatever it is called.
        self._usable = spec.fields - {*self._required, *self.prompt_fields}
        if scored:
            self._usable -= {"context"}
        for name in settings.option_column:
            if field_name(name) not in self._usable:
                is_data = field_name(name) in spec.fields
                problem = "is also named as data" if is_data else "is no option that a row can set"
                raise SettingsError(f"--option-column: {name!r:.40} {problem}")
        self._ambiguous = self._usable & _ORDINARY_NAMES
        self._ambiguous -= set(map(field_name, settings.option_column))
        self.option_fields = self._usable - {"context"}
        self.text_fields = {
            *self.prompt_fields,
            *self._usable & {"context"},
            *map(field_name, scored),
        }
        """The fields whose text the model reads."""
        self.known = {"id", *self.text_fields, *self._usable, *self._kept}
        has_own_prompt = bool(columns or settings.prompt_field or scored)
        self._takes_messages = spec.messages and not has_own_prompt
        self._takes_calls = spec.calls and not has_own_prompt
        self._defaults = spec.defaults
        self.notify = notify
        self._ignored: set[str] = set()
        self._seen: dict[str, str] = {}

    def _usual_prompt_fields(self, spec: RowSpec) -> tuple[str, ...]:
        """Return the fields that may hold the prompt, if no flag names one."""
        if self._continuation:
            fields = (*TEXT_FIELDS, *TOKEN_FIELDS, "context")
            return tuple(name for name in fields if name != self._continuation)
        is_free = spec.pairs and _CONTINUATION not in self._required
        return (*TEXT_FIELDS, *TOKEN_FIELDS, *([_CONTINUATION] if is_free else []))

    def has_prompt(self, names: Iterable[str]) -> bool:
        """Return True if one of these normalised column names can supply the prompt."""
        sources = set(self.prompt_fields)
        if self._takes_messages:
            sources.add("messages")
        return not sources.isdisjoint(names)

    def wanted(self, names: Iterable[str]) -> dict[str, str]:
        """Map the normalised name of each field to read to its spelling in `names`.

        Raise RequestError if two of `names` are the same field.
        """
        spelt = [(field_name(written), written) for written in names]
        known = self.known
        if self._takes_messages and not any(name in self.prompt_fields for name, _ in spelt):
            known = known | {"messages"}
        found: dict[str, str] = {}
        for name, written in spelt:
            if name in found:
                raise RequestError(name, "is given twice")
            if name in self._required or len(self._seen) < _MOST_NAMED:
                self._seen[name] = written
            if name in known or (name and self.keeps_all):
                found[name] = written
            elif name and name not in self._ignored and len(self._ignored) < _MOST_NAMED:
                self._ignored.add(name)
                self.notify(f"Ignoring the field {written!r:.60}.")
        return found

    def check_columns(self, where: object) -> None:
        """Raise InputError if a column that a flag or the template names has not been seen.

        Call this after the header, or after the last row of a format that has no header.
        """
        if unknown := [
            written for name, written in self._required.items() if name not in self._seen
        ]:
            present = ", ".join(f"{name!r:.40}" for name in self._seen.values()) or "none"
            advice = f"; {BRACES_ADVICE}" if any(":" in name for name in unknown) else ""
            names = ", ".join(f"{name!r:.40}" for name in unknown)
            raise InputError(f"{where} has no column {names}. It has {present}{advice}")

    def refuse_ambiguous(self, where: object, columns: Mapping[str, str]) -> None:
        """Raise InputError if a table's wanted column could be either an option or data."""
        is_pair = _CONTINUATION in columns and _CONTINUATION in self.prompt_fields
        ambiguous = self._ambiguous - {"context"} if is_pair else self._ambiguous
        if names := [name for name in columns if name in ambiguous]:
            listed = ", ".join(f"{columns[name]!r:.40}" for name in names)
            as_options, as_data = (
                " ".join(f"--{meaning}-column {name}" for name in names)
                for meaning in ("option", "data")
            )
            raise InputError(
                f"{where}: the column{'s' * (len(names) > 1)} {listed} could hold either options "
                f"for the model or your own data. For options, add {as_options}. "
                f"For data, add {as_data}"
            )

    def table_row(
        self, line: int, texts: Mapping[str, str], kept_as: Mapping[str, Any] = {}
    ) -> Row:
        """Make a row from a table's cells, which are all text. An empty cell is no value."""
        options = {name: own for name in texts if (own := field_name(name)) in self.option_fields}
        typed = {name: option_in_cell(option, texts[name]) for name, option in options.items()}
        return self.row(line, {name: text or None for name, text in texts.items()}, typed, kept_as)

    def row(
        self,
        line: int,
        record: Mapping[str, Any],
        typed: Mapping[str, Any] = {},
        kept_as: Mapping[str, Any] = {},
    ) -> Row:
        """Make a row from a record. An invalid record gives a row with its `error` set.

        `typed` maps option columns to their parsed values, which are used in place of the record's
        text. `kept_as` maps columns to the values to copy to the output in place of the record's.
        """
        about: dict[str, Any] = {"line": line}
        try:
            if self._is_call(record):
                call = {"url": record.get("url"), "body": record["body"]}
                return Row(line=line, id=checked_id(record["custom_id"]), call=call)
            columns = self.wanted(record)
            cells = {name: record[written] for name, written in columns.items()}
            kept = {
                written: _portable(kept_as.get(written, cells[name]))
                for name, written in columns.items()
                if self.keeps_all or name in self._kept
            }
            about["kept"] = json.loads(
                json.dumps(kept, ensure_ascii=False).encode(errors="replace")
            )
            read = {name: typed.get(columns[name], cell) for name, cell in cells.items()}
            values = {name: value for name, value in read.items() if value is not None}
            about["id"] = checked_id(values.get("id"))
            for name, value in kept.items():
                checked_text(name, _as_text(value))
            content = self._content(cells, values)
            context = values.get("context", "") if "context" in self._usable else ""
            if scored := self._continuation:
                if scored not in values:
                    raise RequestError(self._required[scored], "is missing")
                context = content["prompt"]
                content = {"prompt": _prompt_in(scored, values[scored])}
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
        """Return the row's `prompt` or its `messages`, as arguments for `Row`."""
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
                messages = json.loads(messages)  # A table's cell holds them as JSON.
            return {"messages": checked_messages(messages)}
        return {"prompt": self._take_prompt(cells, values)}

    def _options(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {
            name: as_whole(values[name]) for name in sorted(values.keys() & self.option_fields)
        }
        try:
            for value in given.values():
                if isinstance(value, RequestError):
                    raise value
            given = in_our_fields(given, OPTION_FIELDS)
        except RequestError as error:
            raise with_data_advice(error) from None
        if given:
            given = Options.from_text(given)
            Options.of({**self._defaults, **given})
        return given

    def _take_prompt(self, cells: dict[str, Any], values: dict[str, Any]) -> str | list[int]:
        match [name for name in self.prompt_fields if name in values]:
            case [] if _CONTINUATION in cells and _CONTINUATION in self.prompt_fields:
                raise RequestError(_CONTINUATION, "is missing")
            case []:
                raise RequestError(
                    self.prompt_fields[0], "is missing (--prompt-field names another field)"
                )
            case [name]:
                return _prompt_in(name, values.pop(name))
            case [name, "continuation"]:
                raise RequestError(
                    f"{name} and continuation",
                    f"each could be the text to score. If {name} is the context, add "
                    "--continuation-field continuation; otherwise choose with --prompt-field",
                )
            case names:
                raise RequestError(
                    " and ".join(names), "each could be the prompt; choose with --prompt-field"
                )


def _prompt_in(name: str, value: Any) -> str | list[int]:
    """Return the text or the token ids in the field `name`."""
    if name in TOKEN_FIELDS and isinstance(value, str):
        return parse_token_ids(value)
    return checked_prompt(name, value)


def with_data_advice(error: RequestError) -> RequestError:
    """Return an option's error, with advice on the flags that make its column plain data."""
    advice = f"If the field is only data, add --data-column {error.field} or --keep {error.field}"
    return RequestError(error.field, f"{error.problem.rstrip('.')}. {advice}")


def _portable(cell: Any) -> Any:
    """Return the cell as a JSON value. Parquet's dates, decimals and bytes become text."""
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return json.loads(json.dumps(cell, default=str))


def _as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
