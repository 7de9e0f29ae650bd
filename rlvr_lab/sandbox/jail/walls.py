"""The namespaces and the read-only root that a worker builds around itself."""

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr_lab.sandbox.jail import NOBODY, layout
from rlvr_lab.sandbox.jail.program import WORK

SYSTEM = [
    *("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/nix/store"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "include")),
]
_CUDA = ["/usr/local/cuda", "/usr/local/nvidia", "/opt/cuda"]
# A shared mapping of the real /dev/zero is memory that no limit counts. /dev/full reads alike and cannot be mapped.
DEVICES = {"null": "null", "zero": "full", "full": "full", "random": "random", "urandom": "urandom"}
LINKS = {
    "shm": "/tmp",
    "fd": "/proc/self/fd",
    **{name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))},
}
_ETC = {
    "passwd": f"nobody:x:{NOBODY}:{NOBODY}::{WORK}:/bin/sh\n",
    "group": f"nogroup:x:{NOBODY}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}

# From the kernel's headers. These are the same on x86-64 and Arm.
_NEW_USER, _NEW_MOUNT, _NEW_PID, _NEW_NET = 0x10000000, 0x20000, 0x20000000, 0x40000000
_NEW_IPC, _NEW_UTS, _NEW_CGROUP = 0x8000000, 0x4000000, 0x2000000
NOSUID, NODEV, NOEXEC, REMOUNT, BIND, RECURSIVE, PRIVATE = 2, 4, 8, 32, 0x1000, 0x4000, 0x40000
_DETACH = 2
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _ATTR_READ_ONLY_NOSUID = 442, -100, 0x8000, 3
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_SET_DEATH_SIGNAL, _SET_DUMPABLE, _SET_SECCOMP, _NO_NEW_PRIVILEGES = 1, 4, 22, 38
_DROP_BOUND, _AMBIENT, _RAISE = 24, 47, 2
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)

libc = ctypes.CDLL(None, use_errno=True)
_prctl, _capset = libc.prctl, libc.capset
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), kind.encode()
    check(libc.mount(*names, ctypes.c_ulong(flags), options.encode()), f"mount {source}")


def pidfd_open(pid: int) -> int:
    """By number, as a Python that was built for an old glibc (conda's, uv's) has no pidfd call, nor has that glibc."""
    descriptor: int = libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))
    check(descriptor, "pidfd_open")
    return descriptor


def pidfd_send_signal(descriptor: int, number: int) -> None:
    check(
        libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0))), "pidfd_send_signal"
    )


def enter_namespaces(*, network: bool = False) -> None:
    """The next child of this process is process 1 of a machine that has no network, or else shares ours."""
    flags = _NEW_USER | _NEW_MOUNT | _NEW_PID | _NEW_IPC | _NEW_UTS | _NEW_CGROUP
    check(libc.unshare(flags if network else flags | _NEW_NET), "unshare")


def become_process_one(descriptor: int, *, network: bool = False) -> tuple[socket.socket, bytes]:
    """Return, in new namespaces, the socket to the host and the filter that it sent."""
    host = socket.socket(fileno=os.dup(descriptor))  # A low number, which each job is sure to close.
    host.setblocking(True)
    if os.environ.pop("RLVR_RESTARTED", ""):  # Its mount has served, and would be in the way of an overlay.
        check(libc.umount2(os.fsencode(os.path.realpath(sys.executable)), _DETACH), "umount")
    else:
        is_root = os.geteuid() == 0
        enter_namespaces(network=network)
        host.send(b"unshared")
        if not host.recv(1, socket.MSG_PEEK):  # The filter comes once the host has mapped our users.
            os._exit(0)
        mount("none", "/", flags=RECURSIVE | PRIVATE)
        if not is_root:
            _restart_read_only()
    os.close(descriptor)
    syscall_filter = host.recv(2**16)
    if child := os.fork():
        host.close()
        os.waitpid(child, 0)
        os._exit(0)
    shed_groups()
    return host, syscall_filter


def shed_groups() -> None:
    with contextlib.suppress(PermissionError):  # Only root may.
        os.setgroups([])


def _restart_read_only() -> None:
    """An ordinary user's jobs run as that user, and /proc/self/exe would lead them to a Python that they own."""
    python = os.path.realpath(sys.executable)
    mount(python, python, flags=BIND)
    make_read_only(python)
    capabilities = ctypes.create_string_buffer(24)
    check(libc.capget(_CAPABILITY_HEADER, capabilities), "capget")
    low, _, _, high, _, _ = struct.unpack("6I", capabilities.raw)
    check(_capset(_CAPABILITY_HEADER, struct.pack("6I", *[low] * 3, *[high] * 3)), "capset")
    for capability in range(64):  # Only ambient ones outlast an exec. The last few do not exist.
        _prctl(_AMBIENT, _RAISE, capability, 0, 0)
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "RLVR_RESTARTED": "1"})


