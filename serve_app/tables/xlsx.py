"""Streams the cells of an .xlsx file, in its usual form or as Strict Open XML.

No library gives all that a prompt depends on. calamine has no number formats or formulas. When
openpyxl streams, it has no merged ranges, and it damages escaped text.

As in the format's standard, a part is one file inside the workbook's zip archive.
"""

import datetime
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Literal, NamedTuple
from xml.etree.ElementTree import Element, iterparse
from xml.parsers import expat
from zipfile import ZipFile

from openpyxl.styles import numbers
from openpyxl.utils import datetime as serials
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

_BUILT_IN_FORMATS = {
    # East Asian versions of Excel number their own dates and times from 27 to 58.
    **dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd"),
    **dict.fromkeys((32, 33), "h:mm:ss"),
    **numbers.BUILTIN_FORMATS,
}
_WHOLE_NUMBER = re.compile(r"\s*[+-]?\d+\s*")
_TRUE = ("1", "true")
_is_date_format = lru_cache(numbers.is_date_format)

Value = str | float | datetime.date | datetime.time | datetime.timedelta | None


class Cell(NamedTuple):
    value: Value = None
    number_format: str = "General"
    problem: Literal["error", "uncalculated", "covered"] | None = None
    """An error such as #N/A, a formula with no saved result, or a cell that is covered by a merged
    cell to its left."""
    merged_until: int = 0
    """The last row of the merged range that the cell belongs to."""


Cells = dict[int, Cell]
"""A row's cells that are not empty, by column from 0."""


