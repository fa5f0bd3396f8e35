"""Writes workbooks with XlsxWriter."""

import xlsxwriter


def write(path, **sheets):
    """A cell may be a value, or a value and its number format."""
    with xlsxwriter.Workbook(
        path, {"strings_to_formulas": False, "strings_to_urls": False}
    ) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for y, row in enumerate(rows):
                for x, cell in enumerate(row):
                    value, form = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(y, x, value, book.add_format({"num_format": form}))
    return str(path)
