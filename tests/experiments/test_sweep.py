"""Sweeps that really train a tiny model. Their jobs run in this process, unless the test is about processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest

from rlvr_lab import InputError, Score, control_experiment, load_run, load_sweep, reward_info, sweep, verify
from rlvr_lab.experiments import sweep as sweep_module

FORMATS = Path(__file__).parents[1] / "runs" / "formats"


@reward_info(purpose="format")
def digits(completion):
    return sum(map(str.isdigit, completion)) / 8


def first_letter(completion, answer):
    """Gives a random model something to vote on."""
    read = str(ord((completion or "?")[0]) % 3)
    return Score(float(read == answer), "pass" if read == answer else "fail", read)


@pytest.fixture
def started(monkeypatch):
    """The names of the jobs that ran."""
    names = []

    def start(job):
        names.append(job.log.stem)
        outcome = Future()
        try:
            outcome.set_result(job.work())
        except InputError as error:
            outcome.set_result(str(error))
        return outcome

    monkeypatch.setattr(sweep_module, "locally", lambda: contextlib.nullcontext(start))
    return names


def test_each_cell_is_a_run_with_both_points_and_finished_ones_are_kept(config, tmp_path, started):
    config, lines = config | {"verifier": first_letter, "seeds": [0], "votes": 5}, []
    done = sweep(config | {"rewards": ["random", "majority"]}, tmp_path, watch=lines.append)
    assert (done.finished, started) == (True, ["base", "random-0", "majority-0"])
    assert lines[-1].startswith("[2/2]")
    assert "failed its audit" in lines[1]
    run, cell = load_run(tmp_path / "tiny" / "random-0"), done.cells[0]
    assert verify(run).passed
    scored = (load_run(tmp_path / "tiny" / "evaluations" / name) for name in ("base", "random-0"))
    assert [each.config["runs"] for each in scored] == [8, 2]
    assert list(run.evaluations["step"]) == [0, 3]
    assert list(run.evaluations["mean"]) == [done.summary("tiny", "base")["strict"], cell["strict"]]
    assert set(run.evaluations["verifier"]) == {"first_letter"}
    assert (run.config["verifier"], cell["steps"], cell["clip_fraction"] > 0) == ("random", 3, True)

    started.clear()
    more = sweep(
        config | {"rewards": ["random", "incorrect"], "keep_models": False}, tmp_path, watch=lines.append
    )
    assert (started, list(more.table["reward"])) == (
        ["incorrect-0"],
        ["base", "random", "majority", "incorrect"],
    )
    majority, incorrect = (load_run(tmp_path / "tiny" / f"{name}-0") for name in ("majority", "incorrect"))
    labels = dict(zip(majority.tasks["id"], majority.tasks["answer"], strict=True))
    wrong = {task: label for task, label in labels.items() if label != "1"}
    assert dict(zip(incorrect.tasks["id"], incorrect.tasks["answer"], strict=True)) == wrong != {}
    assert (majority.model is None, incorrect.model is None) == (False, True)
    with pytest.raises(InputError, match=r"other settings \(steps"):
        sweep(config | {"steps": 4}, tmp_path)


def test_a_changed_reward_is_not_taken_for_the_one_that_finished(config, tmp_path, started):
    def own(scale):
        return config | {"seeds": [0], "steps": 1, "rewards": [lambda completion: len(completion) / scale]}

    assert sweep(own(99), tmp_path, watch=len).finished
    for seeds in ([0], [1]):
        with pytest.raises(InputError, match=r"reward .* has changed"):
            sweep(own(98) | {"seeds": seeds}, tmp_path)


def test_no_ray_cluster_is_started(config, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # So that nothing could listen if this were not refused.
    with pytest.raises(InputError, match="joins a Ray cluster and starts none"):
        sweep(config, tmp_path, ray="local")


def test_the_audit_can_be_waived_for_a_whole_sweep(config, tmp_path, started):
    sweep(config | {"rewards": ["random"], "seeds": [0], "steps": 1, "audit": False}, tmp_path, watch=len)
    runs = map(load_run, tmp_path.glob("tiny/evaluations/*"))
    assert [run.info["attestation"]["not_audited"] for run in runs] == [{"reason": "waived"}] * 2


def test_other_weights_or_grading_are_refused_and_dropped_cells_are_not_waited_for(
    config, tiny_model, tmp_path, started
):
    model, out = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "out"
    config = config | {"models": [model], "rewards": ["random"], "seeds": [0], "steps": 1, "votes": 1}
    failed = sweep(config | {"rewards": ["random", "majority"]}, out, watch=len)
    assert [cell["status"] for cell in failed.cells] == ["finished", "failed"]
    done = sweep(config, out, watch=len)
    assert (done.finished, [row["verdict"] for row in done.gains]) == (True, ["too_few_runs"])

    base = out / "model/evaluations/base/run.json"
    info = json.loads(base.read_bytes())
    info["attestation"]["conditions"]["libraries"] = {"math-verify": "0.1"}
    base.write_text(json.dumps(info))
    assert sweep(config | {"seeds": [0, 1]}, out, dry_run=True)["cells"] == [
        "model/random-1"
    ]  # It is rescored.
    info["attestation"]["conditions"]["verifier"]["settings"]["tolerance"] = 0.5
    base.write_text(json.dumps(info))
    assert sweep(config, out, watch=len).finished
    with pytest.raises(InputError, match="Grading has changed"):
        sweep(config | {"seeds": [0, 1]}, out)

    with (model / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(InputError, match=r"other settings \(model\)"):
        sweep(config, out)


@pytest.mark.full
def test_the_control_experiment_tells_a_real_gain_from_too_little_training(
    config, tiny_models, tmp_path, started
):
    models = [
        {"model": tiny_models("llama"), "name": "learns", "steps": 15},
        {"model": tiny_models("gpt2"), "name": "idles", "steps": 1, "learning_rate": 0},
    ]
    settings = {key: config[key] for key in ("device", "profile", "max_tokens", "learning_rate")}
    tasks = [{"prompt": f"Say {n}."} for n in range(60)]
    options = {"verifier": digits, "tasks": tasks, "limit": 12, "group_size": 8, "decay": False, "watch": len}
    found = control_experiment(tmp_path, models=models, prompts=[{"system": "Count."}], **settings, **options)
    assert {each.verdict for each in found.comparisons["learns"].values()} == {"better"}, found
    assert "learns: it gains, and by more than any control explains." in repr(found)
    assert "idles: too little training to tell." in repr(found)
    assert not found.exceeds
    labels = {row["label"] for row in found.sweep.gains if row["model"] == "idles"}
    assert labels == {"too little training to tell"}
    best = found.sweep.summary("learns", "best_prompt")
    assert (best["prompt"]["system"] == "Count.") == (best["tried"][1] > best["tried"][0])


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


REWARDS = """
import os, time
from pathlib import Path