class Workbook:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        # The names of parts ignore case, and some Windows programs write them with backslashes.
        self._entries = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        book = dict(self._links("").values())["officeDocument"]
        links = self._links(book)
        parts = dict(links.values())
        self._epoch = serials.WINDOWS_EPOCH
        self._is_uncalculated = False
        self.sheets: dict[str, str] = {}
        """Maps each worksheet's title to its part of the archive. Chart sheets are left out."""
        for element in self._elements(book, "workbookPr", "calcPr", "sheet"):
            if element.get("date1904") in _TRUE:
                self._epoch = serials.MAC_EPOCH
            self._is_uncalculated |= element.get("fullCalcOnLoad") in _TRUE
            if element.tag == "sheet":
                kind, part = links.get(_attribute(element, "id"), ("", ""))
                if kind == "worksheet":
                    self.sheets[unescape(element.attrib["name"])] = part
        self._strings = list(map(_rich_text, self._elements(parts.get("sharedStrings"), "si")))
        self._formats = self._number_formats(parts.get("styles"))
        self._merged: dict[str, dict[int, list[CellRange]]] = {}

    def rows(self, title: str, last: int | None = None) -> Iterator[tuple[int, Cells]]:
        """Yield the number and cells of each row that stores a value, up to row `last`.

        A merged range's value is repeated in each of those rows, in the range's first column. Its
        other columns are marked as "covered".
        """
        if title not in self._merged:
            self._merged[title] = self._merged_ranges(self.sheets[title])
        merged: list[tuple[CellRange, Cell]] = []
        for number, cells in self._stored_rows(self.sheets[title], last):
            merged = [(area, cell) for area, cell in merged if area.max_row >= number]
            for area in self._merged[title].get(number, ()):
                if cell := cells.get(area.min_col - 1):
                    merged.append((area, cell._replace(merged_until=area.max_row)))
            for area, cell in merged:
                cells[area.min_col - 1] = cell
                cells |= dict.fromkeys(range(area.min_col, area.max_col), Cell(problem="covered"))
            yield number, cells

    def _merged_ranges(self, part: str) -> dict[int, list[CellRange]]:
        """Map a row to the merged ranges that start in it. A sheet lists them after its rows."""
        starting = defaultdict(list)

        def note(tag: str, attributes: dict[str, str]) -> None:
            if tag.endswith("mergeCell"):
                area = CellRange(attributes["ref"])
                starting[area.min_row].append(area)

        parser = expat.ParserCreate()
        parser.StartElementHandler = note
        with self._open(part) as file:
            parser.ParseFile(file)
        return starting

    def _stored_rows(self, part: str, last: int | None) -> Iterator[tuple[int, Cells]]:
        number = 0
        # The ranges of uncalculated array formulas. Only a range's first cell has the formula.
        arrays: list[CellRange] = []
        for row in self._elements(part, "row"):
            number = int(float(row.get("r") or number + 1))
            if last and number > last:
                return
            if not any(map(len, row)):  # A sheet may have a million rows that are only formatted.
                continue
            arrays = [area for area in arrays if area.max_row >= number]
            cells: Cells = {}
            column = 0
            for stored in row.findall("c"):
                column = coordinate_to_tuple(at)[1] if (at := stored.get("r")) else column + 1
                cell = self._cell(stored) if len(stored) else Cell()
                if cell.problem == "uncalculated":
                    formulas = stored.findall("f[@t='array'][@ref]")
                    arrays += [CellRange(formula.attrib["ref"]) for formula in formulas]
                if any(area.min_col <= column <= area.max_col for area in arrays):
                    cell = Cell(problem="uncalculated")
                if cell.value is not None or cell.problem:
                    cells[column - 1] = cell
            if any(cell.problem or str(cell.value).strip() for cell in cells.values()):
                yield number, cells

    def _cell(self, stored: Element) -> Cell:
        kind = stored.get("t", "n")
        text = stored.findtext("v") or ""
        if (inline := stored.find("is")) is not None:
            return Cell(_rich_text(inline))
        if stored.find("f") is not None and self._is_placeholder(kind, text):
            return Cell(problem="uncalculated")
        if not text:
            return Cell()
        if kind in ("s", "str"):
            return Cell(self._strings[int(text)] if kind == "s" else _unescaped(text))
        if kind == "e":
            return Cell(text, problem="error")
        if kind == "b":
            return Cell(text in _TRUE)
        number_format = self._formats.get(int(stored.get("s") or 0), "General")
        if kind == "d":
            return Cell(serials.from_ISO8601(text), number_format)
        number = int(text) if _WHOLE_NUMBER.fullmatch(text) else float(text)
        if not _is_date_format(number_format):
            return Cell(number, number_format)
        try:
            is_duration = numbers.is_timedelta_format(number_format)
            return Cell(serials.from_excel(number, self._epoch, is_duration), number_format)
        except (OverflowError, ValueError):  # Excel shows no date for it either.
            return Cell(number)

    def _is_placeholder(self, kind: str, text: str) -> bool:
        """Return True if a formula's saved value is a placeholder, and not its result.

        Libraries that write workbooks cannot calculate formulas. They save nothing or 0, and mark
        the workbook to be calculated on loading. `kind` is the cell's type, in which "n" is a
        number.
        """
        if not text:
            return kind == "n" or self._is_uncalculated  # Otherwise the result is empty text.
        return (kind, text) == ("n", "0") and self._is_uncalculated

    def _number_formats(self, part: str | None) -> dict[int, str]:
        """Map the index of each cell style to its number format."""
        found = {element.tag: element for element in self._elements(part, "numFmts", "cellXfs")}
        codes = _BUILT_IN_FORMATS | {
            int(own.attrib["numFmtId"]): own.attrib["formatCode"]
            for own in found.get("numFmts", ())
        }
        ids = (int(style.get("numFmtId", 0)) for style in found.get("cellXfs", ()))
        return {index: codes.get(number, "General") for index, number in enumerate(ids)}

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """Map each relationship id of the zip member `part` to its kind and its target's path."""
        folder, name = posixpath.split(part)
        return {
            link.attrib["Id"]: (
                posixpath.basename(link.attrib["Type"]),
                posixpath.join(folder, link.attrib["Target"].replace("\\", "/")),
            )
            for link in self._elements(f"{folder}/_rels/{name}.rels", "Relationship")
        }

    def _elements(self, part: str | None, *tags: str) -> Iterator[Element]:
        """Yield a part's elements that have these tags, and then free them.

        Tags lose their namespaces, which are all that sets Strict Open XML's tags apart.
        """
        if part is None:
            return
        with self._open(part) as file:
            parents = []
            for event, element in iterparse(file, ("start", "end")):
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                element.tag = element.tag.rpartition("}")[2]
                if element.tag in tags:
                    yield element
                    parents[-1].remove(element)

    def _open(self, part: str) -> IO[bytes]:
        name = posixpath.normpath(part).lstrip("/")
        return self._archive.open(self._entries.get(name.lower(), name))


def _attribute(element: Element, name: str) -> str:
    """Return the value of an attribute in any namespace."""
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _rich_text(element: Element) -> str:
    """Return a rich-text string's plain text, without its formatting or phonetic guides."""
    runs = [element, *element.findall("r")]
    return _unescaped("".join(run.findtext("t") or "" for run in runs))


def _unescaped(text: str) -> str:
    return unescape(text).replace("\r\n", "\n")
