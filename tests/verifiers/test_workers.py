import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rlvr_lab.verifiers.workers import Outcome, WorkerPool

JOBS = "tests.verifiers.worker_jobs"
PRELUDE = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from rlvr_lab.verifiers.workers import WorkerPool
pool = WorkerPool({JOBS!r})
"""


@pytest.fixture
def pool():
    pool = WorkerPool(JOBS, memory_bytes=250 * 2**20)
    yield pool
    pool.close()


def eventually(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.01)
    pytest.fail("It never happened.")


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stuck_pids(folder):
    return [int(pid) for pid in eventually(lambda: list(folder.iterdir()))[0].name.split()]


def test_results_keep_their_order(pool):
    values = [f"{n}" * 200 for n in range(2000)]  # More than a socket's buffer holds.
    assert pool.map("echo", [(value,) for value in values], timeout=30) == [
        Outcome("done", v) for v in values
    ]


def test_a_stuck_job_is_killed_and_the_same_server_carries_on(pool, tmp_path):
    assert pool.map("stick", [(tmp_path,)], timeout=0.3) == [
        Outcome("exhausted", detail="took over 0.3 s", cause="time")
    ]
    server, worker = stuck_pids(tmp_path)
    assert not running(worker)
    assert pool.map("pids", [()], timeout=30)[0].value[0] == server


def test_slow_jobs_do_not_hold_up_those_behind_them(pool, tmp_path):
    assert pool.map("meet", [(tmp_path, 6)] * 6, timeout=30) == [Outcome("done", True)] * 6


def test_one_threads_slow_job_does_not_hold_up_another_thread(pool, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        outcomes = threads.map(lambda _: pool.map("meet", [(tmp_path, 3)], timeout=30), range(3))
        assert list(outcomes) == [[Outcome("done", True)]] * 3


def test_a_job_kept_off_the_processor_gets_longer_but_not_for_ever(pool):
    assert pool.map("starve", [(0.8,), (60,)], timeout=0.4) == [
        Outcome("done", True),
        Outcome("exhausted", detail="took over 0.4 s", cause="time"),
    ]


def test_set_up_is_not_charged_to_the_deadline(pool):
    assert pool.map("echo", [("ok", 1.5)], timeout=0.1) == [Outcome("done", "ok")]


@pytest.mark.parametrize("no_rlimit", ["", "1"])
def test_memory_is_capped_with_and_without_rlimit_as(pool, monkeypatch, no_rlimit):
    monkeypatch.setenv("NO_RLIMIT_AS", no_rlimit)
    assert pool.map("hoard", [(20,), (400,)], timeout=30) == [
        Outcome("done", 20),
        Outcome("exhausted", detail="needed over 250 MB of memory", cause="memory"),
    ]


def test_a_crash_is_the_jobs_fault_only_once_its_clock_runs(pool):
    outcomes = pool.map("crash", [(True,), (False,)], timeout=30)
    assert [(each.status, each.cause) for each in outcomes] == [("exhausted", "died"), ("broken", None)]


def test_a_module_that_cannot_load_is_broken_and_says_why():
    [outcome] = WorkerPool("tests.no_such_module").map("echo", [(1,)], timeout=30)
    assert outcome.status == "broken"
    assert "No module named 'tests.no_such_module'" in outcome.detail


@pytest.mark.parametrize("victim", [0, 1], ids=["server", "idle worker"])
def test_a_process_killed_from_outside_is_replaced(pool, victim):
    pid = pool.map("pids", [()], timeout=30)[0].value[victim]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not running(pid))
    assert pool.map("echo", [(1,)], timeout=30) == [Outcome("done", 1)]


def test_a_script_with_no_main_guard_runs_once_and_may_fork(tmp_path):
    script = tmp_path / "script.py"
    (tmp_path / "json.py").write_text("raise SystemExit('a file in the working folder was imported')")
    script.write_text(f"""{PRELUDE}
server = lambda: pool.map("pids", [()], timeout=30)[0].value[0]
first = server()
print("started", flush=True)
if os.fork() == 0:
    print("child", server() != first, flush=True)
    sys.exit()
os.wait()
print("parent", server() == first)
""")
    done = subprocess.run(
        [sys.executable, "-P", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["started", "child True", "parent True"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "interrupt"])
def test_nothing_is_left_when_the_caller_is_killed_or_interrupted(tmp_path, how):
    source = f"""{PRELUDE}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    pool.map("stick", [({str(tmp_path)!r},)], timeout=120)
except KeyboardInterrupt:
    print(pool.map("echo", [("usable",)], timeout=30)[0].value, flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        pids = stuck_pids(tmp_path)
        assert all(map(running, pids))
        caller.send_signal(how)
        eventually(lambda: not any(map(running, pids)))
        assert caller.stdout.readline() == (b"usable\n" if how == signal.SIGINT else b"")
