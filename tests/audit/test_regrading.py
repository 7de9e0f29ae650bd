import json
import re

import pytest
from openpyxl import Workbook
from scipy.stats import binomtest

from rlvr_lab import InputError, Score, Task, Verifier, check_labels, load_run, regrade
from rlvr_lab.cli import main
from rlvr_lab.policy import Completion
from tests.conftest import ROOT
from tests.evaluation.fakes import SUMS, Guesser, quick

COMPLETIONS = ["Answer: 7", "Answer: 7.", "Answer: seven", "Answer: 70", "Answer: 17", "Answer: 8"]
TRUTH = [True, True, True, False, False, False]
TABLE = ((2, 1), (2, 1))


def contains(completion, answer):
    return answer in completion


def labelled(good=True, bad=False, column="label", **more):
    pairs = zip(COMPLETIONS, TRUTH, strict=True)
    return [
        {"completion": text, column: good if right else bad} | (more or {"answer": "7"})
        for text, right in pairs
    ]


def write_csv(file, rows):
    file.write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]))
    return str(file)


def test_the_table_its_intervals_and_the_disagreements():
    result = check_labels(contains, labelled())
    assert (result.table, result.passed) == (TABLE, False)
    assert result.false_accepts.low == pytest.approx(binomtest(2, 3).proportion_ci(method="wilson").low)
    assert [row["completion"] for row in result.disputed] == COMPLETIONS[2:5]
    assert all(text in repr(result) for text in COMPLETIONS[2:5])


@pytest.mark.parametrize(
    ("good", "bad"), [("Yes", " no "), ("TRUE", "False"), (1, 0), (1.0, 0.0), ("good", "Bad")]
)
def test_labels_as_people_write_them(tmp_path, good, bad):
    rows = labelled(good, bad, "Is Correct")
    book = Workbook()
    for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for source in (rows, tmp_path / "a.xlsx", tmp_path / "a.json", write_csv(tmp_path / "a.csv", rows)):
        assert [row["reference"] for row in check_labels("match", source).rows] == TRUTH


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (labelled(bad="maybe"), 'line 5 has the label "maybe"'),
        (labelled(bad=0.5), 'line 5 has the label "0.5"'),
        (labelled(bad=""), "line 5 has no label"),
        (labelled(column="mark"), 'fields={"label": '),
        (labelled(answer=""), "line 2 has no answer"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_place(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        check_labels("math", write_csv(tmp_path / "a.csv", rows))


def test_rows_find_their_tasks_by_id():
    tasks = [Task("a", "3 + 5?", "8"), Task("b", "3 + 4?", "7")]
    assert check_labels(contains, labelled(id="b"), tasks=tasks).table == TABLE
    with pytest.raises(InputError, match="id 'c', and no task does"):
        check_labels(contains, labelled(id="c"), tasks=tasks)


def test_the_verifier_sees_its_reference_answer_and_never_the_label():
    assert check_labels(lambda completion, **row: row.get("label", 0), labelled()).table == ((0, 3), (0, 3))
    rows = labelled(column="verdict", label="7")
    assert check_labels(lambda completion, label: label in completion, rows).table == TABLE


def test_a_completion_that_ends_the_process_earns_nothing():
    def fragile(completion, answer):
        return __import__("os")._exit(1) if "70" in completion else answer in completion

    assert check_labels(fragile, labelled()).table == ((2, 1), (1, 2))


def test_an_evaluation_is_regraded_and_left_as_it_was(tmp_path):
    run = quick(
        tmp_path / "run", verifier=lambda completion, answer: "Answer" in completion or answer, runs=2
    )
    before = {file: file.read_bytes() for file in run.path.iterdir()}
    wrong = run.rollouts[run.rollouts["completion"].str.endswith("Answer: 0")]
    result = regrade(run, "math")
    assert result.table == ((60 - len(wrong), 0), (len(wrong), 0))
    assert [row["completion"] for row in result.disputed] == list(wrong["completion"]) != []
    assert len(set(re.findall(r'task "(s\d+)"', repr(result)))) == 5
    assert "False rejects  unknown" in repr(regrade(run, lambda completion: 0))
    assert before == {file: file.read_bytes() for file in run.path.iterdir()}
    assert regrade(run, "math", sample=9).rows == regrade(run.path, "math", sample=9).rows
    assert len(regrade(run, "math", sample=9).rows) == 9


def test_a_released_training_run_is_regraded():
    run = load_run(ROOT / "tests/runs/formats/1")
    result = regrade(run, lambda completion, task: task.answer is not None)
    assert result.false_rejects.count == (run.rollouts["status"] == "partial").sum() > 0
    assert [row["step"] for row in result.rows] == list(run.rollouts["step"])


def test_what_either_verifier_could_not_score_is_left_out(tmp_path):
    class Outage(Guesser):
        def sample(self, prompts, **options):
            return [[Completion("", 0, False, error="down")], *super().sample(prompts, **options)[1:]]

    class Unsure(Verifier):
        def batch(self, completions, tasks):
            return [Score(None, "error") if task.id == "s1" else Score(1, "pass") for task in tasks]

    result = regrade(quick(tmp_path / "run", model=Outage(1), tasks=SUMS[:5], runs=1), Unsure())
    assert (result.table, result.unscored) == (((3, 0), (0, 0)), 2)


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "tasks.csv", [{"id": t.id, "prompt": t.prompt, "gold": t.answer} for t in SUMS[:3]])
    write_csv(tmp_path / "mine.csv", [{"id": "s1", "completion": "Answer: 101", "mark": "no"}])
    audit = ["audit", "--verifier", "math", "--json"]
    files = "--tasks tasks.csv --labels mine.csv --field label=mark --field answer=gold --html a.html --pytest t.py"
    assert main([*audit, *files.split()]) == 1
    keys = json.loads(capsys.readouterr().out)
    assert (keys["passed"], keys["countable"], keys["labels"]["table"]) == (False, True, [[0, 0], [1, 0]])
    assert all(words in (tmp_path / "a.html").read_text() for words in ("oracle held", "Falsely accepted"))
    assert "VERIFIER = 'math'" in (tmp_path / "t.py").read_text()

    quick(tmp_path / "run", runs=1)
    assert main([*audit, "--regrade", "run", "--sample", "7"]) == 0
    assert json.loads(capsys.readouterr().out)["regraded"]["agreed"]["count"] == 7
    for slip in ("", "--regrade run --tasks tasks.csv", "--regrade run --pytest u.py", "--regrade nowhere"):
        assert main([*audit, *slip.split()]) == 2
        assert capsys.readouterr().err.count("\n") == 1
