"""Where this Python and the CUDA toolkit keep their files, which of those a job needs, and which users it has."""

import os
import sys
from pathlib import Path

from rlvr_lab.sandbox.jail import NOBODY

PREFIX_PARTS = ("bin", "lib", "lib64", "include", "share/zoneinfo")
_TOOLKIT_PARTS = ("bin", "lib", "lib64", "include", "nvvm", "targets")
# conda keeps the parts of its compilers and of nvcc beside Python.
_CONDA_PARTS = ("libexec/gcc", "*-conda-linux-gnu", "nvvm", "targets")
_MOST_LINKS = 40


def cuda_home() -> Path | None:
    """The toolkit that CUDA_HOME names, or else one that conda installed beside this Python."""
    for folder in (os.environ.get("CUDA_HOME", ""), sys.prefix, sys.base_prefix):
        if folder and all(os.access(Path(folder, name), os.F_OK) for name in ("bin/nvcc", "nvvm")):
            return Path(folder).resolve()
    return None


def needed() -> set[Path]:
    """Parts of each prefix and never the whole, since a prefix may be a project or a home."""
    paths = {Path(sys.executable)}
    for prefix in map(Path, {sys.prefix, sys.base_prefix, sys.base_exec_prefix}):
        paths |= {prefix / name for name in (*PREFIX_PARTS, "pyvenv.cfg")}
        if (prefix / "conda-meta").is_dir():
            paths |= {path for pattern in _CONDA_PARTS for path in prefix.glob(pattern)}
    if toolkit := cuda_home():
        paths |= {toolkit / name for name in _TOOLKIT_PARTS}
    return paths


def map_users(pid: int) -> None:
    """Root keeps every user it has, so as to become another. Anyone else has only themselves to offer."""
    is_root = os.geteuid() == 0
    if not is_root:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        everyone = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
        Path(f"/proc/{pid}", name).write_text(everyone if is_root else f"{NOBODY} {own} 1")


def links_to(path: Path) -> dict[Path, Path]:
    """Every symbolic link that is followed on the way to `path`, and its target.

    uv reaches a Python through several: from the venv, from ~/.local/bin, and from the folder of its minor version.
    """
    links: dict[Path, Path] = {}
    for _ in range(_MOST_LINKS):
        link = next((each for each in (*reversed(path.parents), path) if each.is_symlink()), None)
        if link is None:
            break
        links[link.parent.resolve() / link.name] = link.readlink()
        path = link.parent / link.readlink() / path.relative_to(link)
    return links
