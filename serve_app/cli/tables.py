"""Formats plain tables for a terminal. A cell may hold untrusted text."""

from collections.abc import Sequence

from rich.cells import cell_len


def printable(text: object) -> str:
    """Return the text with control characters escaped, so that a terminal does not obey them."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align rows in columns, under the first row as a header. Empty columns are left out."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True)]
    padded = [_padded(column) for column in columns if any(column[1:])]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _padded(column: list[str]) -> list[str]:
    width = max(map(cell_len, column))
    return [cell + " " * (width - cell_len(cell)) for cell in column]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
