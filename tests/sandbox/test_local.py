"""What is particular to the local sandbox: who starts it, from where, and what is left when things die."""

import ctypes
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import rlvr_lab
from rlvr_lab import Limits, SandboxError, open_sandbox
from rlvr_lab.sandbox.guards import ALLOWED, GUARDS, Guard

ROOMY = Limits(seconds=120)
WAIT = "print(flush=True); import time; time.sleep(600)"


def family():
    """Compare only those that are new: one that another test started may end at any time."""
    return set(psutil.Process().children(recursive=True))


def open_descriptors():
    """What each leads to, not how many there are: another test's thread may close one at any time."""
    with os.scandir("/proc/self/fd") as entries:
        links = {(entry.name, os.path.realpath(entry.path)) for entry in entries}
    return {link for link in links if link[1] != os.path.realpath("/proc/self/fd")}  # Not the listing's own.


def wait_until_gone(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while alive := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("probe", "refusal"),
    [
        ("if libc.unshare(0x10000000): raise OSError(ctypes.get_errno(), '')", "EPERM"),
        ("if libc.ptrace(0, 0, 0, 0): raise OSError(ctypes.get_errno(), '')", "EPERM"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)", "EPERM"),
        ("mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)", "ENODEV"),
        ("open('/proc/1/stat')", "ENOENT"),
        ("socket.socket(socket.AF_UNIX).connect('\\0' + TOKEN)", "ECONNREFUSED"),
        ("[open(str(n), 'w').close() for n in range(2000)]", "ENOSPC"),
        ("[os.dup(0) for _ in range(300)]", "EMFILE"),
    ],
)
def test_a_way_round_the_isolation_is_shut(local, canaries, probe, refusal):
    imports = "import ctypes, mmap, socket; libc = ctypes.CDLL(None, use_errno=True)\n"
    guard = Guard("", (), imports + probe, Limits(seconds=120, disk_mb=1))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + canaries["TOKEN"])
        listener.listen()
        assert guard.try_on(local, canaries) == refusal
        assert guard.try_on(open_sandbox("unsafe"), canaries) == ALLOWED


def test_a_job_has_no_privilege_and_no_descriptor_of_ours(local):
    code = "import os; print(open('/proc/self/status').read(), os.listdir('/proc/self/fd'))"
    said = local.run(code, limits=ROOMY).stdout
    for line in ("CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", "['0', '1', '2', '3']"):
        assert line in said


def test_the_cpu_time_of_short_lived_children_adds_up(local):
    code = """
import os, time
for _ in range(40):
    if not os.fork():
        while time.process_time() < 0.05: pass
        os._exit(0)
    os.wait()
"""
    assert local.run(code, limits=Limits(seconds=120, cpu_seconds=0.3)).status == "timeout"


def test_memory_counts_after_the_first_thread_of_a_process_has_ended(local):
    code = """
import ctypes, os, threading, time
def hold():
    time.sleep(0.1)
    block = b"x" * (30 * 2**20)
    time.sleep(600)
for _ in range(4):
    if not os.fork():
        threading.Thread(target=hold).start()
        ctypes.CDLL(None).pthread_exit(0)
time.sleep(600)
"""
    assert local.run(code, limits=Limits(seconds=60, memory_mb=80)).status == "memory"


def test_pages_that_forks_share_count_once(local):
    code = """
import os, time
block = b"x" * (40 * 2**20)
for _ in range(3):
    os.fork() or (time.sleep(0.2), os._exit(0))
for _ in range(3):
    os.wait()
"""
    assert local.run(code, limits=Limits(seconds=120, memory_mb=80)).exit_code == 0


def test_installed_packages_threads_and_process_pools_work(local):
    code = """
import asyncio, concurrent.futures as futures, packaging.version
with futures.ProcessPoolExecutor(2) as pool:
    print(pool.submit(abs, -1).result(), asyncio.run(asyncio.to_thread(abs, -2)))
"""
    assert local.run(code, limits=ROOMY).stdout == "1 2\n"


def test_a_job_cannot_tell_which_worker_it_has_or_how_many_came_before(local):
    look = "import os; print(os.getpid(), hash('text'))"
    with local.start(WAIT, limits=ROOMY):
        first = local.run(look, limits=ROOMY).stdout
    assert local.run(look, limits=ROOMY).stdout == first


