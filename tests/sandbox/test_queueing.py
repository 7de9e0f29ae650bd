"""Time spent waiting for a core is not a job's own."""

import contextlib
import os
import subprocess
import sys

import pytest

from rlvr_lab import Limits, open_sandbox
from rlvr_lab.sandbox.fusion import FusionSandbox
from tests.sandbox.fusion_server import fusion_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who waits for a core")
LIMITS = Limits(seconds=0.5)
CROWD = """
import os, threading, time
os.sched_setaffinity(0, {{{core}}})
def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
def in_thread(seconds):
    thread = threading.Thread(target=work, args=(seconds,)); thread.start(); thread.join()
def in_child(seconds):
    os.fork() or (work(seconds), os._exit(0)); os.wait()
"""
SPIN = """
import os, select
os.sched_setaffinity(0, {{{core}}})
print(flush=True)
while not select.select([0], [], [], 0)[0]: pass
"""
WORK = {
    "a thread": "in_thread(0.2)",
    "a child": "in_child(0.2)",
    "many children": "for _ in range(20): in_child(0.008)",
}


@contextlib.contextmanager
def crowded():
    """Gives the start of a job that shares its core with busy loops."""
    core = max(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        command, pipe = [sys.executable, "-S", "-c", SPIN.format(core=core)], subprocess.PIPE
        for _ in range(3):  # A session each, as the kernel may share a core out by session.
            loop = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            stack.enter_context(loop).stdout.readline()
        yield CROWD.format(core=core)


@pytest.mark.parametrize("work", WORK)
def test_work_is_not_timed_out_for_queueing_wherever_it_is_done(local, work):
    local.run("")
    with crowded() as start:
        result = local.run(start + WORK[work], limits=LIMITS)
    assert (result.status, result.exit_code) == ("exited", 0)


@pytest.mark.parametrize("idling", ["time.sleep(600)", "in_thread(600)"])
def test_sleeping_and_spinning_still_are(local, idling):
    with crowded() as start:
        result = local.run(start + idling, limits=Limits(seconds=0.2, cpu_seconds=600))
    assert result.status == "timeout"
    assert result.seconds < 20


@pytest.mark.full
@pytest.mark.parametrize("name", ["unsafe", "fusion", "machine"])
def test_the_other_clocks_agree(local, name):
    with contextlib.ExitStack() as stack:
        if name == "machine":
            machine = stack.enter_context(local.machine(limits=Limits(seconds=1.2)))
            result = machine.exec(["python3", "-"], stdin=stack.enter_context(crowded()) + "in_thread(0.5)")
        else:
            url = stack.enter_context(fusion_server()).url
            sandbox = FusionSandbox(url=url) if name == "fusion" else open_sandbox(name)
            result = sandbox.run(
                stack.enter_context(crowded()) + "in_thread(0.4)", limits=Limits(seconds=1.5)
            )
    assert (result.status, result.exit_code) == ("exited", 0)
