import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from rlvr_lab import InputError, run_lessons
from rlvr_lab.course.lessons import find_lessons, parameter_value
from scripts import refresh_notebooks

RUN = [sys.executable, "-m", "rlvr_lab.cli", "run"]


@pytest.fixture
def lesson(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, *cells, parameters=""):
        first = f'import os\nPROFILE = os.environ.get("RLVR_PROFILE", "laptop")\n{parameters}'
        cells = [new_code_cell(first, metadata={"tags": ["parameters"]}), *map(new_code_cell, cells)]
        nbformat.write(new_notebook(cells=cells), f"{name}.ipynb")
        return f"{name}.ipynb"

    return write


def printed(path):
    return "".join(o.get("text", "") for c in nbformat.read(path, 4).cells for o in c.get("outputs", ()))


def test_lessons_by_number_or_name():
    assert [path.stem for path in find_lessons(["02", "1", "01_answer_checker"])] == [
        "02_grpo_by_hand",
        "01_answer_checker",
    ]


def test_a_course_with_failures_in_this_interpreter(lesson, tmp_path):
    stranger = tmp_path / "jupyter" / "kernels" / "python3"
    stranger.mkdir(parents=True)
    (stranger / "kernel.json").write_text('{"argv": ["false"], "display_name": "x", "language": "python"}')
    names = [
        lesson("raises", "print('before', 'SEED' in dir())", "x = 1 / 0", "print('after')"),
        lesson("dies", "x = 1", "os._exit(1)", "print('after')"),
        lesson(
            "good", "import sys; print(PROFILE, SEED + 1, sys.prefix, os.getcwd())", parameters="SEED = 0"
        ),
    ]
    done = subprocess.run(
        [*RUN, *names, "--profile", "smoke", "--out", "o {x}", "-p", "SEED", "4", "--json"],
        env=os.environ | {"JUPYTER_PATH": str(tmp_path / "jupyter")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert [row["error"] for row in json.loads(done.stdout)["lessons"]] == [
        "cell [4] `x = 1 / 0`: ZeroDivisionError: division by zero",
        "cell [4] `os._exit(1)`: the kernel died, most often for want of memory",
        None,
    ]
    assert done.stderr.splitlines() == [
        f"[{n}/3] Running {name[:-6]} at smoke" for n, name in enumerate(names, 1)
    ]
    assert printed("o {x}/raises.ipynb") == "before False\n"
    assert printed("o {x}/good.ipynb") == f"smoke 5 {sys.prefix} {tmp_path.resolve() / 'o {x}'}\n"


def test_ctrl_c_stops_the_course_and_its_kernel(lesson):
    slow = lesson("slow", "import time; open('pid', 'w').write(str(os.getpid())); time.sleep(100)")
    with subprocess.Popen(
        [*RUN, slow, lesson("next")],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pid = Path("runs/lessons/pid")
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].splitlines()[1:] == ["rlvr-lab: interrupted."]
    assert process.returncode == 130
    assert not psutil.pid_exists(int(pid.read_text()))
    assert not Path("runs/lessons/next.ipynb").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"parameters": {"SEEDS": 1}},
            "No chosen lesson has a parameter 'SEEDS'. Choose from: PROFILE, SEED",
        ),
        ({"parameters": {"SEED": "one"}}, "SEED cannot be 'one'"),
        ({"profile": "huge"}, "no profile 'huge'"),
        ({"profile": "smoke", "parameters": {"PROFILE": "gpu"}}, "both smoke and gpu"),
        ({"out": "."}, "would overwrite your notebook"),
        ({"out": "edited"}, "would overwrite your notebook"),
    ],
)
def test_refusals_come_before_anything_runs(lesson, options, message):
    Path("edited").mkdir()
    lesson("edited/a", "# mine")
    with pytest.raises(InputError, match=message):
        run_lessons(lesson("a", parameters="SEED = 0"), **options)
    assert not Path("runs").exists()


def test_typed_values_follow_the_default(lesson):
    name = lesson("a")
    cases = [
        ("007", "x"),
        ("1e-3", 0.1),
        ("true", False),
        ("[1, 2]", None),
        ("org/model", None),
        (name + ":f", ""),
    ]
    expected = ["007", 0.001, True, [1, 2], "org/model", f"{Path.cwd() / name}:f"]
    assert [parameter_value("P", *case) for case in cases] == expected


def test_refresh_keeps_the_still_and_nothing_of_the_run(lesson):
    view = refresh_notebooks.WIDGET_MIME
    shown = f"display({{'{view}': {{'model_id': 'm'}}, 'text/html': '<b>still</b>'}}, raw=True)"
    name = lesson(
        "a", "print(PROFILE, flush=True); print(2)", shown, "import ipywidgets; ipywidgets.IntSlider()"
    )
    assert refresh_notebooks.main([name]) == 0
    cells = nbformat.read(name, 4).cells
    assert [cell.execution_count for cell in cells] == [1, 2, 3, 4]
    assert [o.get("text") or o.data for c in cells for o in c.outputs] == [
        "laptop\n2\n",
        {"text/html": "<b>still</b>"},
    ]
    assert not any(word in Path(name).read_text() for word in ("papermill", "widget-state", "iopub"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": [new_output("stream", name="stderr", text="Warning")]}, "wrote to stderr"),
        ({"outputs": [new_output("stream", text="Saved to /home/me/runs")]}, "local path: /home/me"),
        ({"outputs": [new_output("stream", text="10%\r20%")]}, "progress-bar debris"),
        ({"outputs": [new_output("stream", text="x" * 10**6)]}, "1 MB or more"),
        ({"outputs": [new_output("error", ename="KeyError", evalue="", traceback=[])]}, "raised KeyError"),
        ({"execution_count": None}, "was not run"),
        ({"source": "older"}, "cells have changed"),
    ],
)
def test_refresh_leaves_the_lesson_alone_when_outputs_are_unfit(lesson, capsys, change, message):
    name = lesson("a")
    before = Path(name).read_text()
    executed = nbformat.read(name, 4)
    executed.cells[0].update({"execution_count": 1, **change})
    Path("done").mkdir()
    nbformat.write(executed, f"done/{name}")
    assert refresh_notebooks.main([name, "--from", "done"]) == 1
    assert message in capsys.readouterr().out
    assert Path(name).read_text() == before


def test_an_async_reward_from_a_notebook_cell(lesson):
    cell = (
        "import asyncio, rlvr_lab\n"
        "async def check(completion):\n    await asyncio.sleep(0)\n    return completion == 'a'\n"
        "print([row['status'] for row in rlvr_lab.grade([{'completion': c} for c in 'ab'], check)])"
    )
    (result,) = run_lessons(lesson("a", cell))
    assert printed(result.notebook) == "['pass', 'fail']\n"


@pytest.mark.full
def test_a_seed_repeats_a_lesson(tmp_path):
    def shown(name, seed):
        run_lessons("01", profile="smoke", out=tmp_path / name, parameters={"SEED": seed})
        cells = nbformat.read(tmp_path / name / "01_answer_checker.ipynb", 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        return [[o.get("text"), *map(o.get("data", {}).get, ("text/html", "image/png"))] for o in outputs]

    assert shown("first", 1) == shown("again", 1) != shown("other", 2)