def test_a_job_does_not_repeat_the_setup_of_the_compiler(local):
    """The worker's own objects are frozen, so these are the classes that were built in the fork."""
    code = "import gc; print([each for each in gc.get_objects() if isinstance(each, type)])"
    assert local.run(code, limits=ROOMY).stdout == "[]\n"


def test_the_workers_own_address_space_is_not_taken_from_the_job(local):
    code = """import resource
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
print((resource.getrlimit(resource.RLIMIT_AS)[0] - mapped) / 2**20)"""
    room = float(local.run(code, limits=Limits(seconds=120, memory_mb=64)).stdout)
    assert room == pytest.approx(64, abs=1.3)  # The job itself may have taken one arena of 1 MB.


def test_workers_start_when_needed_and_go_when_closed_or_dropped(local):
    gc.collect()  # Or what earlier tests dropped may close its descriptors in the middle of this one.
    before, descriptors = family(), open_descriptors()
    sandbox = pickle.loads(pickle.dumps(local))
    assert not family() - before
    for _ in range(2):
        assert sandbox.run("print(1)", limits=ROOMY).stdout == "1\n"
        assert family() - before
        sandbox.close()
        assert not family() - before
    sandbox.start(WAIT, limits=ROOMY)
    sandbox.session().write("a", "b")
    del sandbox
    assert not family() - before
    assert open_descriptors() <= descriptors


@pytest.mark.parametrize("depth", [0, 1], ids=["parent", "worker"])
def test_a_killed_worker_is_replaced_and_never_blamed_on_a_job(local, depth):
    before = family()

    def kill():
        ours = family() - before
        (parent,) = (process for process in ours if process.ppid() == os.getpid())
        [parent, *parent.children()][depth].kill()
        wait_until_gone(ours)

    local.run("", limits=ROOMY)
    kill()
    with local.start(WAIT, limits=ROOMY) as job:
        assert job.receive() == b"\n"
        kill()
        with pytest.raises(SandboxError, match="worker stopped"):
            job.finish()
    assert local.run("print(1)", limits=ROOMY).stdout == "1\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_nothing_is_left_when_the_host_dies(local, how, tmp_path):
    job = "import os, time\nif os.fork(): print(flush=True)\nelse: os.setsid()\ntime.sleep(600)"
    script = f"""
import rlvr_lab
sandbox = rlvr_lab.open_sandbox("local")
session = sandbox.session()
session.write("a", "b")
machine = sandbox.machine()
machine.exec("setsid sleep 600 &", seconds=120)
job = sandbox.start({job!r}, limits=rlvr_lab.Limits(seconds=600))
print(job.receive(), flush=True)
job.finish()
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, env=environment) as host:
        assert host.stdout.readline() == b"b'\\n'\n"
        below = psutil.Process(host.pid).children(recursive=True)
        assert len(below) >= 10
        host.send_signal(how)
    wait_until_gone(below)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_the_host_gets_its_own_workers(local):
    with local.start("print(input())", limits=ROOMY) as job:
        fork = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(local.run("exit(7)", limits=ROOMY).exit_code)
        )
        fork.start()
        fork.join()
        job.send(b"still here\n")
        assert (fork.exitcode, job.finish().stdout) == (7, "still here\n")


_FROM_A_PRIVATE_PROJECT = """
import json, sys, rlvr_lab
from rlvr_lab.sandbox.guards import check_guards
with rlvr_lab.open_sandbox("local") as sandbox:
    def last(code):
        result = sandbox.run(code, limits=rlvr_lab.Limits(seconds=120))
        return (result.stdout + result.stderr).splitlines()[-1]
    with sandbox.machine(limits=rlvr_lab.Limits(seconds=120)) as machine:
        machine.exec("echo 'echo forged' > /bin/bash; rm /usr/bin/tac; mkdir -p /app /usr/lib/new; touch /app/a")
        with machine.fork() as fork:
            look = f"id -u; /bin/bash; ls /app /usr/lib/new /usr/bin/tac {sys.prefix}; python -c 'print(1)'"
            said = fork.exec(look).stdout.split()
    again = "import subprocess; subprocess.run(['python', '-c', 'import pyseccomp as p; print(p.__name__)'])"
    print(json.dumps({
        "guards": {report.name: report.held or report.seen for report in check_guards("local")},
        "project": last(f"open({rlvr_lab.__file__!r})"),
        "editable": last("import rlvr_lab"),
        "write": last(f"open({sys.prefix!r} + '/lib/new', 'w')"),
        "limits": last("import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (3, 3))"),
        "python": last(again),
        "installed": last("import extra; print(extra.__name__)"),
        "interpreter": last("import os; os.chmod('/proc/self/exe', os.stat('/proc/self/exe').st_mode)"),
        "machine": said,
    }))
