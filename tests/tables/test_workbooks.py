"""Workbooks that XlsxWriter, openpyxl and pandas write."""

import datetime
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from serve_app.tables.rows import InputError
from tests.support.sheets import write

DAY = datetime.datetime(2024, 2, 1)
TABLE = [["id", "Prompt", "Max tokens"], [7, "007", 3], ["b", 12.5, None], [None, "a\r\nb", 4]]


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
def test_a_table_reads_the_same_however_it_is_laid_out(read, tmp_path, sheets):
    rows = read(write(tmp_path / "in.xlsx", **sheets))
    assert [(row.id, row.prompt, row.options, row.error) for row in rows] == [
        ("7", "007", {"max_tokens": 3}, None),
        ("b", "12.5", {}, None),
        (None, "a\nb", {"max_tokens": 4}, None),
    ]


def test_what_is_ambiguous_or_no_workbook_is_refused(read, tmp_path):
    path = write(tmp_path / "in.xlsx", May=TABLE, June=TABLE[:2])
    assert len(read(path, sheet="June")) == 1
    data = write(
        tmp_path / "data.xlsx", One=[["Review", "Kind"], ["Fine", "text"], ["Bad", "code"]]
    )
    (tmp_path / "csv.xlsx").write_text("prompt\nHi\n")
    for source, flags, words in [
        (path, {}, "prompts in the sheets 'May', 'June'; choose one with --sheet"),
        (path, {"sheet": "July"}, "has no sheet 'July'. It has 'May', 'June'"),
        (data, {}, "no prompt column. Row 1 names 'Review', 'Kind'"),
        (write(tmp_path / "empty.xlsx", One=[]), {}, "has no prompts"),
        (tmp_path / "csv.xlsx", {}, "cannot be read as a workbook"),
    ]:
        with pytest.raises(InputError, match=words):
            read(source, **flags)


def test_a_formula_is_its_saved_value_and_an_error_or_a_lack_of_one_is_a_bad_row(read, tmp_path):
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


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_a_formula_that_pandas_wrote_has_no_value(read, tmp_path, engine):
    frame = pd.DataFrame({"thing": ["a cat", "nil"], "prompt": ['="Describe "&A2', 0]})
    frame.to_excel(tmp_path / "in.xlsx", index=False, engine=engine)
    formula, zero = read("in.xlsx")
    assert "prompt: is a formula with no saved value" in formula.error
    assert (zero.prompt, zero.error) == ("0", None)
    assert not read("in.xlsx", prompt_field="thing", data_column="prompt")[0].error


