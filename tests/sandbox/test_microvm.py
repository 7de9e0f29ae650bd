"""What is particular to microvm. test_protocol.py, test_guards.py and test_machines.py hold it to the rest."""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rlvr_lab import Limits, NoSandbox, SandboxError, doctor, open_sandbox
from rlvr_lab.sandbox import Unsupported, guards
from rlvr_lab.sandbox.docker import relay
from rlvr_lab.sandbox.microvm import Guest, MicroVMSandbox, image_folder, qemu
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import CodeVerifier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="microvm needs Linux")

IMAGE = image_folder()  # Now, before the tests are given a cache folder of their own.
ROOMY = Limits(seconds=300)


@pytest.fixture(scope="module")
def microvm():
    try:
        sandbox = MicroVMSandbox(image=IMAGE)
    except NoSandbox as error:
        pytest.skip(str(error))
    with sandbox:
        yield sandbox


def process_of(machine):
    return psutil.Process(machine._guest.vm.process.pid)


def test_a_refusal_says_how_to_get_qemu_and_the_image(tmp_path, monkeypatch):
    monkeypatch.setenv("RLVR_MICROVM_IMAGE", str(tmp_path / "my image"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoSandbox, match=r"apt install qemu-system-x86.* bash \S+ '.*/my image'$") as refusal:
        open_sandbox("microvm")
    assert Path(str(refusal.value).partition(" bash ")[2].split()[0]).is_file()
    assert doctor._microvm() is None


def test_the_image_is_looked_for_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("RLVR_MICROVM_IMAGE", raising=False)
    monkeypatch.setenv("RLVR_CACHE", str(tmp_path))
    assert image_folder() == tmp_path / "microvm"


@pytest.fixture
def fake_guest(tmp_path):
    """A function from a guest's words to a `Guest`. In place of QEMU is a script that says them."""
    started = []

    def saying(words, *, then="time.sleep(600)"):
        script = f"""
import os, sys, time
out = int(next(word for word in sys.argv if "id=out" in word).partition("fd=")[2])
say = lambda: open(out, "wb", closefd=False).write({words!r})
os.read(int(next(word for word in sys.argv if "id=in" in word).partition("fd=")[2]), 1)
say()
{then}
"""
        (tmp_path / "guest.py").write_text(script)
        started.append(qemu.VM([sys.executable, "-S", str(tmp_path / "guest.py")], []))
        return Guest(started[-1], is_machine=True)

    yield saying
    for vm in started:
        vm.close()


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (relay.encode(relay.ENDED, b'["exited", 3, NaN]'), ("exited", 3)),
        (relay.encode(relay.ENDED, b'["exited", null]'), ("killed", None)),
        (relay.encode(relay.ENDED, b'["exited", 0.5]'), ("killed", None)),
        (relay.encode(relay.ENDED, b'["timeout", 0]'), ("killed", None)),
        (relay.encode(relay.ENDED, b"[" * 10**4), ("killed", None)),
        (relay.encode(99), ("killed", None)),
        (b"00000000", ("killed", None)),
        (b"no message", ("killed", None)),
        (relay.encode(relay.STDOUT, bytes(2**18)), ("killed", None)),
        (relay.encode(relay.STDERR, b"x" * 11), ("output", None)),
    ],
    ids=range(10),
)
def test_the_host_believes_only_what_a_sound_guest_could_say(fake_guest, words, ending):
    result = fake_guest(words).start((), Limits(seconds=300, output_bytes=10)).finish()
    assert (result.status, result.exit_code) == ending
    assert len(result.stderr) <= 10
    assert 0 < result.seconds < 360


@pytest.mark.parametrize("then", ["time.sleep(600)", "while True: say()"], ids=["silent", "chatty"])
def test_a_guest_that_never_ends_a_command_is_killed(fake_guest, monkeypatch, then):
    monkeypatch.setattr("rlvr_lab.sandbox.microvm.SLACK_SECONDS", 0.1)
    guest = fake_guest(relay.encode(relay.TAKEN), then=then)
    assert guest.start((), Limits(seconds=0.1)).finish().status == "timeout"
    assert guest.vm.process.returncode == -signal.SIGKILL
    assert guest.start((), ROOMY).finish().status == "killed"


