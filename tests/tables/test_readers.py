import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import SettingsError
from serve_app.tables import text_files
from serve_app.tables.rows import InputError

PROMPTS = ["007", " café, «oui»; 日本 ", 'two\n\nlines, "quoted"', "null", "=1+1"]


def prompts(rows):
    return [row.error or row.prompt for row in rows]


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


RECORDS = [{"id": f"0{n}", "prompt": prompt} for n, prompt in enumerate(PROMPTS)]
CELLS = [["id", "prompt"], *(list(record.values()) for record in RECORDS)]
CLEAN = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "a.csv": table(CELLS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n  \n\n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(read, name, saved):
    rows = read(name.upper(), SAVED[saved](CLEAN[name]))
    assert [{"id": row.id, "prompt": row.prompt} for row in rows] == RECORDS


@pytest.mark.parametrize(
    "content",
    [
        table(CELLS, delimiter=";"),
        table(CELLS, delimiter="\t"),
        table(CELLS, quoting=csv.QUOTE_ALL),
        "sep=;\n" + table(CELLS, delimiter=";"),
        table([["ID ", "PROMPT"], *CELLS[1:]]),
        table([["Prompts for May, v2", ""], ["", ""], *CELLS]),
        table([["Prompt"], *CELLS]),
        table([*CELLS[:2], [], ["", ""], *CELLS[2:], ["", ""]]),
        table([[*row, ""] for row in CELLS]),
        table([["remarks", *row[::-1]] for row in CELLS]),
        "".join(", ".join('"' + c.replace('"', '""') + '"' for c in r) + "\n" for r in CELLS),
    ],
)
def test_csv_layouts(read, content):
    assert [{"id": row.id, "prompt": row.prompt} for row in read("a.csv", content)] == RECORDS


@settings(max_examples=60)
@given(
    texts=st.lists(st.text('ab ,;"\t\n|#=0é', min_size=1).filter(str.strip), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    with_id=st.booleans(),
)
def test_any_prompt_survives_csv(read, texts, delimiter, with_id):
    rows = [[text, "id"][: 1 + with_id] for text in ["prompt", *texts]]
    assert prompts(read("a.csv", table(rows, delimiter=delimiter))) == texts


def test_a_single_column_needs_no_quotes_around_commas(read):
    rows = read("a.csv", 'text\nWell, yes; no\nHe said "hi"\n12,13\n')
    assert prompts(rows) == ["Well, yes; no", 'He said "hi"', "12,13"]


def test_bad_csv_rows_keep_their_line_and_spare_the_rest(read):
    rows = read("a.csv", 'id,prompt\n1,"a\nb"\n2,yes, no\n3,"x" y\n4,\n5,fine\n')
    assert [row.line for row in rows] == [2, 4, 5, 6, 7]
    assert (rows[0].prompt, rows[4].prompt, rows[3].id) == ("a\nb", "fine", "4")
    for row, cause in zip(rows[1:4], ["3 fields", "stray quote", "missing"], strict=True):
        assert cause in row.error


def test_csv_options_take_their_types(read):
    content = table(
        [
            ["Prompt", "Max Tokens", "temperature", "stop", "ignore_eos", "soft_prompt"],
            ["a", "5.0", "0,7", ", ", "TRUE", "1"],
            ["b", "", " ", '["x", "y"]', "", "poems"],
        ],
        delimiter=";",
    )
    rows = read("a.csv", content, option_column=["temperature", "stop"])
    first, second = (row.options for row in rows)
    assert first == {
        "max_tokens": 5,
        "temperature": 0.7,
        "stop": (", ",),
        "ignore_eos": True,
        "soft_prompt": 1,
    }
    assert second == {"stop": ("x", "y"), "soft_prompt": "poems"}


@pytest.mark.parametrize(
    "content",
    [
        "464,3290,318\n15,16\n",
        "464; 3290; 318\r\n\r\n15; 16;\r\n;;\r\n",
        '"464","3290","318"\n"15","16",""\n',
        "# ids\n4.64e+02 3.290e+03 3.18e+02\n15.0 16.0\n",
        'token_ids,id\n"[464, 3290, 318]",a\n15 16,b\n',
    ],
)
def test_token_ids_in_csv(read, content):
    assert prompts(read("a.csv", content)) == [[464, 3290, 318], [15, 16]]


def test_a_gap_a_word_or_grouped_digits_among_token_ids_are_a_bad_row(read):
    bad = ["1,,2", "1,x", "1,2.5", ",1", "#N/A,1", '1,"3,290"', "1;3,290", "1;3 290", "1;3.000"]
    rows = read("a.csv", "\n".join(["1,2", *bad, "3,4"]))
    assert [row.line for row in rows if row.error] == list(range(2, 11))


def test_json_lists_of_each_kind(read):
    items = ["a", {"text": "b"}, ["c", 128, 64], [5, 6, 7], {"input_ids": [8.0]}, 9, ["d", "e"]]
    rows = read("a.json", "[\n" + ",\n".join(map(json.dumps, items)) + "\n]")
    assert prompts(rows[:5]) == ["a", "b", "c", [5, 6, 7], [8]]
    assert [row.line for row in rows if row.error] == [7, 8]


def test_json_and_json_lines_under_each_others_names(read):
    assert prompts(read("a.json", CLEAN["a.jsonl"])) == PROMPTS
    assert prompts(read("a.jsonl", CLEAN["a.json"])) == PROMPTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt": 7}', "must be text or a list of token ids"),
        (b'{"prompt": null}', "is missing"),
        (b'{"prompt": [1, true]}', "True is not a token id"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (b'{"prompt": "a", "PROMPT": "b"}', "given twice"),
        (b'{"prompt": "a", "text": "b"}', "choose with --prompt-field"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature: must be a finite number"),
        (b'{"prompt": "a", "max_tokens": "many"}', "max_tokens: must be a whole number"),
        (b'{"prompt": "a", "id": {}}', "id: must be text or a number"),
        (b'{"prompt": "caf\xe9"}', "--encoding cp1252"),
        (b'{"prompt": "\\ud800"}', "not valid Unicode"),
    ],
)
def test_a_bad_json_line_is_one_bad_row(read, line, cause):
    before, bad, after = read("a.jsonl", b'"a"\n\n' + line + b'\n{"prompt": ""}\n')
    assert (before.prompt, bad.line, after.error) == ("a", 3, None)
    assert cause in bad.error


def test_a_named_encoding_and_prompt_field(read):
    content = "Question;text\ncafé;x\n".encode("cp1252")
    assert prompts(read("a.csv", content, encoding="cp1252", prompt_field="question")) == ["café"]


def test_unknown_fields_are_named_once(read):
    read("a.jsonl", '{"prompt": "a", "temprature": 0}\n' * 3)
    assert read.notes == ["Ignoring the field 'temprature'."]


def test_other_servers_fields_are_honoured_or_refused(read):
    rows = [
        {"guided_choice": ["a", "b"], "max_new_tokens": 5},
        {"stop_sequences": ["007"], "do_sample": False, "guided_regex": "[1]"},
        {"dry_multiplier": 0, "use_beam_search": False},
        {"dry_multiplier": 0.8},
        {"adapter": "mine"},
    ]
    names = sorted({name for row in rows for name in row})
    cells = [[row.get(name, "") for name in names] for row in rows]
    written = [[json.dumps(c) if isinstance(c, list) else c for c in row] for row in cells]
    for name, content in {
        "a.jsonl": "".join(json.dumps({"prompt": "p"} | row) + "\n" for row in rows),
        "a.csv": table([["prompt", *names], *(["p", *row] for row in written)]),
    }.items():
        first, second, neutral, refused, tuned = read(name, content)
        assert first.options["max_tokens"] == 5
        assert list(first.options["structured_outputs"]["choice"]) == ["a", "b"]
        assert second.options == {
            "stop": ("007",),
            "temperature": 0,
            "structured_outputs": {"regex": "[1]"},
        }
        assert (neutral.options, neutral.error) == ({}, None)
        assert "--keep dry_multiplier" in refused.error and "needs --adapters" in tuned.error
        assert not read(name, keep=["dry_multiplier"])[3].error
    assert not read.notes


def test_text_files(read):
    content = " one \r\n\r\ntwo\u2028\x0c2\r\n"
    assert prompts(read("a.txt", content)) == [" one \n\ntwo\u2028\x0c2\n"]
    assert "ends with a line break" in read.notes[-1]
    rows = read("a.txt", content, lines=True)
    assert [(row.line, row.prompt) for row in rows] == [(1, " one "), (3, "two\u2028\x0c2")]


def test_parquet(read, tmp_path):
    columns = {
        "ID": [1, 2, 3],
        "Text": ["007", None, None],
        "token_ids": [None, [4, 5], None],
        "max_tokens": [3.0, float("nan"), None],
        "logit_bias": pa.array([[(7, 1.5)], None, None], pa.map_(pa.int32(), pa.float32())),
        "notes": [b"\xff"] * 3,
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    first, second, third = read("a.parquet")
    assert (first.id, first.prompt) == (1, "007")
    assert first.options == {"max_tokens": 3, "logit_bias": {7: 1.5}}
    assert (second.prompt, second.options) == ([4, 5], {})
    assert (third.line, third.id) == (3, 3) and "is missing" in third.error


@pytest.mark.parametrize("dtype", ["uint16", ">i8", "float64"])
def test_arrays(read, tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.asfortranarray(np.array([[1, 2], [3, 50256]], dtype)))
    assert prompts(read("a.npy")) == [[1, 2], [3, 50256]]
    np.save(tmp_path / "a.npy", np.array([1, 2], dtype))
    assert prompts(read("a.npy")) == [[1, 2]]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\nwhy,so\n", "line 1: 'question,answer' is neither"),
        ("a.csv", "007\n42\n", "line 1: '007' is neither"),
        ("a.csv", "7\n42\n", "could be text or a token id"),
        ("a.csv", "prompt,Prompt\na,b\n", "given twice"),
        ("a.csv", 'prompt\n"open\nnext\n', "lines 2 to 3: a quote is not closed"),
        ("a.csv", "id,prompt\n", "has no prompts"),
        ("a.csv", "```csv\nprompt\na\n```", "Markdown code fence"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.jsonl", gzip.compress(b"{}"), "gzip"),
        ("a.json", '[\n"a"\n"b"]', "line 3: not valid JSON"),
        ("a.json", '["a"]\n["b"]', "Extra data"),
        ("a.json", '["a",', "not valid JSON"),
        ("a.json", "", "has no prompts"),
        ("a.txt", "", "has no prompts"),
        ("a.parquet", "prompt", "cannot be read as Parquet"),
        ("a.npy", "", "not a whole .npy"),
        ("a.npy", npy(np.ones((9, 9), int))[:-8], "not a whole .npy"),
        ("a.npy", npy(np.array([[1], None], object)), "not a whole .npy"),
        ("a.npy", npy(np.ones((1, 1, 1), int)), r"shape \(1, 1, 1\)"),
        ("a.xls", "", "must end in one of"),
        ("a.csv", None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


def test_an_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(InputError, match="line 2: the limit is 10 characters"):
        read("a.txt", "short\n" + "x" * 11, lines=True)


def test_steps_limit_the_rows(read):
    assert prompts(read("a.txt", "a\nb\nc\nd\ne", lines=True, steps=2, batch_size=2)) == [*"abcd"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello", "List name, text, id", "Bye"],
        ["List name, text, id", "Bye"],
        ["text, id"],
        ["prompt", "a"],
    ],
)
def test_a_first_line_that_is_a_header_is_the_header(read, lines):
    assert prompts(read("a.csv", "\n".join(["prompt", *lines]))) == lines


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "lines",
    [
        ["question,type", "What is 2+2?,math", "Describe a cat,text", "Name a colour,other"],
        ["question,type", "Describe a cat,text", "Name a colour,other"],
        ["question,type", "What is 2+2?,math", "Describe a cat,Prompt"],
        ["question,type", "", "What is 2+2?,math", "", "Describe a cat,text", ""],
        ["question,type,checked", "Describe a cat,text,n", "Name a colour,other,y"],
        ["question,type,note", "What is 2+2?,math", "Describe a cat,text", "Why?,other,hard"],
        ["question,type", "What is 2+2?,math", "text,", "Name a colour,other"],
        ["question,type", "What is 2+2?,math", "text", "Name a colour,other"],
        ["question,type", '"Translate this', "", "text", 'to French",task'],
        ["question", "What is 2+2?", "Why?", "text", "Name a colour"],
    ],
)
def test_a_row_that_holds_a_field_name_is_not_the_header(read, lines, separator):
    content = "\n".join(lines).replace(",", separator)
    columns = ", ".join(map(repr, lines[0].split(",")))
    with pytest.raises(InputError, match=f"no prompt column. Line 1 names {columns}: choose one"):
        read("a.csv", content)
    _, *rows = filter(None, csv.reader(io.StringIO(content), delimiter=separator))
    assert prompts(read("a.csv", prompt_field="question")) == [row[0] for row in rows]


def test_the_columns_listed_are_those_under_a_title(read):
    with pytest.raises(InputError, match="Line 3 names 'question', 'type'"):
        read("a.csv", "Quiz\n\nquestion,type\nDescribe a cat,text\n")


@pytest.mark.parametrize(
    "content",
    [
        "My prompts\nprompt\na\n",
        "My prompts\nof May, 2024\nprompt\na\n",
        "One\nTwo\nThree\n\nprompt\na\n",
        'For 12" records\nprompt,notes\na,b\n',
        "Exported by,Ann\nid,prompt\n1,a\n",
        "Exported by,Ann\nOn,Monday\n\nname,prompt,notes\nx,a,y\n",
    ],
)
def test_a_title_is_not_taken_for_a_table(read, content):
    assert prompts(read("a.csv", content)) == ["a"]


def test_unmarked_utf_16_that_starts_outside_latin_1_needs_its_encoding_named(read):
    content = "“Quoted” text".encode("utf-16-le")
    assert "--encoding" in read("a.txt", content)[0].error
    assert prompts(read("a.txt", content, encoding="utf-16-le")) == ["“Quoted” text"]


def test_a_byte_order_mark_outranks_a_named_encoding(read):
    assert prompts(read("a.txt", "café".encode("utf-16"), encoding="cp1252")) == ["café"]


def test_a_tsv_whose_quotes_could_be_text_is_refused(read):
    with pytest.raises(InputError, match="lines 2 to 4: these could be one row"):
        read("a.tsv", 'prompt\tid\n"Run, she said\t1\nplain\t2\nsize 5"\t3\n')
    rows = [["prompt", "id"], ['two\nlines, "quoted"', "1"]]
    assert prompts(read("b.tsv", table(rows, delimiter="\t"))) == [rows[1][0]]


def test_separators_in_whole_numbers_and_lists_of_ids_are_not_guessed(read):
    header = ["prompt", "max_tokens", "stop_token_ids", "temperature"]
    cells = [["a", "12.0", "198,50256", "1.000"], ["b", "1.000", "", ""], ["c", "", "50,256", ""]]
    clear, *ambiguous = read("a.csv", table([header, *cells]), option_column="temperature")
    assert clear.options == {"max_tokens": 12, "stop_token_ids": (198, 50256), "temperature": 1}
    assert "max_tokens: '1.000' is ambiguous" in ambiguous[0].error
    assert "stop_token_ids: '50,256' is ambiguous" in ambiguous[1].error


def save(frame, path, **how):
    if path.suffix == ".xlsx":
        frame.to_excel(path, **{"index": False} | how)
    else:
        frame.to_csv(path, **{"index": False, "sep": "\t" if path.suffix == ".tsv" else ","} | how)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_column_named_with_an_ordinary_word_is_not_guessed(read, tmp_path, name):
    weather = {"prompt": ["Oslo"], "Temperature": [18], "n": [3], "max_tokens": [5]}
    save(pd.DataFrame(weather), tmp_path / name)
    advice = (
        "--option-column temperature --option-column n.*--data-column temperature --data-column n"
    )
    for flags in ({}, {"keep_all": True}):
        with pytest.raises(InputError, match=f"columns 'Temperature', 'n' could .*{advice}$"):
            read(name, **flags)
    with pytest.raises(InputError, match="the column 'n' could"):
        read(name, option_column="temperature")
    for flags, options, kept in [
        ({"data_column": ["temperature", "N"]}, {}, []),
        ({"data_column": "temperature", "option_column": "n"}, {"n": 3}, []),
        ({"option_column": ["Temperature", "n"]}, {"temperature": 18, "n": 3}, []),
        ({"keep": ["temperature", "n"]}, {}, ["Temperature", "n"]),
        ({"data_column": ["temperature", "n"], "keep_all": True}, {}, list(weather)),
        ({"template": "{prompt} {temperature} {n}"}, {}, []),
        ({"prompt_field": "n", "keep": "temperature"}, {}, ["Temperature"]),
    ]:
        (row,) = read(name, **flags)
        assert (row.options, list(row.kept), row.error) == (options | {"max_tokens": 5}, kept, None)
    assert read(name, embed=True)[0].options == {}


def test_a_context_column_is_ambiguous_only_where_it_would_be_read(read):
    assert read("a.csv", "text,context\nHi,work\n")[0].context == ""
    with pytest.raises(InputError, match="--option-column context"):
        read("a.csv", score=True)
    assert read("a.csv", score=True, option_column="context")[0].context == "work"
    assert read("a.csv", score=True, data_column="context")[0].context == ""


def test_a_json_field_is_an_option_unless_it_is_named_as_data(read):
    assert read("a.jsonl", '{"prompt": "a", "n": 3}')[0].options == {"n": 3}
    assert read("a.jsonl", data_column="n")[0].options == {}


def test_a_mistake_in_naming_a_columns_meaning_is_refused(read):
    with pytest.raises(InputError, match="has no column 'm'"):
        read("a.csv", "prompt,n\na,3\n", data_column=["m", "n"])
    with pytest.raises(SettingsError, match="'m' is no option"):
        read("a.csv", option_column="m")
    with pytest.raises(SettingsError, match="'n' is also named as data"):
        read("a.csv", option_column="n", keep="n")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    ("rows", "found"),
    [
        ([["Prompt"], ["Prompt", "Notes"], ["a", "b"]], ["a"]),
        ([["One"], ["Two"], ["Three"], ["Four"], ["Notes", "Prompt"], ["b", "a"]], ["a"]),
        ([["Exported by", "Ann"], ["id", "Prompt"], ["1", "a"]], ["a"]),
        ([["Two\nlines", "Max\ntokens", "Prompt"], ["b", "1", "a"]], ["a"]),
        ([["Review", "Kind"], ["Fine", "text"], ["Bad", "code"]], None),
        ([["Review"], ["Fine"], ["Bad"], ["text"], ["Good", "!"]], None),
    ],
)
def test_a_sheet_and_its_csv_have_the_same_header(read, tmp_path, name, rows, found):
    save(pd.DataFrame(map(pd.Series, rows)), tmp_path / name, header=False)
    if found:
        assert prompts(read(name)) == found
    else:
        with pytest.raises(InputError, match=r"no prompt column. \w+ 1 names 'Review'"):
            read(name)
