"""QEMU, seen from the host. The image boots once for each size of VM, and every VM is a copy of that moment."""

import contextlib
import ctypes
import fcntl
import functools
import json
import mmap
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlvr_lab.process import BadMessage, Bootstrap
from rlvr_lab.sandbox.docker import relay
from rlvr_lab.sandbox.docker.container import ENVIRONMENT
from rlvr_lab.sandbox.protocol import Limits, SandboxError
from rlvr_lab.sandbox.supervisor import CHUNK

PROGRAM = "qemu-system-x86_64"
WAIT_SECONDS = 300
"""For a guest that has run nobody's code yet. An emulated boot on a busy host is slow."""
_KERNEL = "console=ttyS0 quiet panic=-1 reboot=t cryptomgr.notests"
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_READ_THE_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret
_OWN_MB = 192  # The kernel's, and the first process's.
_LEAST_MB = 4096  # So that one boot serves jobs and a Harbor task's defaults. Untouched memory costs nothing.
_GUEST = Bootstrap("rlvr_lab.sandbox.microvm.guest:main")
_booting = threading.Lock()


def template(image: Path, image_id: str, limits: Limits) -> "Template":
    """A VM's memory holds its files too. Sizes go up in powers of two, as each costs a boot."""
    needed = (limits.memory_mb + limits.disk_mb) * 33 // 32 + _OWN_MB
    with _booting:
        return _boot(image, image_id, max(_LEAST_MB, 2 ** (needed - 1).bit_length()))


@functools.cache
def _boot(image: Path, _image_id: str, megabytes: int) -> "Template":
    for accelerator in _accelerators():
        try:
            return Template(image, accelerator, megabytes)
        except SandboxError as error:
            fault = error
    raise fault


class VM:
    """One QEMU, and the connection to its guest. It is killed on `close`, or when its owner ends in any way."""

    def __init__(self, arguments: list[str], files: list[int]) -> None:
        self.closed, self._unread = False, bytearray()
        pairs = {name: socket.socketpair() for name in ("in", "out", "monitor")}
        self._input, self._output, self._monitor = (ours for ours, _ in pairs.values())
        theirs = {name: pair[1].detach() for name, pair in pairs.items()}
        (theirs["life"], life), (log, theirs["log"]) = os.pipe(), os.pipe()
        self._life, self._log, self._owner = os.fdopen(life, "wb"), os.fdopen(log, "rb"), os.getpid()
        devices = [f"-chardev socket,id={name},fd={theirs[name]}" for name in pairs]
        try:
            self.process = subprocess.Popen(
                [*arguments, *" ".join(devices).split()],
                stdin=subprocess.DEVNULL,
                stdout=theirs["log"],
                stderr=theirs["log"],
                pass_fds=[*files, *theirs.values()],
                env={},
                start_new_session=True,  # Ctrl-C is for its owner, who then closes it.
            )
            # The kernel itself kills it when the pipe's other end closes, so a guest has no say in that.
            fcntl.fcntl(theirs["life"], fcntl.F_SETOWN, self.process.pid)
            fcntl.fcntl(theirs["life"], fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs["life"], fcntl.F_SETFL, os.O_ASYNC)
        except OSError as error:
            raise SandboxError(f"QEMU did not start ({error}).") from error
        finally:
            for descriptor in theirs.values():
                os.close(descriptor)

    def send(self, data: bytes, seconds: float = WAIT_SECONDS) -> None:
        """Raises OSError if the guest has gone, or does not listen in time."""
        self._input.settimeout(max(seconds, 0.001))
        self._input.sendall(data)

    def receive(self, seconds: float = WAIT_SECONDS) -> tuple[int, bytes]:
        """The next message. Raises OSError if the guest has gone, is silent for so long, or sends something else."""
        deadline = time.monotonic() + seconds
        while not (message := self._take_message()):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("it does not answer")
            self._output.settimeout(left)
            if not (data := self._output.recv(CHUNK)):
                raise ConnectionError("it has stopped")
            self._unread += data
        return message

    def _take_message(self) -> tuple[int, bytes] | None:
        try:
            return next(relay.decode(self._unread), None)
        except BadMessage as error:
            raise OSError(str(error)) from None

    def is_silent(self) -> bool:
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        return not self._unread and not poll.poll(0)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Until a guest has run somebody's code, whatever goes wrong is a fault of ours."""
        try:
            yield
        except OSError as error:
            self.process.kill()
            self.process.wait()
            lines = self._log.read1().decode(errors="replace").splitlines()
            causes = [line for line in lines if any(word in line for word in ("Error", "qemu", "panic"))]
            self.close()
            raise SandboxError(f"A microVM did not start ({[*causes, str(error)][0].strip()}).") from None
        except BaseException:
            self.close()
            raise

    def migrate(self, command: str) -> socket.socket:
        """Have QEMU save or load all its state but the memory, over the socket that this returns."""
        ours, theirs = socket.socketpair()
        shared = {"capabilities": [{"capability": "x-ignore-shared", "state": True}]}
        for end in (ours, self._monitor):
            end.settimeout(WAIT_SECONDS)
        with theirs, self._monitor.makefile("rb") as answers:
            for name, arguments in (
                ("qmp_capabilities", {}),
                ("migrate-set-capabilities", shared),
                ("getfd", {"fdname": "state"}),
                (command, {"uri": "fd:state"}),
            ):
                message = json.dumps({"execute": name, "arguments": arguments}).encode()
                socket.send_fds(self._monitor, [message], [theirs.fileno()] if name == "getfd" else [])
                answer = next((line for line in answers if line.startswith((b'{"return', b'{"error'))), b"")
                if not answer.startswith(b'{"return'):
                    raise ConnectionError(f"QEMU refused {name}: {answer.decode()}")
        return ours

    def close(self) -> None:
        self.closed = True
        if self._owner == os.getpid():  # Not in a fork, where it is the parent's.
            self.process.kill()
            self.process.wait()
        for end in (self._input, self._output, self._monitor, self._log, self._life):
            end.close()


