import json
import subprocess
import sys
import threading
import time

import pytest

from rlvr_lab import InputError, evaluate, load_run, verify
from rlvr_lab.cli import main
from rlvr_lab.policy import ServerPolicy
from tests.evaluation.fakes import SUMS, quick, right_answer, stop_after
from tests.servers import StandIn, refusal


def question(body):
    return body["messages"][-1]["content"]


def seeded(body):
    return f"({body.get('seed')})\n" + (right_answer(question(body)) if " + " in question(body) else "Hello.")


@pytest.fixture
def tasks(tmp_path):
    file = tmp_path / "sums.jsonl"
    file.write_text("".join(json.dumps({"prompt": t.prompt, "answer": t.answer}) + "\n" for t in SUMS[:8]))
    return str(file)


def test_the_command_scores_a_server_and_writes_no_key(tmp_path, tasks, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", "sk-canary")

    def reply(body):
        return refusal(400, "sk-canary may not ask that") if "is 3 +" in question(body) else seeded(body)

    with StandIn(reply, key="sk-canary") as server:
        command = ["eval", "--tasks", tasks, "--out", str(tmp_path / "out"), "--model", server.model]
        command += ["--endpoint", server.url, "--api-key-env", "MY_KEY", "--runs", "2", "--json"]
        assert (main([*command, "--dry-run"]), server.requests) == (0, [])
        capsys.readouterr()
        assert main(command) == 0
    said = capsys.readouterr()
    report = json.loads(said.out)
    assert [report[key] for key in ("solved", "scored", "total", "mean")] == [14, 14, 16, 1]
    assert report["per_task"][3] == {"id": "4", "solved": 0, "scored": 0, "total": 2, "mean": None}
    assert "Only 14 of 16 attempts were scored" in said.err
    assert load_run(tmp_path / "out").info["attestation"]["weights"] is None
    assert "weights are unknown" in str(verify(tmp_path / "out"))
    assert "sk-canary" not in "".join([*said, *(file.read_text() for file in (tmp_path / "out").iterdir())])


def test_a_silently_greedy_server_is_warned_of_and_counts_as_one_run(tmp_path):
    with (
        StandIn(lambda body: "Answer: 103", probes=True) as server,
        pytest.warns(UserWarning, match="ignores the temperature"),
    ):
        five, one = (
            quick(tmp_path / str(runs), endpoint=server.url, model=server.model, limit=6, runs=runs)
            for runs in (5, 1)
        )
    assert "identical completions" in five.warnings[0]
    assert (five.low, five.high, list(five.pass_at_k)) == (one.low, one.high, [1])


def test_a_server_that_goes_down_leaves_no_unscored_rows_and_the_run_resumes(tmp_path):
    down = threading.Event()

    def reply(body):
        if "is 5 +" in question(body) and not down.is_set() and not (tmp_path / "fixed").exists():
            down.set()
        return refusal(503, "down") if down.is_set() else seeded(body)

    with (
        StandIn(reply, probes=True) as server,
        ServerPolicy(server.url, server.model, retries=0, concurrency=2) as policy,
    ):
        with pytest.raises(InputError, match="503"):
            quick(tmp_path / "cut", model=policy, limit=9, runs=2)
        (tmp_path / "fixed").touch()
        down.clear()
        resumed = quick(tmp_path / "cut", model=policy, limit=9, runs=2)
        whole = quick(tmp_path / "whole", endpoint=server.url, model=server.model, limit=9, runs=2)
    assert resumed.scored == 18
    assert resumed.rollouts.equals(whole.rollouts)


def test_an_interrupt_ends_the_requests_in_flight(tmp_path):
    release = threading.Event()

    def reply(body):
        if " + " in question(body) and "is 0 +" not in question(body):
            release.wait(120)
        return seeded(body)

    with StandIn(reply) as server:
        with pytest.raises(KeyboardInterrupt):
            quick(tmp_path, endpoint=server.url, model=server.model, limit=4, runs=2, watch=stop_after(2))
        assert not [
            thread for thread in threading.enumerate() if thread.name.startswith("rlvr-lab evaluation")
        ]
        release.set()
    assert len(load_run(tmp_path).rollouts) == 2


@pytest.mark.full
def test_after_kill_9_the_command_resumes_and_asks_only_for_what_is_missing(tmp_path, tasks):
    release, rows = threading.Event(), tmp_path / "out" / "rollouts.jsonl"

    def reply(body):
        if "is 5 +" in question(body):
            release.wait(300)
        return seeded(body)

    with StandIn(reply) as server:
        command = ["eval", "--tasks", tasks, "--endpoint", server.url, "--model", server.model, "--runs", "2"]
        with subprocess.Popen(
            [sys.executable, "-m", "rlvr_lab.cli", *command, "--out", rows.parent]
        ) as child:
            while child.poll() is None and not (rows.exists() and rows.read_text().count("\n") == 14):
                time.sleep(0.05)
            child.kill()
        release.set()
        server.requests.clear()
        assert main([*command, "--out", str(rows.parent)]) == 0
        assert not [body for body in server.requests if "is 5 +" not in question(body)]
        assert main([*command, "--out", str(tmp_path / "whole")]) == 0
    assert rows.read_bytes() == (tmp_path / "whole" / "rollouts.jsonl").read_bytes()


@pytest.mark.full
def test_a_real_server_gives_independent_runs(tmp_path, real_server, tiny_model):
    done = evaluate(tmp_path, tasks=SUMS[:2], endpoint=real_server, model=tiny_model, runs=3, max_tokens=8)
    assert (done.scored, done.rollouts["completion"].nunique()) == (6, 6)
