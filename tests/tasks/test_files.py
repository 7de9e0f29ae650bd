"""Files as people save them: the right value, or a message that names the place."""

import csv
import datetime
import gzip
import io
import json
import re
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from rlvr_lab import InputError, Task, load_tasks
from rlvr_lab.tasks import tables as limits

ANSWERS = ["007", "1/2", "1,000", "1.10", "NA", "null", "12345678901234567890123", 'é; "x"']
ROWS = [{"question": f'Line {n}, "one";\nline\ttwo', "answer": a} for n, a in enumerate(ANSWERS)]
TASKS = [Task(str(n), row["question"], row["answer"]) for n, row in enumerate(ROWS, 1)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def delimited(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, ROWS)])
    return text.getvalue()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_tasks(name, **options)

    return load


SAVED = {
    "plain.jsonl": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "unicode.csv": delimited("\t").encode("utf-16"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "plain.csv": delimited(),
    "UPPER.CSV": delimited(header=(" Question", "ANSWER ")),
    "semicolons.csv": "\ufeff" + delimited(";").replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + delimited(";"),
    "title.csv": "Quiz, week 3\n,\n\n" + delimited() + ",\n\n",
    "trailing.csv": delimited(header=("question", "answer", "")),
    "joined.csv": delimited() + "question,answer\n",
    "tabs.tsv": delimited("\t"),
    "tabs.csv": delimited("\t"),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_tasks(load, name):
    assert load(name, SAVED[name]) == TASKS


def test_json_numbers_keep_their_spelling_in_answers_and_their_type_elsewhere(load):
    numbers = ["1.10", "1e3", "9" * 5000, "0.1234567890123456789012"]
    tasks = load("t.jsonl", "\n".join(f'{{"prompt": "q", "answer": {n}, "x": [0.50, 2]}}' for n in numbers))
    assert [task.answer for task in tasks] == numbers
    assert json.dumps(tasks[0].meta) == '{"x": [0.5, 2]}'


def test_parquet_float32(load):
    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": pd.array([0.1, 3], dtype="float32")})
    assert [task.answer for task in load("t.parquet", frame.to_parquet())] == ["0.1", "3"]


def test_csv_details(load):
    assert load("a.csv", 'prompt, answer\nq, "1,000"\n') == [Task("1", "q", "1,000")]
    assert load("b.csv", "answer,prompt\n1,  indented\n")[0].prompt == "  indented"
    assert load("c.csv", "prompt,answer,note\nq,1\n") == [Task("1", "q", "1")]
    assert len(load("d.csv", "prompt\n" + "x" * 200_000)[0].prompt) == 200_000
    chat = load("e.csv", 'prompt\n"[{""role"": ""user"", ""content"": ""q""}]"')
    assert chat[0].prompt == [{"role": "user", "content": "q"}]


REFUSED = {
    "blank.csv": ('prompt,answer\n"a\nb\nc",1\n\nq,\n', "blank.csv, line 6 has no answer"),
    "wide.csv": ('prompt,answer\n"a\nb",1\nq,1,000\n', "wide.csv, line 4 has more cells than the header's 2"),
    "quote.csv": ('prompt,answer\nq,1\n"open,2\nr,3\n', "quote.csv, line 3 has a stray or unclosed quote"),
    "twice.csv": ("prompt,answer,answer\nq,1,2\n", "line 1 has two columns named 'answer'"),
    "ids.csv": ("id,prompt,answer\na,q,1\na,r,2\n", "line 3 repeats the id 'a' of line 2"),
    "comma.csv": ("prompt;answer\nq;3,5\n", "line 2: the answer is 3,5, which may have a decimal comma"),
    "word.csv": ("input,target\na,1\nproblem,2\nb,3\n", "no prompt column (found: input, target)"),
    "latin.csv": ("prompt,answer\ncafé,1\n".encode("cp1252"), "latin.csv, line 2 is not UTF-8"),
    "sum.csv": (
        "prompt,answer\nq,1\nr,2\nTotal:,3\n",
        "sum.csv, line 4 looks like a spreadsheet's row of totals",
    ),
    "empty.csv": ("", "has no rows"),
    "header.csv": ("prompt,answer\n", "has no rows"),
    "cut.jsonl": (
        '{"prompt": "q", "answer": 1}\n\n{"prompt": "r"\n{}',
        "cut.jsonl, line 3 is not valid JSON",
    ),
    "key.jsonl": ('{"prompt": "q", "answer": 1, "answer": 2}', "line 1 has the key 'answer' twice"),
    "list.json": ('[\n{"prompt": "q",\n"answer": 1},\n{"prompt": "r"}]', "list.json, line 4 has no answer"),
    "open.json": ('[{"prompt": "q", "answer": 1},', "list that does not end"),
    "deep.jsonl": ('{"prompt": "q", "answer": 1, "x": ' + "[" * 60 + "]" * 60 + "}", "more than 50 levels"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000, "more than 50 levels"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "Cannot read cut.jsonl.gz"),
    "text.xlsx": ("prompt,answer", "not a readable workbook"),
    "text.parquet": ("prompt,answer", "not a readable Parquet file"),
    "old.xls": ("", "Save it as .jsonl"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_are_one_line_that_names_the_place(load, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=re.escape(message)) as error:
        load(name, content, needs=("answer",))
    assert "\n" not in str(error.value)


def test_a_near_miss_is_suggested(load):
    load("tasks.csv", delimited())
    with pytest.raises(InputError, match=r"Did you mean tasks\.csv"):
        load_tasks("taks.csv")


def workbook(*sheets, formats=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets, 1):
        sheet = book.create_sheet(f"S{number}")
        for row in rows:
            sheet.append(row)
        for address, style in (formats or {}).items():
            sheet[address].number_format = style
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


BIG = [{"prompt": f"{n} " + "x" * 20_000} for n in range(100)]


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.gz", "t.xlsx", "t.parquet"])
def test_limits_count_unpacked_bytes_and_rows(load, monkeypatch, name):
    content = {
        "t.jsonl": lambda: json.dumps(BIG),
        "t.jsonl.gz": lambda: gzip.compress(json.dumps(BIG).encode()),
        "t.xlsx": lambda: workbook([["prompt"], *([row["prompt"]] for row in BIG)]),
        "t.parquet": lambda: pd.DataFrame(BIG).to_parquet(),
    }[name]()
    assert len(load(name, content)) == 100
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_BYTES", 2**20)
        with pytest.raises(InputError, match="more than the limit of 1 MB"):
            load(name, content)
    monkeypatch.setattr(limits, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="more than the limit of 99 rows"):
        load(name, content)


def parquet(column, **options):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), data, compression="zstd", **options)
    return data.getvalue()


def far_cells():
    book = openpyxl.Workbook()
    for row in range(1, 200):
        book.active.cell(row, 1, "prompt")
        book.active.cell(row, 16_000, "x")
    book.save(data := io.BytesIO())
    return data.getvalue()


POOLS = []  # A pool must outlive whatever it allocated.
LONG = "x" * 2**17
PACKED = {
    "dictionary.parquet": lambda: parquet([LONG] * 256),
    "large.parquet": lambda: parquet(pyarrow.array([LONG] * 256, pyarrow.large_string())),
    "nested.parquet": lambda: parquet([[{"role": "user", "content": LONG}] * 256]),
    "delta.parquet": lambda: parquet(
        [LONG] * 256,
        use_dictionary=False,
        column_encoding={"prompt": "DELTA_BYTE_ARRAY"},
        data_page_size=2**30,
    ),
    "plain.parquet": lambda: parquet([LONG] * 256, use_dictionary=False),
    "runs.parquet": lambda: parquet([[True] * 10**6]),
    "zeros.jsonl.gz": lambda: gzip.compress(b" " * 2**25, 1),
    "lists.jsonl": lambda: '{"prompt": "q", "x": [' + "[]," * 300_000 + "[]]}",
    "cells.csv": lambda: "prompt\n" + "q\n" * 20 + "," * 900_000,
    "rows.csv": lambda: "prompt\n" + "q\n" * 100_000,
    "rows.jsonl": lambda: '{"prompt": 1}\n' * 30_000,
    "rows.json": lambda: json.dumps([{"prompt": 1}] * 30_000),
    "far.xlsx": far_cells,
}


@pytest.mark.parametrize("name", PACKED)
def test_what_is_past_the_limit_is_refused_before_it_is_unpacked(load, monkeypatch, name):
    content = PACKED[name]()
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_ROWS", 20_000)
    usual = pyarrow.default_memory_pool()
    pyarrow.set_memory_pool(pool := pyarrow.proxy_memory_pool(usual))
    POOLS.append(pool)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more than the limit"):
            load(name, content)
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < 6 * 2**20
    finally:
        tracemalloc.stop()
        pyarrow.set_memory_pool(usual)


def test_floats_in_a_list_cost_little_more_than_floats(load):
    content = json.dumps({"prompt": "q, " * 10, "x": [0.5] * 50_000})
    tracemalloc.start()
    try:
        assert load("t.jsonl", content)[0].meta["x"] == [0.5] * 50_000
        assert tracemalloc.get_traced_memory()[1] < 80 * 50_000
    finally:
        tracemalloc.stop()


def test_commas_in_json_text_are_not_values(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    assert len(load("t.jsonl", json.dumps({"prompt": '",[' * 100_000}))) == 1


def test_workbook_with_a_title_and_a_notes_sheet(load):
    table = [["Quiz"], [], [None, "Question", "Answer"], *([None, *row.values()] for row in ROWS)]
    tasks = load("t.xlsx", workbook([["Read me first"]], table))
    assert [(t.prompt, t.answer) for t in tasks] == [(t.prompt, t.answer) for t in TASKS]


def test_several_sheets_of_tasks_need_a_choice(load):
    with pytest.raises(InputError, match=r"several sheets \(S1, S2\). Name one: t.xlsx:S1"):
        load("t.xlsx", workbook([["prompt"], ["a"]], [["prompt"], ["b"]]))
    assert load_tasks("t.xlsx:S2") == [Task("1", "b")]


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (18.0, "General", "18"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "0.00E+00", "0.0000001"),
        (7, "000", "007"),
        (-7, "000", "-007"),
        (0.35, "0%", "35%"),
        (0.125, "0%", "12.5%"),
        (1000, "#,##0", "1,000"),
        (1.1, "0.00", "1.10"),
        (3.14159, "0.00", "3.14159"),
        (1 / 3, "# ?/?", "1/3"),
        (4.5, '"$"#,##0.00', "4.50"),
        (35, '0"%"', "35"),
        (True, "General", "true"),
    ],
)
def test_numeric_cells(load, value, style, text):
    (task,) = load("t.xlsx", workbook([["prompt", "answer"], ["q", value]], formats={"B2": style}))
    assert task.answer == text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.datetime(2026, 1, 2), "stored as a date"),
        (datetime.time(3, 4), "stored as a date or time"),
        (1.23456789012345e19, "only 15 digits"),
        ("3,5", "decimal comma. Write 3.5"),
        ("2-Jan", "a date such as"),
        ("#DIV/0!", "spreadsheet error"),
        ("=1+1", "formula with no saved result"),
    ],
)
def test_a_mangled_cell_is_refused_only_where_it_must_be_text(load, value, message):
    assert load("t.xlsx", workbook([["prompt", "answer", "note"], ["q", 1, value]]))[0].answer == "1"
    with pytest.raises(InputError, match=f"t.xlsx, row 3: the answer .*{message}"):
        load("t.xlsx", workbook([["prompt", "answer"], [], ["q", value]]))


def test_a_formula_gives_its_saved_result(load):
    import zipfile

    saved = io.BytesIO()
    source = zipfile.ZipFile(io.BytesIO(workbook([["prompt", "answer"], [], ["q", "=6*7"]])))
    with zipfile.ZipFile(saved, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>42</v>", source.read(name)))
    assert load("t.xlsx", saved.getvalue())[0].answer == "42"