def crashes(completion):
    os.abort()

def stalls(completion):
    # Once, after a step has been kept.
    out = Path(__file__).parent
    if any(out.glob("out/tiny/stalls-0/checkpoints/*/complete")) and not (out / "stalled").exists():
        (out / "stalled").write_text(str(os.getpid()))
        time.sleep(600)
    return len(completion) % 2
"""


def write_config(config, folder, *rewards):
    (folder / "own.py").write_text(REWARDS)
    changed = {"rewards": rewards, "seeds": [0], "checkpoint_every": 1, "cpus": 1}
    (folder / "sweep.json").write_text(json.dumps(config | changed))
    return [sys.executable, "-m", "rlvr_lab.cli", "sweep", "sweep.json", "--out", "out", "--json"]


def stalled(folder):
    return psutil.Process(
        int(wait_for(lambda: (folder / "stalled").exists() and (folder / "stalled").read_text()))
    )


@pytest.mark.full
def test_a_killed_sweep_resumes_and_a_crashed_cell_loses_only_itself(config, tmp_path):
    command = write_config(config, tmp_path, "own.py:stalls", "own.py:crashes")
    with subprocess.Popen(command, cwd=tmp_path) as first:
        try:
            job = stalled(tmp_path)
        finally:
            os.kill(first.pid, signal.SIGKILL)
    wait_for(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)
    kept = (tmp_path / "out/tiny/stalls-0/metrics.jsonl").read_text()
    assert [cell["status"] for cell in load_sweep(tmp_path / "out").cells] == ["waiting"] * 2

    second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    cells = json.loads(second.stdout)["cells"]
    assert (second.returncode, [cell["status"] for cell in cells]) == (1, ["finished", "failed"])
    assert "signal 6" in cells[1]["error"]
    assert " s left." in second.stderr or " min left." in second.stderr
    assert (tmp_path / "out/tiny/stalls-0/metrics.jsonl").read_text().startswith(kept)


def test_a_sweep_of_format_1_opens_whole():
    done = load_sweep(FORMATS / "sweep-1")
    assert (done.finished, list(done.table["reward"])) == (True, ["base", "truth", "truth"])
    assert [row["seeds"] for row in done.gains if row["verdict"] != "not_comparable"] == [2]
