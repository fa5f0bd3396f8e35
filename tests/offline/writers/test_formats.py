import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from serve_app.offline.writers import formats

END = 50256


def generated(index, tokens, text="x", choice=0, row_id=None):
    return {"index": index, "id": row_id, "choice": choice, "text": text, "token_ids": tokens}


FAILED = {"index": 1, "id": None, "finish_reason": "error", "line": 9, "error": "bad"}
ROWS = [[generated(0, [1, 2, 3], "é\u2028\n")], [FAILED], [generated(2, [4], row_id=7)]]


@pytest.fixture
def write(tmp_path):
    def write(writer, rows=ROWS, task="generate"):
        writer(formats.Finished(rows, task, END, batch_size=2), tmp_path / "out")
        return tmp_path / "out"

    return write


def test_json_lines_hold_one_record_a_line(write):
    lines = write(formats.write_json_lines).read_text(encoding="utf-8").splitlines()
    assert [[json.loads(line)] for line in lines] == ROWS


def test_parquet_keeps_ids_as_numbers_unless_some_are_text(write):
    table = pq.read_table(write(formats.write_parquet)).to_pydict()
    assert (table["id"], table["token_ids"]) == ([None, None, 7], [[1, 2, 3], None, [4]])
    assert (table["line"], table["error"]) == ([None, 9, None], [None, "bad", None])
    mixed = [*ROWS, [generated(3, [], row_id="007")]]
    ids = pq.read_table(write(formats.write_parquet, mixed))["id"]
    assert ids.to_pylist() == [None, None, "7", "007"]


def test_csv_text_is_never_a_formula(write):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", " \n=1", "\tx", "\rx", "'quoted"]
    plain = [" a = b", 'two\n"lines", é']
    rows = [[generated(n, [], text, row_id=text)] for n, text in enumerate(risky + plain)]
    path = write(formats.write_csv, rows)
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    for column in ("text", "id"):
        assert [row[column] for row in table] == ["'" + text for text in risky] + plain
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_token_csv_keeps_a_failed_rows_place(write):
    assert write(formats.write_token_csv).read_text().split() == ["1,2,3", "-1", "4"]


def test_arrays_are_padded_with_the_end_token(write):
    assert np.load(write(formats.write_array)).tolist() == [[1, 2, 3], [-1] * 3, [4, END, END]]


def test_several_choices_add_an_axis(write):
    rows = [[generated(0, [1]), generated(0, [2, 3], choice=1)], [FAILED], [generated(2, [4, 5])]]
    expected = [[[1, END], [2, 3]], [[-1, -1], [-1, -1]], [[4, 5], [-1, -1]]]
    assert np.load(write(formats.write_array, rows)).tolist() == expected


def test_scores_are_an_array_of_perplexities(write):
    rows = [[{"index": 0, "id": None, "perplexity": 2.5}], [FAILED]]
    np.testing.assert_equal(np.load(write(formats.write_array, rows, task="score")), [2.5, np.nan])


def test_predictions_come_a_step_to_a_file(write):
    folder = write(formats.write_predictions)
    steps = {
        path.name: {name: array.tolist() for name, array in np.load(path).items()}
        for path in folder.iterdir()
    }
    assert steps == {
        "prediction_1.npz": {
            "predictions": [[1, 2, 3], [-1, -1, -1]],
            "index": [0, 1],
            "global_step": 1,
        },
        "prediction_2.npz": {"predictions": [[4, END, END]], "index": [2], "global_step": 2},
    }