class Template:
    """A guest that has booted and started `guest.main`, saved before it met any job.

    Its memory is a file with no name. Copies map that privately, so none sees what another writes.
    """

    def __init__(self, image: Path, accelerator: str, megabytes: int) -> None:
        self._memory = tempfile.TemporaryFile()  # noqa: SIM115
        self._memory.truncate(megabytes * 2**20)
        # Open for good, so that building the image again cannot change the disk under a copy.
        self._disk = (image / "root.img").open("rb")
        self._arguments = _arguments(accelerator, megabytes)
        # An emulated kernel cannot time its own clock, and hangs in trying.
        clock = [] if accelerator == "kvm" else [f"tsc_early_khz={_counter_khz()}", "tsc=reliable"]
        boot = ["-kernel", str(image / "kernel"), "-initrd", str(image / "initrd")]
        self._arguments += [*boot, "-append", " ".join([_KERNEL, *clock, *ENVIRONMENT])]
        vm = self._launch("on")
        with contextlib.closing(vm), vm.starting():
            vm.send(_GUEST.program().encode() + b"\n")
            self.facts = {"accelerator": accelerator, **json.loads(vm.receive()[1])}
            with vm.migrate("migrate") as stream, stream.makefile("rb") as state:
                self._state = state.read()

    def copy(self, role: dict[str, Any]) -> VM:
        """A new VM, told what to be. It gets the time, and random numbers that no other copy has."""
        vm = self._launch("off", "-incoming", "defer")
        with vm.starting():
            with vm.migrate("migrate-incoming") as stream:
                stream.sendall(self._state)
            role = {**role, "time": time.time(), "seed": os.urandom(32).hex()}
            vm.send(relay.encode(relay.START, json.dumps(role).encode()))
            vm.receive()
        return vm

    def _launch(self, share: str, *more: str) -> VM:
        memory, disk = self._memory.fileno(), self._disk.fileno()
        size = os.fstat(memory).st_size
        files = [
            *(
                "-object",
                f"memory-backend-file,id=ram,size={size},mem-path=/dev/fd/{memory},share={share},reserve=off",
            ),
            *("-drive", f"id=root,file=/dev/fd/{disk},format=raw,if=none,readonly=on"),
        ]
        return VM([*self._arguments, *files, *more], [memory, disk])


def _accelerators() -> list[str]:
    """What to try, in order."""
    has_kvm = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    return ["kvm", "emulated"] if has_kvm and os.access("/dev/kvm", os.R_OK | os.W_OK) else ["emulated"]


def _arguments(accelerator: str, megabytes: int) -> list[str]:
    processor = "kvm -cpu host" if accelerator == "kvm" else "tcg,tb-size=128 -cpu qemu64"
    options = f"""
        -M microvm,rtc=on,memory-backend=ram -m {megabytes} -accel {processor}
        -nodefaults -no-user-config -display none -no-reboot -nic none -sandbox {_SECCOMP}
        -device virtio-blk-device,drive=root -device virtio-serial-device,max_ports=3
        -device virtserialport,nr=1,chardev=in -device virtserialport,nr=2,chardev=out
        -mon chardev=monitor,mode=control -serial stdio
    """
    return [shutil.which(PROGRAM) or PROGRAM, *options.split()]


def _counter_khz() -> int:
    """How fast this processor's time-stamp counter runs, which is an emulated guest's clock. Linux does not say."""
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(_READ_THE_COUNTER)
    count: Callable[[], int] = ctypes.CFUNCTYPE(ctypes.c_uint64)(
        ctypes.addressof(ctypes.c_char.from_buffer(code))
    )

    def reading() -> tuple[int, int]:
        """The least disturbed of a few."""
        tries = [(count(), time.monotonic_ns(), count()) for _ in range(20)]
        return min(tries, key=lambda seen: abs(seen[2] - seen[0]))[:2]

    first_count, first_time = reading()
    time.sleep(0.05)
    last_count, last_time = reading()
    return (last_count - first_count) * 10**6 // (last_time - first_time)
