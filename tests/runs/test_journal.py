"""An unfinished run resumes from what it wrote, and from nothing else."""

import json

import pytest

from rlvr_lab import InputError, load_run, verify
from rlvr_lab.runs import RunWriter

ROWS = [{"step": step, "reward": 0.0} for step in (1, 2, 3)]


def writer(folder):
    return RunWriter(folder, "train", {"seed": 0}, {"audit": {"countable": False}}, may_change=("audit",))


@pytest.fixture
def stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt), (first := writer(tmp_path)).writing():  # noqa: PT012
        first.write("tasks", [{"id": "a", "answer": "1"}])
        first.append("rollouts", ROWS[:1])
        first.append("rollouts", ROWS[1:])
        first.write_file("trajectories/a/0.json", '{"said": "é"}')
        raise KeyboardInterrupt
    return tmp_path


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("rollouts.jsonl", '2, "reward": 0.0', '2, "reward": 1.0', "rollouts.jsonl, row 2"),
        ("rollouts.jsonl", json.dumps(ROWS[0]) + "\n", "", "rollouts.jsonl, row 1"),
        ("rollouts.jsonl", json.dumps(ROWS[2]), json.dumps(ROWS[2]) + "\n{}", "rollouts.jsonl, row 4"),
        ("tasks.jsonl", '"1"', '"2"', "tasks.jsonl, row 1"),
        ("run.json", '"countable": false', '"countable": true', "run.json"),
        ("trajectories/a/0.json", "said", "did", "trajectories/a/0.json"),
    ],
)
def test_an_edit_is_named_and_once_undone_the_run_resumes(stopped, name, old, new, named):
    text = (file := stopped / name).read_text("utf-8")
    file.write_text(text.replace(old, new), "utf-8")
    with (
        pytest.raises(InputError, match=rf"edited after the run stopped \({named}\)"),
        writer(stopped).writing(),
    ):
        pass
    assert load_run(stopped).status == "interrupted"
    file.write_text(text, "utf-8")
    with writer(stopped).writing():
        pass
    assert verify(stopped)
    assert "resumed_unchecked" not in load_run(stopped).info


def test_a_torn_row_and_other_line_endings_are_no_edit(stopped):
    file = stopped / "rollouts.jsonl"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n")[:-9])
    with (second := writer(stopped)).writing():
        second.drop_torn_lines()
        second.append("rollouts", ROWS[2:])
    assert load_run(stopped).rollouts.to_dict("records") == ROWS


@pytest.mark.parametrize("folder", ["model", "trajectories/a", "."])
def test_what_jupyter_and_file_managers_leave_is_no_change(stopped, folder):
    with writer(stopped).writing():
        pass
    for name in (
        ".ipynb_checkpoints/config-checkpoint.json",
        "._config.json",
        "Thumbs.db",
        ".config.json.swp",
    ):
        (litter := stopped / folder / name).parent.mkdir(parents=True, exist_ok=True)
        litter.write_text("{}")
    assert verify(stopped)
    (stopped / folder / "adapter_config.json").write_text("{}")
    assert bool(verify(stopped)) == (folder == ".")