def test_an_interrupt_kills_the_vm(fake_guest, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    guest = fake_guest(b"")
    monkeypatch.setattr(guest.vm, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        guest.start((), ROOMY).finish()
    assert guest.vm.process.returncode == -signal.SIGKILL


def test_a_vm_dies_with_an_owner_that_is_killed():
    """The stand-in for QEMU listens to nothing, as a guest that has been taken over would not."""
    from rlvr_lab.sandbox.jail.isolation import pidfd_open

    owner = """
import sys
from rlvr_lab.sandbox.microvm.qemu import VM
vm = VM([sys.executable, "-Sc", "import time; time.sleep(600)"], [])
print(vm.process.pid, flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", owner], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        ended = pidfd_open(int(process.stdout.readline()))
        assert not select.select([ended], [], [], 0)[0]
        process.kill()
    assert select.select([ended], [], [], 120)[0]
    os.close(ended)


@pytest.mark.full
def test_it_has_a_kernel_of_its_own_and_no_network_device(microvm):
    boot = "/proc/sys/kernel/random/boot_id"
    with microvm.machine(limits=ROOMY) as machine:
        said = machine.exec(f"uname -r; cat {boot}; ls /sys/class/net; cat /sys/bus/virtio/devices/*/device")
        status = Path(f"/proc/{process_of(machine).pid}/status").read_text()
        assert process_of(machine).environ() == {}
    kernel, boot_id, *devices = said.stdout.split()
    assert kernel == microvm.describe()["kernel"] != os.uname().release
    assert boot_id != Path(boot).read_text().strip()
    assert sorted(devices) == ["0x0002", "0x0003", "lo"]  # A disk and a serial line.
    assert "Seccomp:\t2" in status
    assert microvm.describe()["accelerator"] in ("kvm", "emulated")
    with pytest.raises(Unsupported, match="no network device"):
        microvm.machine(network=True)


@pytest.mark.full
def test_copies_share_no_kernel_state_and_no_random_numbers_and_know_the_time(microvm):
    look = "cat /proc/sys/kernel/domainname; echo used > /proc/sys/kernel/domainname; od -An -N8 -tx8 /dev/urandom"
    seen = []
    for _ in range(2):
        before = time.time()
        with microvm.machine(limits=ROOMY) as machine:
            *words, now = machine.exec(f"{look}; date +%s").stdout.split()
        assert before - 1 <= int(now) <= time.time() + 1
        seen.append(words)
    assert seen[0][0] == seen[1][0] == "(none)"
    assert seen[0][1] != seen[1][1]


@pytest.mark.full
def test_root_cannot_write_to_the_image(microvm):
    with microvm.machine(limits=ROOMY) as machine:
        assert machine.exec("head -c 1 /dev/vda").stdout == "\0"
        assert "not permitted" in machine.exec("head -c 512 /dev/zero > /dev/vda").stderr


@pytest.mark.full
def test_a_guest_that_crashes_its_kernel_has_only_itself_to_blame(microvm):
    with microvm.machine(limits=ROOMY) as machine:
        process = process_of(machine)
        assert machine.exec("echo c > /proc/sysrq-trigger").status == "killed"
        assert machine.exec("true").status == "killed"
        with pytest.raises(OSError, match="Input/output"):
            machine.read("/etc/passwd")
        assert not process.is_running()


@pytest.mark.full
def test_qemu_killed_from_outside_is_a_fault_of_the_sandbox(microvm):
    with microvm.machine(limits=ROOMY) as machine:
        process_of(machine).kill()
        with pytest.raises(SandboxError, match="was killed"):
            machine.exec("true")


@pytest.mark.full
def test_closing_stops_every_vm_and_a_pickled_sandbox_works(microvm):
    with pickle.loads(pickle.dumps(microvm)) as copy:
        assert copy.describe() == microvm.describe()
        process = process_of(machine := copy.machine(limits=ROOMY))
    assert not process.is_running()
    machine.close()


@pytest.mark.full
def test_the_code_verifier_grades_in_it(microvm):
    verifier = CodeVerifier(sandbox=microvm, timeout=120)
    task = Task(prompt="Write double(x).", tests=["assert double(2) == 4"])
    completions = [f"```python\ndef double(x):\n    return {body}\n```" for body in ("2 * x", "x")]
    assert [score.status for score in verifier.batch(completions, [task] * 2)] == ["pass", "fail"]


@pytest.mark.full
def test_doctor_says_how_it_runs_and_names_an_image_that_does_not_boot(microvm, tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "GUARDS", guards.GUARDS[:1])
    monkeypatch.setenv("RLVR_MICROVM_IMAGE", str(IMAGE))
    finding = doctor._microvm()
    assert finding.status == "ok"
    assert microvm.describe()["accelerator"] in finding.detail
    assert "guards that hold: network" in finding.detail

    for name in ("kernel", "initrd", "root.img", "id"):
        (tmp_path / name).write_text("broken")
    monkeypatch.setenv("RLVR_MICROVM_IMAGE", str(tmp_path))
    finding = doctor._microvm()
    assert finding.status == "warn"
    assert "did not start (qemu" in finding.fix
