"""Finds the header row of a CSV, TSV or worksheet, and the columns to read under it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from serve_app.errors import RequestError
from serve_app.tables.row_maker import RowMaker
from serve_app.tables.rows import InputError, field_name

HEADER_WITHIN = 20
"""The number of lines that are searched for the header."""

_TITLE_LINES = 2
_MOST_LISTED = 20

Grid = Sequence[list[str]]
"""The cells of each line. A line with no data has no cells."""


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    separator: str
    known: int
    """The number of cells that name a field that we read."""

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip('"') for cell in self.cells]

    @property
    def width(self) -> int:
        """The number of cells that are not blank."""
        return len(_filled(self.cells))


class HeaderSearch:
    """Searches the first lines of a table for the line that names a prompt column.

    `grids` maps each possible separator to those lines as that separator splits them. A worksheet
    has one grid. `unit` is "line" or "row", for messages.
    """

    def __init__(self, grids: Mapping[str, Grid], maker: RowMaker, unit: str) -> None:
        self._grids = grids
        self._maker = maker
        self._unit = unit
        splits = enumerate(zip(*grids.values(), strict=True), 1)
        self.lines = {n: max(map(_filled, own), key=len) for n, own in splits if any(own)}
        """Maps the number of each line that has data to its non-blank cells. Each line is split by
        whichever separator gives it the most."""
        self.header = self._find_header()
        self._above = [n for n in self.lines if self.header and n < self.header.line]

    def _find_header(self) -> Header | None:
        headers = list(filter(None, map(self._as_header, self.lines)))
        if len(headers) > 1 and self._is_title(*headers[:2]):
            return headers[1]
        return headers[0] if headers else None

    def _as_header(self, line: int) -> Header | None:
        readings = []
        for separator, grid in self._grids.items():
            names = {field_name(cell.strip().strip('"')) for cell in grid[line - 1]}
            if self._maker.has_prompt(names):
                known = len(names & self._maker.known)
                readings.append(Header(line, grid[line - 1], separator, known))
        return max(readings, key=lambda header: header.known, default=None)

    def _is_title(self, first: Header, second: Header) -> bool:
        """Return True if `first` is a title such as "Prompts", directly above the real header."""
        if first.width > 1 or any(first.line < line < second.line for line in self.lines):
            return False
        if len(first.cells) > 1:  # A spreadsheet pads a title to its table's width.
            return second.width > 1
        return second.known > 1 and len(self._row_below(second)) == len(second.cells)

    def _row_below(self, header: Header) -> list[str]:
        return next(filter(None, self._grids[header.separator][header.line :]), [])

    def enclosing_table(self) -> int | None:
        """Return the line at which a table starts above the header that was found, or None.

        Such a header may be only a row of data, as when a table with no prompt column has a cell
        that says "text". Lines above the header that look like a title do not count as a table.
        """
        header = self.header
        if not header or not self._above or 1 < header.width == header.known:
            return None
        if len(header.cells) > 1:
            # A title has fewer cells than the table under it.
            width = max(2, min(header.width, len(self._row_below(header) or header.cells)))
            grid = self._grids[header.separator]
            if wide := [line for line in self._above if len(_filled(grid[line - 1])) >= width]:
                return wide[0]
        if header.width > 1:
            return None
        # A title has a line or two, and then the header or a gap.
        adjoining = all(header.line - back in self.lines for back in range(1, _TITLE_LINES + 2))
        wide = [line for line in self._above if len(self.lines[line]) > 1]
        return self._above[0] if adjoining or len(wide) > 1 else None

    def listed(self, line: int) -> str:
        """Return a line's cells as a list for an error message."""
        names = self.lines[line]
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return ", ".join(f"{name!r:.40}" for name in names[:_MOST_LISTED]) + more

    def no_prompt_column(self, path: Path, line: int) -> InputError:
        """Return the error for a table that starts at `line` and names no prompt column there."""
        unit = self._unit
        problem = (
            f"{path} has no {self._maker.prompt_fields[0]} column. {unit.title()} {line} names "
            f"{self.listed(line)}: choose one with --prompt-field, or use --template"
        )
        if self.header:
            problem += f". If the header is {unit} {self.header.line}, delete the {unit}s above it"
        return InputError(problem)

    def columns(self, path: Path, names: list[str]) -> dict[str, int]:
        """Map each column to read, among the header's `names`, to its index.

        Raise InputError if a column is repeated, missing, or could be either an option or data.
        """
        assert self.header
        place = f"{self._unit} {self.header.line}"
        if self._above:
            self._maker.notify(f"Skipping what is above the header, which is {place}.")
        try:
            wanted = self._maker.wanted(names)
        except RequestError as error:
            raise InputError(f"{path}, {place}: the column {error}") from None
        self._maker.check_columns(path)
        self._maker.refuse_ambiguous(path, wanted)
        return {written: names.index(written) for written in wanted.values()}


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]