"""


def become(user, *needed):
    """Python may lie in root's home. Show it to the user, in a mount namespace of this process's own."""
    if user == os.geteuid():
        return
    libc, paths = ctypes.CDLL(None), sorted({Path(path).resolve() for path in needed})
    assert libc.unshare(0x20000) == libc.mount(b"", b"/", b"", 0x44000, None) == 0
    sources = {path: b"/proc/self/fd/%d" % os.open(path, os.O_PATH) for path in paths}
    for path, source in sources.items():
        if closed := [above for above in path.parents if above.exists() and not above.stat().st_mode & 1]:
            assert libc.mount(b"tmpfs", bytes(closed[-1]), b"tmpfs", 0, b"mode=755") == 0
        if not path.exists():
            path.mkdir(parents=True)
            assert libc.mount(source, bytes(path), b"", 0x1000, None) == 0
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


@pytest.mark.full
def test_the_machine_suite_passes_for_an_ordinary_user(local):
    user, project = os.geteuid() or 54321, Path(rlvr_lab.__file__).parents[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, user, -1)
        for folder in (Path(__file__).parents[1], project / "rlvr_lab"):
            shutil.copytree(folder, Path(home, folder.name), ignore=shutil.ignore_patterns("__pycache__"))
        Path(home, "pytest.ini").write_text("[pytest]\nmarkers =\n full\n xdist_group\n")
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests/sandbox/test_machines.py", "-k", "local"],
            cwd=home,
            env={
                "HOME": home,
                "PATH": os.defpath,
                "TMPDIR": home,
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            },
            preexec_fn=lambda: become(user, sys.base_prefix, sys.prefix),
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("who", [pytest.param("as we are", marks=pytest.mark.full), "an ordinary user"])
def test_from_a_venv_inside_a_project_inside_a_private_home_inside_tmp(local, who):
    """The installation is editable. Run by root, this covers both kinds of user."""
    import lazy_loader
    import pyseccomp

    user = 54321 if os.geteuid() == 0 and who == "an ordinary user" else os.geteuid()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        project = Path(folder, "project")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
        (packages,) = project.glob(".venv/lib/*/site-packages")
        (packages / "editable.pth").write_text(str(project))
        (packages / "extra.py").touch()
        shutil.copy(pyseccomp.__file__, packages)
        shutil.copytree(Path(lazy_loader.__file__).parent, packages / "lazy_loader")
        shutil.copytree(Path(rlvr_lab.__file__).parent, project / "rlvr_lab")
        for path in (folder, project, *project.rglob("*")):
            os.chown(path, user, -1, follow_symlinks=False)

        done = subprocess.run(
            [project / ".venv/bin/python", "-c", _FROM_A_PRIVATE_PROJECT],
            cwd=project,
            env={
                "HOME": folder,
                "PATH": os.defpath,
                "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            },
            preexec_fn=lambda: become(user, sys.base_prefix),
            capture_output=True,
            text=True,
        )
    assert done.stderr == ""
    seen = json.loads(done.stdout)
    assert seen["guards"] == {guard.name: True for guard in GUARDS}
    assert seen["project"].startswith("FileNotFoundError")
    assert seen["editable"].startswith("ModuleNotFoundError")
    assert seen["write"].startswith("OSError: [Errno 30]")
    assert seen["limits"].startswith("PermissionError")
    assert (seen["python"], seen["installed"]) == ("pyseccomp", "extra")
    assert seen["interpreter"].startswith("PermissionError" if user == 0 else "OSError: [Errno 30]")
    assert seen["machine"] == ["0", "forged", "/app:", "a", "/usr/lib/new:", "1"]


def test_where_namespaces_are_forbidden_it_says_so(local):
    script = """
import errno, pyseccomp, rlvr_lab
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
rules.load()
rlvr_lab.open_sandbox("local")
"""
    last = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "NoSandbox" in last
    assert "unshare: Operation not permitted" in last
    assert "use docker" in last
