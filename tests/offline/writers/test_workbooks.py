"""Results that go back into a workbook."""

import datetime
import zipfile
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import openpyxl
from openpyxl.utils.escape import unescape

from serve_app.offline.writers import formats, workbooks
from tests.support.sheets import write

DAY = datetime.datetime(2024, 2, 1)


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


def test_columns_past_excels_last_go_on_a_further_sheet(tmp_path):
    kept = {f"c{number}": number for number in range(2**14 + 1)}
    rows = [[{"index": 0, "id": None, "text": "Hi"} | kept]]
    workbooks.write_workbook(formats.Finished(rows, "generate", 0, 1), tmp_path / "out.xlsx")
    with closing(openpyxl.load_workbook(tmp_path / "out.xlsx", read_only=True)) as book:
        assert book.sheetnames == ["results", "results (part 2)"]
        first, second = (dict(zip_longest(*sheet.values)) for sheet in book)
    assert len(first) == 2**14 and (first | second).items() >= rows[0][0].items()
