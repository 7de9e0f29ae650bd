"""What is particular to local machines, and to the archives that pass between machines."""

import io
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rlvr_lab
from rlvr_lab import Limits, NoSandbox, SandboxError, open_sandbox
from rlvr_lab.sandbox import Image
from rlvr_lab.sandbox.machines import keep_only

ROOMY = Limits(seconds=120)


@pytest.fixture(scope="module")
def shared():
    """One for most tests, as a sandbox's first machine is its slowest."""
    try:
        sandbox = open_sandbox("local")
    except NoSandbox as error:
        pytest.skip(str(error))
    with sandbox:
        yield sandbox


@pytest.fixture
def machine(shared):
    with shared.machine(limits=ROOMY) as machine:
        yield machine


def family():
    return set(psutil.Process().children(recursive=True))


def test_it_has_no_secret_no_project_and_no_installed_package(machine):
    for path in ("/etc/shadow", rlvr_lab.__file__, pytest.__file__, "/sys/kernel", "/proc/1"):
        assert os.path.exists(path)  # noqa: PTH110
        assert machine.exec(["ls", "-d", path]).stderr.endswith("No such file or directory\n")
    packages = "import os, site; print([n for p in site.getsitepackages() if os.path.isdir(p) for n in os.listdir(p)])"
    assert machine.exec(["python3", "-c", packages]).stdout == "[]\n"
    assert sorted(line.split("=")[0] for line in machine.exec(["env"]).stdout.split()) == [
        "HOME",
        "LANG",
        "PATH",
    ]


@pytest.mark.parametrize(
    ("call", "refusal"),
    [
        ("libc.unshare(0x10000000)", "EPERM"),
        ("libc.mount(b'tmpfs', b'/mnt', b'tmpfs', 0, None)", "EPERM"),
        ("libc.umount2(b'/usr/lib', 2)", "EPERM"),
        ("libc.chroot(b'/tmp')", "EPERM"),
        ("libc.setuid(1)", "EINVAL"),
        ("libc.open(b'/proc/self/oom_score_adj', 1)", "EROFS"),
        ("libc.chmod(b'/dev/null', 0o666)", "EROFS"),
    ],
)
def test_its_root_has_no_power_over_its_isolation(machine, call, refusal):
    probe = "import ctypes, errno; libc = ctypes.CDLL(None, use_errno=True)\n"
    probe += f"print({call}, errno.errorcode[ctypes.get_errno()])"
    assert machine.exec(["python3", "-c", probe]).stdout == f"-1 {refusal}\n"


def test_a_command_has_few_capabilities_and_no_descriptor_of_ours(machine):
    said = machine.exec("cat /proc/self/status; echo $(ls /proc/self/fd)").stdout
    for line in (
        "CapPrm:\t00000000000004fb",
        "CapBnd:\t00000000000004fb",
        "Seccomp:\t2",
        "\n0 1 2 3\n",
    ):
        assert line in said
    ignored = int(said.partition("SigIgn:")[2].split()[0], 16)
    assert ignored & ~(0b11 << 31) == 0  # Signals 32 and 33 are the C library's own, which `make` ignores.


def test_a_file_with_no_end_is_refused_unread(machine):
    machine.exec("ln -s /dev/zero endless")
    with pytest.raises(OSError, match="Invalid argument"):
        machine.read("endless")


def test_a_terminal_can_be_opened(machine):
    assert (
        machine.exec(["python3", "-c", "import os; print(os.ttyname(os.openpty()[1]))"]).stdout
        == "/dev/pts/0\n"
    )


def test_a_link_where_the_system_was_is_not_followed_when_a_fork_starts(machine):
    swap = "import os; os.rename('/usr', '/moved'); os.mkdir('/usr'); os.symlink('/proc', '/usr/bin')"
    assert machine.exec(["python3", "-c", swap]).exit_code == 0
    with machine.fork() as fork:
        assert fork.exec(["/usr/bin/true"]).exit_code == 127
        assert fork.read("/proc/version").startswith(b"Linux")