def rewrite(path, changes, rename=str):
    """Replaces text in each part of a workbook."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in changes.items():
        assert any(old in text for text in parts.values())
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(rename(name), text)


def test_zero_is_a_result_only_in_a_workbook_that_was_calculated(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", "=1-1"])
        sheet.write_array_formula("A3:A4", "{=B1:B2*1}")
        sheet.write("A5", 0)
    assert [bool(row.error) for row in read("in.xlsx")] == [True, True, True, False]
    rewrite(tmp_path / "in.xlsx", {' fullCalcOnLoad="1"': ""})  # As Excel saves it.
    assert [row.prompt for row in read("in.xlsx")] == ["0"] * 4


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_a_merged_cell_belongs_to_each_of_its_rows(read, tmp_path, engine):
    cells = {"Shop": ["A", "A", "A", "B"], "Day": [1, 2, 3, 1], "Review": list("wxyz")}
    pd.DataFrame(cells).set_index(["Shop", "Day"]).to_excel(tmp_path / "in.xlsx", engine=engine)
    rows = read("in.xlsx", template="{Shop}: {Review}", keep="Shop")
    assert [row.prompt for row in rows] == ["A: w", "A: x", "A: y", "B: z"]
    assert [row.kept["Shop"] for row in rows] == cells["Shop"]


def test_merged_titles_headers_and_tall_rows(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for area, text in {
            "A1:C1": "Tickets",
            "A2:A3": "id",
            "B2:B3": "Prompt",
            "A4:A5": "tall",
            "B4:B5": "Hi",
            "A6:C6": "A heading",
        }.items():
            sheet.merge_range(area, text)
        sheet.write_column("C2", ["Options", "Max tokens", 3])
    tall, heading = read("in.xlsx")
    assert (tall.line, tall.id, tall.prompt, tall.options) == (4, "tall", "Hi", {"max_tokens": 3})
    assert heading.error == "Prompt: is merged with the cell to its left; unmerge them"


@pytest.mark.parametrize("inline", [False, True])
def test_text_is_unescaped_once(read, tmp_path, inline):
    texts = ["First_x0020_Name", "_x005F_", "tx005F_1", "bell\a", " <a> & é "]
    with xlsxwriter.Workbook(tmp_path / "in.xlsx", {"constant_memory": inline}) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", *texts])
        sheet.write_rich_string(6, 0, "in ", book.add_format({"bold": True}), "bold")
    assert [row.prompt for row in read("in.xlsx")] == [*texts, "in bold"]


SHOWN = [
    (0.15, "0%", "15%"),
    (-0.12345, "0.00%", "-12.35%"),
    (-0.001, "0%", "0%"),
    (2134, "00000", "02134"),
    (21340001, "00000-0000", "02134-0001"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (1234567, "[<=9999999]###-####;(###) ###-####", "123-4567"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "($1,234.50)"),
    (0.5, "#,##0.00\\ [$€-407]", "0.50 €"),
    (2500000, '0.0,,"M"', "2.5M"),
    (12.5, 'General" kg"', "12.5 kg"),
    (7, '"No. "000', "No. 007"),
    (0, '"Yes";"Yes";"No"', "No"),
]
"""LibreOffice shows the same."""
PLAIN = [
    (3.14159, "0.00", "3.14159"),
    (-1234567, "#,##0;(#,##0)", "-1234567"),
    (1234567890123, "0.00E+00", "1234567890123"),
    (0.75, "# ?/?", "0.75"),
    (12, "@", "12"),
    (DAY, "d/m/yy", "2024-02-01"),
    (datetime.time(13, 30), "h:mm AM/PM", "13:30:00"),
    (True, "General", "True"),
]


def test_a_number_has_the_symbols_and_zeros_that_its_cell_shows(read, tmp_path):
    cases = SHOWN + PLAIN
    write(tmp_path / "in.xlsx", Data=[["prompt", "id"], *([case[:2]] * 2 for case in cases)])
    assert [(row.prompt, row.id) for row in read("in.xlsx")] == [(case[2],) * 2 for case in cases]


def test_options_and_kept_quantities_are_numbers_but_a_code_keeps_its_zeros(read, tmp_path):
    cells = ["a", (0.9, "0%"), (0.15, "0%"), (2134, "00000"), (90210, "00000")]
    write(tmp_path / "in.xlsx", Data=[["prompt", "top_p", "Share", "From", "To"], cells])
    (row,) = read("in.xlsx", keep=["Share", "From", "To"])
    assert row.options == {"top_p": 0.9}
    assert row.kept == {"Share": 0.15, "From": "02134", "To": "90210"}


def test_dates_of_1904_and_of_east_asian_formats(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx", {"date_1904": True}) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "prompt")
        for row, built_in in enumerate([14, 31], 1):
            sheet.write(row, 0, DAY, book.add_format({"num_format": built_in}))
    assert [row.prompt for row in read("in.xlsx")] == ["2024-02-01"] * 2


STRICT = {
    "schemas.openxmlformats.org/spreadsheetml/2006": "purl.oclc.org/ooxml/spreadsheetml",
    "schemas.openxmlformats.org/officeDocument/2006": "purl.oclc.org/ooxml/officeDocument",
}


@pytest.mark.parametrize(
    ("changes", "rename"),
    [(STRICT, str), ({}, str.upper), ({}, lambda name: name.replace("/", "\\"))],
    ids=["strict", "upper case", "backslashes"],
)
def test_other_forms_of_the_archive(read, tmp_path, changes, rename):
    book = openpyxl.Workbook(iso_dates=True)  # Strict Open XML writes its dates in this way.
    for row in (["prompt", "id"], ["Hi", DAY]):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    rewrite(tmp_path / "in.xlsx", changes, rename)
    assert [(row.prompt, row.id) for row in read("in.xlsx")] == [("Hi", "2024-02-01")]


def test_formatted_empty_rows_take_no_memory(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", "Hi"])
        bold = book.add_format({"bold": True})
        for row in range(2, 5000):
            sheet.set_row(row, 20, bold)
    read(write(tmp_path / "imports.xlsx", Data=TABLE))
    tracemalloc.start()
    try:
        assert len(read("in.xlsx")) == 1
        assert tracemalloc.get_traced_memory()[1] < 700_000
    finally:
        tracemalloc.stop()
