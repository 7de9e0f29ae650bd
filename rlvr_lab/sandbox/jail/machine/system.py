"""What every machine starts from: the host's system folders and Python, with no installed package.

An overlay lets a user write only where they could have below it. So each folder gets a skeleton to lie between:
the same tree of folders, empty, and ours.
"""

import contextlib
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rlvr_lab.sandbox.jail import NOBODY, layout, walls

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
    project, venv = Path(sys.argv[1]).resolve().parents[1], Path(sys.prefix).resolve()
    hidden = {
        inside / path.relative_to(source)
        for inside, source in sources.items()
        for path in {project, venv} - {Path(sys.base_prefix).resolve()}
        if source in path.parents
    }
    _stage({Path("lower", system.layers[inside]): source for inside, source in sources.items()})
    mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    walls.drop_privileges()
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
    wanted = {Path(path): Path(path) for path in (*walls.SYSTEM, *_CERTIFICATES) if path not in _LEFT_OUT}
    wanted |= {place / name: prefix / name for name in layout.PREFIX_PARTS}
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
    devices = walls.DEVICES | {"tty": "tty"}
    sources = sources | {Path("dev", name): Path("/dev", real) for name, real in devices.items()}
    opened = {target: os.open(source, os.O_PATH) for target, source in sources.items()}  # We cover /tmp next.
    os.umask(0o022)
    walls.mount("tmpfs", "/tmp", "tmpfs", options="mode=755")
    os.chdir("/tmp")
    for name in ("lower", "skeleton", "dev/pts", "proc", "disk", "root"):
        Path(name).mkdir(parents=True)
    for name, link in (walls.LINKS | {"ptmx": "pts/ptmx"}).items():
        Path("dev", name).symlink_to(link)
    for target, descriptor in opened.items():
        target.touch() if target.is_relative_to("dev") else target.mkdir()
        walls.mount(f"/proc/self/fd/{descriptor}", target, flags=walls.BIND | walls.RECURSIVE)
        walls.make_read_only(str(target))
        os.close(descriptor)
    os.chown("skeleton", NOBODY, NOBODY)
    walls.mount("proc", "proc", "proc", walls.NOSUID | walls.NODEV | walls.NOEXEC)
    walls.pivot_here()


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
