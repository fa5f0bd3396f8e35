"""Workbooks that XlsxWriter writes, and the results that go back into one."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from openpyxl.utils.escape import unescape

from serve_app.offline.job import reading_job
from serve_app.offline.readers.inputs import read_rows
from serve_app.offline.readers.rows import InputError
from serve_app.offline.writers import workbooks

DAY = datetime.datetime(2024, 2, 1)
TABLE = [["id", "Prompt", "Max tokens"], [7, "007", 3], ["b", 12.5, None], [None, "a\r\nb", 4]]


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


def read(path, **flags):
    return list(read_rows(reading_job(str(path), flags), lambda _: None))


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": TABLE},
        {"Data": [["Prompt"], [], *TABLE]},
        {
            "Data": [
                ["Tickets of May"],
                ["Exported on", (DAY, "d/m/yy")],
                *TABLE[:2],
                [],
                *TABLE[2:],
            ]
        },
        {"Data": [[None, *row, None] for row in TABLE] + [[(None, "0%")]] * 3},
        {"Notes": [["About this file"]], "Empty": [], "Data": TABLE},
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(tmp_path, sheets):
    rows = read(write(tmp_path / "in.xlsx", **sheets))
    assert [(row.id, row.prompt, row.options, row.error) for row in rows] == [
        ("7", "007", {"max_tokens": 3}, None),
        ("b", "12.5", {}, None),
        (None, "a\nb", {"max_tokens": 4}, None),
    ]


def test_what_is_ambiguous_or_no_workbook_is_refused(tmp_path):
    path = write(tmp_path / "in.xlsx", May=TABLE, June=TABLE[:2])
    assert len(read(path, sheet="June")) == 1
    data = write(
        tmp_path / "data.xlsx", One=[["Review", "Kind"], ["Fine", "text"], ["Bad", "code"]]
    )
    (tmp_path / "csv.xlsx").write_text("prompt\nHi\n")
    for source, flags, words in [
        (path, {}, "prompts in the sheets 'May', 'June'; choose one with --sheet"),
        (path, {"sheet": "July"}, "has no sheet 'July'. It has 'May', 'June'"),
        (data, {}, r"no prompt column. It has \['Review', 'Kind'\]"),
        (write(tmp_path / "empty.xlsx", One=[]), {}, "has no prompts"),
        (tmp_path / "csv.xlsx", {}, "cannot be read as a workbook"),
    ]:
        with pytest.raises(InputError, match=words):
            read(source, **flags)


def test_a_formula_is_its_saved_value_and_an_error_or_a_lack_of_one_is_a_bad_row(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "saved.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "prompt")
        sheet.write_formula(1, 0, '="a"&"b"', None, "ab")
        sheet.write_formula(2, 0, "=NA()", None, "#N/A")
    good, bad = read(tmp_path / "saved.xlsx")
    assert (good.prompt, bad.line, bad.error) == ("ab", 3, "prompt: holds the error #N/A")
    book = openpyxl.Workbook()
    for row in (["prompt"], ['="a"&"b"']):
        book.active.append(row)
    book.save(tmp_path / "unsaved.xlsx")
    assert "formula with no saved value" in read(tmp_path / "unsaved.xlsx")[0].error


def test_the_other_columns_come_back_as_they_were_and_text_stays_text(batch):
    notes = ["=1+1", "#N/A", "bell\a", " 007 "]
    header = ["Review", "When", "Share", "Zip", "Paid", "Note"]
    rows = [["It is fine", (DAY, "d/m/yy"), (0.25, "0%"), (501, "00000"), True, n] for n in notes]
    rows[1].append("no header")
    write("in.xlsx", Reviews=[header, *rows])
    job = {"input": "in.xlsx", "template": "{Review} on {When}:", "choice": ["=yes", "no"]}
    assert batch(output="out.xlsx", **job) == batch(keep_all=True, **job) == 0
    names, *written = openpyxl.load_workbook("out.xlsx").active
    names = [cell.value for cell in names]
    assert names[:7] == [*header, "column_7"] and "probability_=yes" in names
    for cells, note, record in zip(written, notes, batch.records(), strict=True):
        assert [cell.value for cell in cells[:5]] == ["It is fine", DAY, 0.25, 501, True]
        assert [cell.number_format for cell in cells[1:4]] == ["d/m/yy", "0%", "00000"]
        assert (unescape(cells[5].value), cells[5].data_type) == (note, "s")
        assert cells[names.index("text")].value == record["text"]
        assert (record["When"], record["Share"], record["Note"]) == ("2024-02-01", 0.25, note)
    assert written[1][6].value == "no header"
    assert b"<f>" not in zipfile.ZipFile("out.xlsx").read("xl/worksheets/sheet1.xml")


def test_nothing_is_cut_off_at_excels_limits(batch, monkeypatch):
    monkeypatch.setattr(workbooks, "SHEET_ROWS", 2)
    long = "😀" * 20000
    rows = [{"prompt": "Hi", "essay": essay, "big": 2**60} for essay in ("a", long, "c")]
    batch(rows, output="out.xlsx", max_tokens=1)
    first, second = (list(sheet.values) for sheet in openpyxl.load_workbook("out.xlsx"))
    assert first[0][:4] == second[0][:4] == ("prompt", "essay", "essay (part 2)", "big")
    assert ["".join(filter(None, row[1:3])) for row in first[1:] + second[1:]] == ["a", long, "c"]
    assert first[1][3] == str(2**60) and not Path("out.xlsx.partial").exists()
