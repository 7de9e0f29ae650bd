import csv

import openpyxl
import pandas as pd
import pytest

from rlvr_lab import InputError, grade, load_tasks, save_table

FORMULAS = ["=1+1", '=HYPERLINK("http://127.0.0.1/")', "+A1", "-2+3", "@SUM(1)", " =1", "\t=1"]
PLAIN = ["007", "-3", "1/2", "a = b; =c", 'two\nlines, "quoted"', "naïve ≤"]
ROWS = [{"=name": text, "reward": 0.5} for text in FORMULAS + PLAIN]


def test_a_workbook_holds_every_reply_as_the_same_text(tmp_path):
    sheet = openpyxl.load_workbook(save_table(ROWS, tmp_path / "t.xlsx")).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [
        (t, "s") for t in ["=name", *FORMULAS, *PLAIN]
    ]
    assert {cell.value for cell in sheet["B"][1:]} == {0.5}
    pd.DataFrame(ROWS).to_excel(tmp_path / "control.xlsx", index=False)
    assert openpyxl.load_workbook(tmp_path / "control.xlsx").active["A2"].data_type == "f"


def test_csv_marks_only_what_would_be_a_formula(tmp_path):
    with save_table(pd.DataFrame(ROWS), tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [f"'{text}" for text in ["=name", *FORMULAS]] + PLAIN


@pytest.mark.parametrize(("name", "read"), [("t.xlsx", pd.read_excel), ("t.csv", pd.read_csv)])
def test_odd_cells_are_spelt_out(name, read, tmp_path):
    row = {"control": "a\x1bb\ud800", "messages": [{"role": "user"}], "none": None, "nan": float("nan")}
    [found] = read(save_table([row], tmp_path / name)).astype(object).fillna("empty").to_dict("records")
    assert list(found.values()) == [r"a\u001bb\ud800", '[{"role": "user"}] ', "empty", "empty"]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [("x" * 40_000, "t.xlsx", "Save it as .csv"), ("x", "t.txt", "End it with")],
    ids=["long", "suffix"],
)
def test_nothing_is_cut_or_misnamed(text, name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        save_table([{"completion": text}], tmp_path / name)
    assert not list(tmp_path.iterdir())


TEXTS = [
    *FORMULAS,
    *PLAIN,
    "-1/2",
    "'-1/2",
    "''=1",
    "'-3",
    "2-Jan",
    "1,125",
    "3,5",
    "#NAME?",
    "a\r\nb\x1b\x0c\ud800",
]
TEXTS += [r"\u001b \u005c \frac", "_x000D_", "[1, 2]", "[1, 2] ", "True", "Total"]
VALUES = [
    0.1 + 0.2,
    18.0,
    1e-7,
    1e15,
    -1e300,
    float("inf"),
    -7,
    -(10**30),
    True,
    None,
    ["-a", "\x1b"],
    {"k": [1.5]},
]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_what_is_saved_is_read_back_as_it_was(name, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "q"}], "answer": 2, "-note": value} for value in VALUES]
    rows += [{"prompt": text, "answer": text, "-note": text} for text in TEXTS]
    tasks = load_tasks(rows)
    assert repr(load_tasks(save_table(rows, tmp_path / name))) == repr(tasks)
    assert load_tasks(save_table(tasks, tmp_path / f"tasks_{name}")) == tasks
    completions = ["-1/2", "", [{"role": "assistant", "content": "-1/2"}], '{"answer": "-1/2"}']
    rows = [{"answer": "-1/2", "completion": completion} for completion in completions]
    assert [row["reward"] for row in grade(save_table(rows, tmp_path / f"g_{name}"), "match")] == [1, 0, 1, 1]


def test_a_csv_that_another_program_saved_again_loses_its_apostrophes(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,answer\n'=x,'-1/2\n")
    assert [(task.prompt, task.answer) for task in load_tasks(tmp_path / "t.csv")] == [("=x", "-1/2")]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_file_that_holds_something_else_is_kept(name, tmp_path):
    file = save_table([{"prompt": "mine"}], tmp_path / name)
    assert save_table([{"prompt": "mine"}], file) == file
    with pytest.raises(InputError, match="overwrite=True"):
        save_table([{"prompt": "new"}], file)
    assert load_tasks(file)[0].prompt == "mine"
    assert load_tasks(save_table([{"prompt": "new"}], file, overwrite=True))[0].prompt == "new"
    assert list(tmp_path.iterdir()) == [file]