def make_read_only(path: str) -> None:
    """And every mount below it."""
    attributes = struct.pack("4Q", _ATTR_READ_ONLY_NOSUID, 0, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    check(
        libc.syscall(_MOUNT_SETATTR, _AT_CWD, os.fsencode(path), _AT_RECURSIVE, attributes, size),
        "mount_setattr",
    )


def pivot_here() -> None:
    """Make the working folder the root, and let go of the old one."""
    check(libc.pivot_root(b".", b"."), "pivot_root")
    check(libc.umount2(b".", _DETACH), "umount")
    os.chdir("/")


def _visible() -> tuple[list[Path], dict[Path, Path]]:
    """The files and folders to mount, and the symbolic links outside those that lead to them."""
    paths = [path for path in (*layout.needed(), *map(Path, SYSTEM + _CUDA)) if os.access(path, os.F_OK)]
    found = {path.resolve() for path in paths}
    links = {link: target for path in paths for link, target in layout.links_to(path).items()}
    return (
        sorted(path for path in found if found.isdisjoint(path.parents)),
        {link: target for link, target in links.items() if found.isdisjoint(link.parents)},
    )


def _is_covered(path: Path) -> bool:
    """By each job's own /tmp."""
    return path.is_relative_to("/tmp") or path.is_relative_to("/dev/shm")


def _gpu_files() -> list[Path]:
    """The driver's devices, the real /dev/zero for pinned memory, and /sys, in which CUDA finds the card."""
    return [*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg"), Path("/dev/zero"), Path("/sys")]


def _hide(paths: list[Path]) -> None:
    """In the root that is being built. A folder becomes empty, and a file cannot be opened."""
    folder, file = Path("etc/no-folder"), Path("etc/no-file")
    folder.mkdir()
    file.touch(0)
    for path in paths:
        target = Path("python" if _is_covered(path) else ".", path.relative_to("/"))
        if os.access(target, os.F_OK):
            mount(str(folder if target.is_dir() else file), target, flags=BIND)


def build_root(hidden: Sequence[str], *, gpu: bool = False) -> tuple[int, dict[Path, str]]:
    """Swap the host's files for a read-only root that holds the system and Python, less the `hidden` paths.

    Returns a descriptor of a /proc that only the worker has, and the links that each fresh /tmp needs.
    """
    visible, leading = _visible()
    unseen = [
        real for path in hidden if not set(visible).isdisjoint((real := Path(os.path.realpath(path))).parents)
    ]
    sources = {path: os.open(path, os.O_PATH) for path in visible}  # Now, as the new root covers /tmp.
    devices = {Path("/dev", name): Path("/dev", real) for name, real in DEVICES.items()}
    devices |= {path: path for path in _gpu_files()} if gpu else {}
    sources |= {path: os.open(real, os.O_PATH) for path, real in devices.items()}
    os.umask(0o022)
    mount("tmpfs", "/tmp", "tmpfs", options="mode=755")
    os.chdir("/tmp")
    for name in ("tmp", "proc", "etc", "dev"):
        Path(name).mkdir()
    for name, text in _ETC.items():
        Path("etc", name).write_text(text)
    for name, link in LINKS.items():
        Path("dev", name).symlink_to(link)

    links = {}
    for path, descriptor in sources.items():
        if _is_covered(path):
            links[path] = f"/python{path}"
        source, target = f"/proc/self/fd/{descriptor}", Path(links.get(path, path)).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir() if Path(source).is_dir() else target.touch()
        mount(source, target, flags=BIND | RECURSIVE)
        os.close(descriptor)
    _hide(unseen)
    for path, destination in leading.items():
        if _is_covered(path):
            links[path] = str(destination)
        copy = Path("python" if path in links else ".", path.relative_to("/"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.symlink_to(destination)

    mount("proc", "proc", "proc", NOSUID | NODEV | NOEXEC, "hidepid=2")  # A job does not see the worker.
    mount("proc", "/proc", "proc", NOSUID | NODEV | NOEXEC)
    proc = os.open("/proc", os.O_RDONLY)
    pivot_here()
    make_read_only("/")
    if gpu:  # The driver names its threads there.
        mount("proc", "/proc", flags=REMOUNT | BIND | NOSUID | NODEV | NOEXEC)
    socket.sethostname("sandbox")
    return proc, links


def die_with_parent() -> None:
    check(_prctl(_SET_DEATH_SIGNAL, 9, 0, 0, 0), "prctl")


def seal(syscall_filter: bytes) -> None:
    """Bind the worker, and so every job, to the filter. The worker cannot be read."""
    instructions = ctypes.create_string_buffer(syscall_filter)
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(syscall_filter) // 8, ctypes.addressof(instructions))
    )
    check(_prctl(_SET_DUMPABLE, 0, 0, 0, 0), "prctl")
    check(_prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    check(_prctl(_SET_SECCOMP, 2, ctypes.addressof(program), 0, 0), "seccomp")


def mount_disk(megabytes: int, *, resize: bool = False) -> None:
    """The one place where a job can write."""
    options = f"size={megabytes}m,nr_inodes={1024 + 256 * megabytes}"
    mount("tmpfs", "/tmp", "tmpfs", NOSUID | NODEV | (REMOUNT if resize else 0), options)


def link_python(links: dict[Path, str]) -> None:
    """On a fresh disk, which covers a Python that lies in /tmp."""
    for path, target in links.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def drop_disk() -> None:
    check(libc.umount2(b"/tmp", _DETACH), "umount")


def drop_privileges() -> None:
    """In a job. Root's real user must change too, or the limit on processes would not apply."""
    os.setresgid(NOBODY, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, NOBODY)
    check(_capset(_CAPABILITY_HEADER, bytes(24)), "capset")
    check(_prctl(_SET_DUMPABLE, 1, 0, 0, 0), "prctl")  # Or it could not open its own /dev/stdin.


def bound_capabilities(kept: tuple[int, ...]) -> None:
    """No program that we or our children run will have others, even as root."""
    for capability in set(range(64)) - set(kept):
        _prctl(_DROP_BOUND, capability, 0, 0, 0)


def keep_capabilities(kept: tuple[int, ...]) -> None:
    bits = sum(1 << capability for capability in kept)
    check(_capset(_CAPABILITY_HEADER, struct.pack("6I", bits, bits, 0, 0, 0, 0)), "capset")
