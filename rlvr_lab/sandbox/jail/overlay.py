"""The files and network of `local`'s machines: the host's system folders and Python, under throw-away overlays.

`prepare` runs once, and gathers those folders, with no installed package. An overlay lets a user write only where
they could have below it. So each folder gets a skeleton to lie between: the same tree of folders, empty, and ours.

`build` runs for each machine. All that it can write is one disk in memory, so a copy of that is a snapshot. On it,
`root` is the machine's `/`, `upper` holds what has changed in each system folder, and `cover` the folders that lie
over hidden ones.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlvr_lab.sandbox.jail import isolation, transfers
from rlvr_lab.sandbox.program import NOBODY

KEPT = ("root", "upper", "cover")
_FOLDERS = "dev proc root home mnt opt run srv work tmp var/tmp var/log var/lib usr/local/bin"
_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_CONDA_CERTIFICATES = "ssl/cert.pem"
_LEFT_OUT = ("/usr/local/bin", "/nix/store")
_PACKAGES = ("site-packages", "dist-packages")  # Ours is among them, with its tasks' tests and solutions.
_ETC = {
    "passwd": b"root:x:0:0:root:/root:/bin/bash\n",
    "group": b"root:x:0:\n",
    "hosts": b"127.0.0.1 localhost sandbox\n",
    "hostname": b"sandbox\n",
}
_SAFE = isolation.NOSUID | isolation.NODEV
_READ_ONLY = 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_LANDLOCK_CREATE, _LANDLOCK_RESTRICT, _SCOPE_ABSTRACT_SOCKETS = 444, 446, 1


class OverlayRefused(OSError):
    """This kernel or container allows no overlay mount."""


@dataclass
class System:
    """Paths are a machine's."""

    python: Path
    layers: dict[Path, str] = field(default_factory=dict)
    """Each folder's name in /lower and /skeleton."""
    read_only: set[Path] = field(default_factory=set)
    """Layers that have mounts inside, which the kernel will not let us put under an overlay."""
    hidden: list[Path] = field(default_factory=list)
    links: dict[Path, Path] = field(default_factory=dict)
    files: dict[Path, bytes] = field(default_factory=dict)


def prepare() -> System:
    """Swap the host's files for /lower, /skeleton and /dev, and become `nobody`."""
    system, sources = _survey()
    project, venv = Path(__file__).resolve().parents[3], Path(sys.prefix).resolve()
    hidden = {
        inside / path.relative_to(source)
        for inside, source in sources.items()
        for path in {project, venv} - {Path(sys.base_prefix).resolve()}
        if source in path.parents
    }
    _stage({Path("lower", system.layers[inside]): source for inside, source in sources.items()})
    mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    isolation.drop_privileges()
    for inside, name in system.layers.items():
        if any(mount.startswith(f"/lower/{name}/") for mount in mounts):
            system.read_only.add(inside)
        system.hidden += _make_skeleton(name, inside, hidden)
    for program in (
        system.python,
        Path("/bin/bash"),
        Path("/bin/sh"),
        Path("/usr/bin/bash"),
        Path("/usr/bin/sh"),
    ):
        _own(system, program)
    return system


def _survey() -> tuple[System, dict[Path, Path]]:
    """And the host's folder for each layer."""
    prefix = Path(sys.base_prefix).resolve()
    # Out of the home, so that a machine's /root is its own. The link is for libraries that remember the path.
    place = prefix if prefix.is_relative_to("/usr") or prefix == Path("/") else Path("/opt/python")
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    system = System(place / python.relative_to(prefix) if python.is_relative_to(prefix) else python)
    if not place.is_relative_to(prefix):
        system.links[prefix] = place
    wanted = {Path(path): Path(path) for path in (*isolation.SYSTEM, *_CERTIFICATES) if path not in _LEFT_OUT}
    wanted |= {place / name: prefix / name for name in isolation.PREFIX_PARTS}
    wanted[place / _CONDA_CERTIFICATES] = (prefix / _CONDA_CERTIFICATES).resolve()
    wanted[Path("/etc/os-release")] = Path("/etc/os-release").resolve()
    system.files = {Path("/etc", name): data for name, data in _ETC.items()}
    sources = {}
    for inside, source in sorted(wanted.items()):
        if not wanted.keys().isdisjoint(inside.parents):
            continue
        if source.is_symlink():
            system.links[inside] = source.readlink()
        elif source.is_file():
            system.files[inside] = source.read_bytes()
        elif source.is_dir():
            system.layers[inside], sources[inside] = "-".join(inside.parts[1:]), source
    return system, sources


