"""Job folders that real Harbor wrote (see record.py), and larger ones that are made of copies of their trials."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rlvr_lab import InputError, compare, compare_scores, load_run, regrade, verify
from rlvr_lab.cli import main
from tests.evaluation.fakes import edit_json

JOBS = Path(__file__).parent / "jobs"
SCORES = {  # And whether Harbor's own mean counts the trial.
    "solved": (1, "pass", True),
    "wrong": (0, "fail", True),
    "named-rewards": (None, "error", True),
    "too-slow": (0, "timeout", True),
    "solved-then-slow": (1, "pass", True),
    "hangs-tests": (0, "timeout", False),
    "slow-and-hangs-tests": (0, "timeout", False),
    "no-reward": (0, "fail", False),
    "wrecks-machine": (0, "fail", False),
    "no-machine": (None, "error", False),
    "rate-limited": (None, "error", False),
}


def trial_of(job, task):
    return next(job.glob(f"{task}__*"))


def row_of(job, task):
    return next(row for row in load_run(job).rows if row["id"] == task)


@pytest.fixture
def job(tmp_path):
    return shutil.copytree(JOBS / "mishaps", tmp_path / "job")


def write_job(folder, rewards, model="small", *, message=None, **agent):
    """`rewards` is attempts x tasks. With `message`, each trial has a trajectory in which it said that."""
    recorded = trial_of(JOBS / "mishaps", "solved")
    trial = json.loads((recorded / "result.json").read_bytes())
    trial["config"]["agent"] |= {"model_name": model, **agent}
    for (attempt, task), reward in np.ndenumerate(rewards):
        (place := folder / f"t{task}__{9 - attempt}" / "agent").mkdir(parents=True)
        trial |= {
            "id": f"{folder.name}-{task}-{attempt}",
            "task_name": f"t{task}",
            "task_checksum": str(task),
        }
        trial |= {
            "started_at": f"2026-01-01T00:00:0{attempt}Z",
            "verifier_result": {"rewards": {"reward": +reward}},
        }
        (place.parent / "result.json").write_text(json.dumps(trial, default=float))
        if message:
            (place / "trajectory.json").write_text(
                json.dumps({"steps": [{"source": "agent", "message": message}]})
            )
    shutil.copy(JOBS / "mishaps" / "result.json", folder)
    edit_json(folder / "result.json", lambda it: it.update(id=folder.name, n_total_trials=np.size(rewards)))
    return folder


@pytest.mark.parametrize("task", SCORES)
def test_what_the_agent_can_cause_counts_and_nothing_else(task):
    row = row_of(JOBS / "mishaps", task)
    by_harbor = json.loads((JOBS / "mishaps" / row["trial"] / "result.json").read_bytes())["reward_valid"]
    assert (row["reward"], row["status"], by_harbor) == SCORES[task]


def test_a_job_has_the_tables_of_an_evaluation():
    run = load_run(JOBS / "mishaps")
    assert (run.status, run.config["agent"], run.config["model"]) == ("finished", "obedient", "local/small")
    summary = [run.info["summary"][key] for key in ("solved", "scored", "total", "timeouts", "mean")]
    assert summary == [2, 8, 11, 3, pytest.approx(2 / 8)]
    assert (sorted(run.tasks.id), len(run.metrics)) == (sorted(SCORES), 11)
    rows = run.rollouts.set_index("id")
    assert list(rows.loc["too-slow", ["prompt", "turns", "tokens", "stop"]]) == ["sleep 600", 1, 7, "time"]
    assert 10 <= rows["seconds/agent"]["too-slow"] < 20
    assert rows.detail["rate-limited"] == "Harbor's ApiRateLimitError: Too many requests"
    assert rows.parts["named-rewards"] == {"style": 1, "speed": 0.5}
    assert run.trajectory("wrong")["steps"][0]["message"] == "echo 41 > answer.txt"


def test_of_several_rewards_the_user_names_the_one_that_counts():
    assert "as JOB#NAME" in row_of(JOBS / "mishaps", "named-rewards")["detail"]
    for address, reward in (("mishaps#speed", 0.5), ("mishaps:obedient#style", 1), ("mishaps#other", None)):
        assert [row_of(JOBS / address, task)["reward"] for task in ("named-rewards", "solved")] == [reward, 1]
    speed, style = (load_run(JOBS / f"mishaps#{key}") for key in ("speed", "style"))
    assert compare(speed, style).verdict == "not_comparable"


def test_attempts_are_runs_and_a_task_that_its_oracle_fails_is_unscored():
    for agent, reward in (("oracle", 1), ("nop", 0)):
        rows = [(row["id"], row["run"], row["reward"]) for row in load_run(JOBS / f"pair:{agent}").rows]
        assert rows == [
            ("sound", 0, reward),
            ("sound", 1, reward),
            ("unsolvable", 0, None),
            ("unsolvable", 1, None),
        ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pair", "holds several agents or models. Name one of: .*pair:nop, .*pair:oracle$"),
        ("pair:other", "has no agent or model 'other'"),
        (".", "Name a job, such as .*pair"),
        (f"mishaps/{trial_of(JOBS / 'mishaps', 'wrong').name}", "is one trial of a Harbor job"),
    ],
    ids=["several", "unknown", "above", "below"],
)
def test_an_address_that_is_not_one_agents_trials_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_run(JOBS / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "[]", "not a JSON object"),
        (lambda text: text.replace('"task_name"', '"name"'), "it has no 'task_name'"),
        (lambda text: text.replace('"reward": 1.0', '"reward": "1"'), "is damaged"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2', 1), "has Harbor's format 2"),
    ],
)
def test_a_damaged_trial_is_named(job, change, message):
    file = trial_of(job, "solved") / "result.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(InputError, match=f"solved__.*{message}"):
        load_run(job)


@pytest.mark.parametrize(
    "reward", [float("nan"), float("inf"), 1e300, 10**400], ids=["nan", "inf", "large", "vast"]
)
def test_a_wild_reward_is_0(job, reward):
    edit_json(
        trial_of(job, "solved") / "result.json",
        lambda it: it["verifier_result"]["rewards"].update(reward=reward),
    )
    assert row_of(job, "solved")["reward"] == 0


SPOILERS = {
    "cut": lambda file: file.write_text('{"steps": ['),
    "deep": lambda file: file.write_text("[" * 100_000),
    "pipe": os.mkfifo,
    "link": lambda file: file.symlink_to(trial_of(JOBS / "mishaps", "solved") / "agent" / "trajectory.json"),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_an_agent_that_spoils_its_trajectory_still_counts(job, spoil):
    (file := trial_of(job, "wrong") / "agent" / "trajectory.json").unlink()
    SPOILERS[spoil](file)
    assert [row_of(job, "wrong")[key] for key in ("reward", "completion")] == [0, None]
    with pytest.raises(InputError, match=r"no trajectory|damaged"):
        load_run(job).trajectory("wrong")


def test_half_a_surrogate_pair_in_a_reply_does_not_stop_the_table(tmp_path):
    assert list(load_run(write_job(tmp_path / "job", [[1]], message="a\ud83d")).rollouts.reward) == [1]


def test_two_jobs_get_the_verdict_of_their_rewards(tmp_path, capsys):
    draws = np.random.default_rng(0).random((2, 4, 20))
    base, new = 1.0 * (draws[0] < 0.2), 1.0 * (draws[1] < 0.8)
    jobs = [str(write_job(tmp_path / "base", base)), str(write_job(tmp_path / "new", new, "large"))]
    assert main(["compare", *jobs, "--json"]) == 0
    printed, expected = json.loads(capsys.readouterr().out), compare_scores(base, new, independent=True)
    assert printed["verdict"] == "better"
    for key in ("delta", "low", "high", "noise_band"):
        assert printed[key] == pytest.approx(getattr(expected, key))
    assert any("Harbor wrote base and new" in note for note in printed["notes"])
    assert load_run(jobs[0]).rollouts.query("id == 't3'").reward.tolist() == base[:, 3].tolist()
    assert list(compare(jobs[0], jobs[0]).differences) == ["identity"]


def test_attempts_with_the_same_replies_count_once(tmp_path):
    rewards = [[1, 0, 1]] * 3
    found = compare(
        write_job(tmp_path / "a", rewards, message="ls"), write_job(tmp_path / "b", rewards, "large")
    )
    assert (found.verdict, found.base.runs, found.new.runs) == ("too_few_runs", 1, 3)


@pytest.mark.parametrize(
    ("condition", "setting"),
    [
        ("sampling", {"kwargs": {"temperature": 0.5}}),
        ("limits", {"override_timeout_sec": 5}),
        ("network", {"extra_allowed_hosts": ["localhost"]}),
        ("agent", {"a_later_setting": 1}),
    ],
)
def test_a_setting_that_differs_must_be_declared(tmp_path, condition, setting):
    jobs = write_job(tmp_path / "a", [[0, 1]]), write_job(tmp_path / "b", [[1, 1]], **setting)
    assert (compare(*jobs).verdict, list(compare(*jobs).differences)) == ("not_comparable", [condition])
    assert compare(*jobs, vary=condition).delta == 0.5


def test_an_edited_task_is_another_suite(tmp_path):
    jobs = write_job(tmp_path / "a", [[0, 1]]), write_job(tmp_path / "b", [[1, 1]])
    edit_json(trial_of(jobs[1], "t0") / "result.json", lambda it: it.update(task_checksum="edited"))
    assert list(compare(*jobs).differences) == ["suite"]


def test_credentials_are_not_copied_from_a_job(tmp_path):
    kwargs = {
        "api_key": "canary",
        "headers": {"x-api-key": "canary", "Authorization": "canary"},
        "note": "plain",
    }
    info = json.dumps(load_run(write_job(tmp_path / "a", [[1]], kwargs=kwargs, env={"PASS": "canary"})).info)
    assert ("canary" in info, "plain" in info) == (False, True)


def test_a_job_that_lacks_a_trial_loads_and_gets_no_verdict(job):
    shutil.rmtree(trial_of(job, "wrong"))
    assert "ran 11 trials, and its folder holds 10" in compare(JOBS / "mishaps", job).differences["integrity"]
    edit_json(job / "result.json", lambda it: it.update(finished_at=None))
    assert (load_run(job).status, len(load_run(job).rows)) == ("running", 10)
    assert "Harbor has not finished this job" in compare(JOBS / "mishaps", job).differences["integrity"]


def test_a_job_is_neither_verified_nor_regraded(job):
    assert "it is not sealed" in verify(job).problems[0]
    with pytest.raises(InputError, match="is a Harbor job"):
        regrade(job, "math")