def test_the_image_does_not_count_against_the_disk_but_a_snapshot_does(shared, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM rlvr-base\nRUN head -c 3000000 /dev/zero > image\n")
    with shared.machine(Image(context=tmp_path), limits=Limits(seconds=120, disk_mb=1)) as machine:
        machine.write("a", bytes(700_000))
        with machine.fork() as fork, pytest.raises(OSError, match="No space left"):
            fork.write("b", bytes(700_000))


def test_each_machine_has_its_own_count_of_processes(shared):
    limits = Limits(seconds=120, processes=4)
    with shared.machine(limits=limits) as first, shared.machine(limits=limits) as second:
        for machine in (first, second):
            assert machine.exec("for n in 1 2 3; do sleep 600 & done").exit_code == 0
        assert first.exec("sleep 600 &").exit_code != 0


def test_closing_ends_a_command_that_another_thread_waits_for(machine):
    before = family()
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(machine.exec, ["sleep", "600"])
        while not (started := family() - before):
            assert not running.done()
            time.sleep(0.01)
        machine.close()
        assert running.result().status == "killed"
    assert not any(process.is_running() for process in started)


def test_an_interrupt_ends_the_command_and_the_machine_goes_on(machine, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("rlvr_lab.sandbox.base.PipedJob._pump", interrupt)
        with pytest.raises(KeyboardInterrupt):
            machine.exec(["sleep", "600"])
    assert machine.exec("echo $$ /proc/[0-9]*").stdout.split() == ["3", "/proc/3"]


@pytest.mark.full
def test_nothing_outlasts_the_sandbox_and_it_starts_afresh(local):
    before, descriptors = family(), psutil.Process().num_fds()
    for _ in range(2):
        machine = local.machine(limits=ROOMY)
        machine.exec("setsid sleep 600 &")
        snapshot = machine.snapshot()
        local.close()
        assert family() <= before
        assert psutil.Process().num_fds() <= descriptors
        for use in (lambda: machine.exec("true"), snapshot.start):  # noqa: B023
            with pytest.raises(SandboxError, match="closed"):
                use()


@pytest.mark.full
def test_being_killed_from_outside_is_a_fault_of_the_sandbox(local):
    before = family()
    machine = local.machine(limits=ROOMY)
    ours = family() - before
    (parent,) = (process for process in ours if process.ppid() == os.getpid())
    (starter,) = parent.children()
    starter.kill()
    while parent.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    with pytest.raises(SandboxError, match="killed from outside"):
        machine.exec("true")
    assert local.machine(limits=ROOMY).exec("echo").stdout == "\n"


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can mount")
def test_a_system_folder_with_a_mount_inside_is_read_only(local):
    """As under WSL, and in containers that are given a GPU's drivers."""
    script = """
import ctypes, os, rlvr_lab
libc = ctypes.CDLL(None)
assert libc.unshare(0x20000) == libc.mount(b"", b"/", b"", 0x44000, None) == 0
assert libc.mount(b"/usr/bin/tac", b"/usr/bin/tac", b"", 0x1000, None) == 0
machine = rlvr_lab.open_sandbox("local").machine(limits=rlvr_lab.Limits(seconds=120))
print(machine.exec("touch /usr/lib/new /usr/bin/new").stderr, end="")
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert said.stdout == "touch: cannot touch '/usr/bin/new': Read-only file system\n", said.stderr


def test_a_forged_archive_keeps_only_what_was_asked_for():
    entries = [
        ("app", tarfile.DIRTYPE, ""),
        ("app/good", tarfile.REGTYPE, ""),
        ("app/link", tarfile.SYMTYPE, "/usr/bin"),
        ("app/same", tarfile.LNKTYPE, "app/good"),
        ("app/link/python3", tarfile.REGTYPE, ""),
        ("app/link", tarfile.DIRTYPE, ""),
        ("app", tarfile.SYMTYPE, "/"),
        ("app/..", tarfile.DIRTYPE, ""),
        ("app/../logs/reward.txt", tarfile.REGTYPE, ""),
        ("/app/absolute", tarfile.REGTYPE, ""),
        ("application", tarfile.REGTYPE, ""),
        ("app/answers", tarfile.LNKTYPE, "tests/expected.txt"),
        ("app/disk", tarfile.BLKTYPE, ""),
    ]
    forged = io.BytesIO()
    with tarfile.open(fileobj=forged, mode="w") as tar:
        for name, kind, target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    with tarfile.open(fileobj=io.BytesIO(keep_only(forged.getvalue(), ["app"]))) as tar:
        assert [(member.name, member.type, member.linkname) for member in tar] == entries[:4]
    with pytest.raises(OSError, match="broken archive"):
        keep_only(b"forged\n" * 200, ["app"])
