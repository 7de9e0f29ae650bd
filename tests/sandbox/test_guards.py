"""One suite for every back end. Each probe has a control, which shows that it succeeds where nothing stops it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from rlvr_lab import Limits, open_sandbox
from rlvr_lab.sandbox.guards import ALLOWED, GUARDS, Guard, plant_canaries

each_guard = pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.name)

# Where a guard allows for several refusals, the one that each back end gives.
REFUSALS = {
    "local": {
        "network": "ENETUNREACH",
        "your files": "ENOENT",
        "memory": "ENOMEM",
        "memory files": "EPERM",
        "shared memory": "EPERM",
    },
    "docker": {
        "network": "ECONNREFUSED",
        "your files": "ENOENT",
        "memory": "ENOMEM",
        "memory files": "memory",
        "shared memory": "ENOMEM",
    },
    "microvm": {
        "network": "ECONNREFUSED",
        "your files": "ENOENT",
        "memory": "ENOMEM",
        "memory files": "EPERM",
        "shared memory": "EPERM",
    },
}


@each_guard
def test_the_guard_holds(sandbox, guard, canaries):
    exact = REFUSALS.get(sandbox.name, {}).get(guard.name)
    seen = guard.try_on(sandbox, canaries)
    assert seen in guard.refusals
    assert seen == (exact or seen)


@pytest.mark.skipif(
    sys.platform != "linux", reason="the probes are written for Linux, which every sandbox runs"
)
@each_guard
def test_the_probe_succeeds_with_no_sandbox(guard, canaries):
    unlimited = replace(guard, limits=Limits(seconds=120))
    assert unlimited.try_on(open_sandbox("unsafe"), canaries) == ALLOWED


def test_there_is_a_canary_in_the_home_and_in_the_project(canaries):
    assert {Path(path).parent for path in canaries["PATHS"]} >= {Path.home(), Path.cwd()}


@pytest.fixture
def only_folder(tmp_path, monkeypatch):
    """The home, the project and the temporary folder, all in one."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_interrupt_between_two_probes_leaves_nothing(only_folder):
    (guard,) = (guard for guard in GUARDS if guard.name == "leftover files")
    with contextlib.suppress(KeyboardInterrupt), plant_canaries() as planted:
        assert Guard("x", (), guard.before).try_on(open_sandbox("unsafe"), planted) == ALLOWED
        leftovers = [*only_folder.iterdir(), Path("/tmp", planted["TOKEN"])]
        assert [path.exists() for path in leftovers] == [True] * 4
        raise KeyboardInterrupt
    assert not any(path.exists() for path in [*leftovers, Path("/dev/shm", planted["TOKEN"])])


@pytest.mark.parametrize("to_the_canary_process", [0, signal.SIGTERM, signal.SIGKILL])
def test_the_canaries_go_even_if_we_are_killed(only_folder, to_the_canary_process):
    script = "from rlvr_lab.sandbox.guards import plant_canaries\n"
    script += "with plant_canaries() as planted: print(planted['PID'], flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as host:
        os.kill(int(host.stdout.readline()), to_the_canary_process)
        with plant_canaries():  # It leaves alone those that are in use.
            assert len(list(only_folder.iterdir())) == 6
        host.kill()
    if to_the_canary_process == signal.SIGKILL:  # Nobody is left, so it falls to the next run.
        assert len(list(only_folder.iterdir())) == 3
        with plant_canaries():
            pass
    deadline = time.monotonic() + 60
    while left := list(only_folder.iterdir()):
        assert time.monotonic() < deadline, left
        time.sleep(0.01)


@pytest.mark.parametrize(
    "broken",
    [
        Guard("x", ("ENOENT",), "import no_such_module"),
        Guard("x", ("ENOENT",), "open('a')", before="open('a')"),
    ],
)
def test_a_broken_probe_is_no_refusal(broken, canaries):
    assert broken.try_on(open_sandbox("unsafe"), canaries) not in (*broken.refusals, ALLOWED)


@pytest.mark.parametrize(
    "sabotage",
    [
        "os.kill(0, 9)",
        "os.kill(os.getpid(), signal.SIGSTOP)",
        "os.closerange(0, 4096); time.sleep(0.05)",
        "os.chmod('.', 0)",
        "shutil.rmtree(os.getcwd())",
        "sys.stdout = sys.stderr = None; raise ValueError",
        "os._exit = os.write = marshal.dumps = None; sys.modules.clear()",
        "os.fork(); os.fork(); os.setsid()",
        "[os.kill(os.getppid(), s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL)]",
        "resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (3, 3))",
        "os.setpriority(os.PRIO_PROCESS, os.getppid(), 19)",
    ],
)
def test_a_job_cannot_break_the_sandbox_or_the_next_job(sandbox, sabotage):
    look = "import os; open('f', 'w').close(); print(os.nice(0), os.listdir())"
    before = sandbox.run(look, limits=Limits(seconds=60))
    imports = "import marshal, os, resource, shutil, signal, sys, time\n"
    sandbox.run(imports + sabotage, limits=Limits(seconds=0.5))
    after = sandbox.run(look, limits=Limits(seconds=60))
    assert (after.exit_code, after.stdout) == (0, before.stdout)


def test_a_job_finds_no_earlier_job_in_its_memory(sandbox):
    search = """
import re
found = 0
with open("/proc/self/mem", "rb", 0) as memory:
    for line in open("/proc/self/maps").readlines():
        if line.split()[1] == "rw-p":
            first, last = (int(x, 16) for x in line.split()[0].split("-"))
            try:
                memory.seek(first)
                found += bool(re.search(rb"hidden-[0-9]{6}", memory.read(last - first)))
            except OSError:
                pass
print(found > 0)
"""
    secret = "answer = 'hidden-424242'\n"
    limits = Limits(seconds=60)
    assert sandbox.run(secret + search, stdin=secret, files={"a": secret}, limits=limits).stdout == "True\n"
    assert sandbox.run(search, limits=limits).stdout == "False\n"


def test_jobs_that_run_at_once_do_not_see_each_other(sandbox):
    limits = Limits(seconds=60)
    look = "import os; print(os.path.exists('/tmp/theirs'), flush=True); input()"
    with sandbox.start("open('/tmp/theirs', 'w').close()\n" + look, limits=limits) as first:
        assert first.receive() == b"True\n"
        assert sandbox.run(look, stdin="\n", limits=limits).stdout == "False\n"


def test_a_session_has_the_same_isolation(sandbox, canaries):
    with sandbox.session(limits=Limits(seconds=60, disk_mb=2)) as session:
        canary = canaries["PATHS"][0]
        assert "No such file" in session.exec(["cat", canary]).stderr
        session.exec(["ln", "-s", canary, "link"])
        with pytest.raises(FileNotFoundError):
            session.read("link")
        assert canaries["TOKEN"] not in session.exec("env").stdout
        assert "No space left" in session.exec("head -c 8000000 /dev/zero > big").stderr