def _stage(sources: dict[Path, Path]) -> None:
    devices = isolation.DEVICES | {"tty": "tty"}
    sources = sources | {Path("dev", name): Path("/dev", real) for name, real in devices.items()}
    opened = {target: os.open(source, os.O_PATH) for target, source in sources.items()}  # We cover /tmp next.
    os.umask(0o022)
    isolation.mount("tmpfs", "/tmp", "tmpfs", options="mode=755")
    os.chdir("/tmp")
    for name in ("lower", "skeleton", "dev/pts", "proc", "disk", "root"):
        Path(name).mkdir(parents=True)
    for name, link in (isolation.LINKS | {"ptmx": "pts/ptmx"}).items():
        Path("dev", name).symlink_to(link)
    for target, descriptor in opened.items():
        target.touch() if target.is_relative_to("dev") else target.mkdir()
        isolation.mount(f"/proc/self/fd/{descriptor}", target, flags=isolation.BIND | isolation.RECURSIVE)
        isolation.make_read_only(str(target))
        os.close(descriptor)
    os.chown("skeleton", NOBODY, NOBODY)
    isolation.mount("proc", "proc", "proc", isolation.NOSUID | isolation.NODEV | isolation.NOEXEC)
    isolation.pivot_here()


def _make_skeleton(name: str, inside: Path, private: set[Path]) -> list[Path]:
    """Return the folders to hide, which it does not enter."""
    hidden, folders = [], [""]
    closed = {f"/{path.relative_to(inside)}" for path in private if inside in path.parents}
    counts_links = Path("/lower", name).stat().st_nlink > 2  # Then a folder with two has no folder in it.
    while folders:
        folder = folders.pop()
        os.mkdir(f"/skeleton/{name}{folder}")  # noqa: PTH102 (there are tens of thousands)
        if folder.rpartition("/")[2] in _PACKAGES or folder in closed:
            hidden.append(Path(f"{inside}{folder}"))
            continue
        with contextlib.suppress(OSError):
            if not counts_links or os.lstat(f"/lower/{name}{folder}").st_nlink != 2:
                with os.scandir(f"/lower/{name}{folder}") as entries:
                    folders += [
                        f"{folder}/{each.name}" for each in entries if each.is_dir(follow_symlinks=False)
                    ]
    return hidden


def _own(system: System, program: Path) -> None:
    """Copy a program into the skeleton, and the links that lead to it, so that a machine can write over it."""
    for inside, name in system.layers.items():
        if inside in program.parents:
            source, copy = (Path(top, name, program.relative_to(inside)) for top in ("/lower", "/skeleton"))
            if os.path.lexists(source) and not os.path.lexists(copy):
                shutil.copy(source, copy, follow_symlinks=False)
                if source.is_symlink():
                    _own(system, program.parent / source.readlink())


