import json
import os
import signal
import subprocess
import sys

import pytest

from rlvr_lab.process import ChannelClosed, spawn

JOBS = """
import json, os, signal, subprocess, sys
from rlvr_lab.process import exit_when_closed

def report(channel, *arguments):
    about = [channel.receive().decode(), arguments, os.environ.get("GIVEN"), os.getcwd()]
    channel.send(json.dumps([*about, os.get_inheritable(channel.fileno())]).encode())
    print("said")
    return 3

def linger(channel):
    exit_when_closed(channel)
    channel.send(b"waiting")
    signal.pause()

def start_child(channel):
    subprocess.Popen(["sleep", "60"])
    channel.send(b"started")
    signal.pause()
"""


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "spawned_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path / "jobs")


def test_a_worker_gets_what_it_is_given_and_imports_nothing_from_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # As in a notebook.
    (tmp_path / "json.py").write_text("raise SystemExit('imported')")
    given = {"env": os.environ | {"GIVEN": "yes"}, "cwd": tmp_path, "stdout": subprocess.PIPE}
    with spawn("spawned_jobs:report", 1, "it's {é}\n", **given) as worker:
        worker.channel.send(b"hello")
        about = json.loads(worker.channel.receive())
        assert about == ["hello", [1, "it's {é}\n"], "yes", str(tmp_path.resolve()), False]
        assert (worker.process.stdout.read(), worker.process.wait()) == (b"said\n", 3)


def test_a_worker_that_cannot_start_closes_its_channel():
    with spawn("no_such_module:main", stderr=subprocess.PIPE) as worker:
        with pytest.raises(ChannelClosed):
            worker.channel.receive()
        assert b"No module named 'no_such_module'" in worker.process.stderr.read()


def test_a_worker_may_end_with_its_caller():
    with spawn("spawned_jobs:linger") as worker:
        assert worker.channel.receive() == b"waiting"
        worker.channel.close()
        assert worker.process.wait(60) == 1


def test_killing_a_session_ends_its_children():
    with spawn("spawned_jobs:start_child", stdout=subprocess.PIPE, new_session=True) as worker:
        worker.channel.receive()
        worker.kill()
        worker.process.communicate(timeout=30)  # The child holds this pipe for as long as it lives.
        assert worker.process.returncode == -signal.SIGKILL


def test_a_bare_worker_loads_only_its_own_modules():
    launcher = ["env", "PYTHONVERBOSE=1"]
    with spawn(
        "rlvr_lab.process.channel:frame", bare=True, launcher=launcher, stderr=subprocess.PIPE
    ) as worker:
        log = worker.process.stderr.read().decode()
    assert "import 'rlvr_lab.process.unix'" in log
    assert "import 'rlvr_lab.process.worker'" not in log
    assert "import 'rlvr_lab'" not in log