def build(system: System, request: dict[str, Any], files: int) -> tuple[int, int, tuple[int, int]]:
    """Become a machine whose disk holds the snapshot that is read from `files`, or else is new.

    Returns descriptors of the disk and of a /proc that only we have, and the image's bytes and files, which do not
    count against the limit.
    """
    isolation.make_read_only("/")
    isolation.mount("tmpfs", "/disk", "tmpfs", _SAFE, f"mode=755,size={2**46},nr_inodes={2**31}")
    os.chdir("/disk")
    disk = os.open(".", os.O_PATH)
    with open(files, "rb") as archive:
        transfers.extract(archive) if archive.peek(1) else _populate(system)

    isolation.mount("root", "/root", flags=isolation.BIND)
    for inside, name in system.layers.items():
        if not (target := _mount_point(inside)):
            continue
        if inside in system.read_only:
            isolation.mount(f"/lower/{name}", target, flags=isolation.BIND | isolation.RECURSIVE)
            continue
        for top in ("upper", "work"):
            Path(top, name).mkdir(parents=True, exist_ok=True)
        options = (
            f"lowerdir=/skeleton/{name}:/lower/{name},upperdir=upper/{name},workdir=work/{name},userxattr"
        )
        try:
            isolation.mount("overlay", target, "overlay", _SAFE, options)
        except OSError as error:
            raise OverlayRefused(*error.args) from error
    for inside in system.hidden:
        if target := _mount_point(inside):
            cover = Path("cover", "-".join(inside.parts[1:])[-200:])
            cover.mkdir(exist_ok=True)
            isolation.mount(str(cover), target, flags=isolation.BIND)
    image_size = _cap_disk(request["disk_mb"], request["image_size"])

    isolation.mount("/dev", "/root/dev", flags=isolation.BIND | isolation.RECURSIVE)
    isolation.mount(
        "devpts", "/root/dev/pts", "devpts", isolation.NOSUID | isolation.NOEXEC, "ptmxmode=666,max=16"
    )
    isolation.mount("proc", "/root/proc", "proc", _SAFE | isolation.NOEXEC | _READ_ONLY, "hidepid=2")
    isolation.mount("proc", "/proc", "proc", _SAFE | isolation.NOEXEC)
    proc = os.open("/proc", os.O_RDONLY)
    os.chdir("/root")
    isolation.pivot_here()
    socket.sethostname("sandbox")
    return disk, proc, image_size


def _populate(system: System) -> None:
    for name in KEPT:
        Path(name).mkdir()
    folders = [*(f"/{name}" for name in _FOLDERS.split()), *system.layers, *(p.parent for p in system.files)]
    for folder in folders:
        Path(f"root{folder}").mkdir(parents=True, exist_ok=True)
    for name, mode in (("tmp", 0o1777), ("var/tmp", 0o1777), ("root", 0o700)):
        Path("root", name).chmod(mode)
    for path, data in system.files.items():
        Path(f"root{path}").write_bytes(data)
    links = {Path(f"root{path}"): target for path, target in system.links.items()}
    layer = system.layers.get(Path("/usr/local/bin"))
    programs = Path("upper", layer) if layer else Path("root/usr/local/bin")
    links |= {
        programs / name: system.python
        for name in ("python", "python3")
        if not (layer and name == system.python.name)
    }
    for path, target in links.items():
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)


def _mount_point(inside: Path) -> str | None:
    """None if the machine that made the snapshot had moved it, or put a link in its way."""
    path = f"/root{inside}"
    try:
        descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        return path if os.readlink(f"/proc/self/fd/{descriptor}") == path else None  # noqa: PTH115
    finally:
        os.close(descriptor)


def _cap_disk(megabytes: int, image_size: tuple[int, int] | None) -> tuple[int, int]:
    disk = os.statvfs(".")
    used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree
    image_bytes, image_files = image_size or used
    size, files = (
        max(used[0], image_bytes + megabytes * 2**20),
        max(used[1] + 1, image_files + 1024 + 256 * megabytes),
    )
    isolation.mount("tmpfs", "/disk", "tmpfs", _SAFE | isolation.REMOUNT, f"size={size},nr_inodes={files}")
    return image_bytes, image_files


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def share_network(resolver: bytes) -> None:
    """The host's abstract sockets, such as a desktop's, come with its network. Linux 6.12 can shut them out."""
    with contextlib.suppress(OSError):
        Path("/etc/resolv.conf").unlink(missing_ok=True)
        Path("/etc/resolv.conf").write_bytes(resolver)
    scope = struct.pack("3Q", 0, 0, _SCOPE_ABSTRACT_SOCKETS)
    if (rules := isolation.libc.syscall(_LANDLOCK_CREATE, scope, ctypes.c_size_t(len(scope)), 0)) >= 0:
        isolation.check(isolation.libc.syscall(_LANDLOCK_RESTRICT, rules, 0), "landlock")
        os.close(rules)
