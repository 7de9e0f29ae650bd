"""Make `.venv` ready for the lessons or the tests, or say in one sentence why this machine cannot have one.

The Makefile runs this before every target. It has to start on any Python 3.6 or later, to say which is needed.
"""

import argparse
import hashlib
import importlib.util
import json
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

# What the pinned torch, numpy and scipy have wheels for. tests/course/test_resolution.py checks each figure.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
OLDEST_GLIBC, OLDEST_MACOS = "2.28", "14.0"
MEGABYTES = {
    "Linux x86_64": {"lessons": 3000, "tests": 3200},
    "Linux aarch64": {"lessons": 3100, "tests": 3300},
    "Darwin arm64": {"lessons": 340, "tests": 540},
}
EXTRAS = {"lessons": "triton", "tests": "dev"}

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "installed.json"


class Host(NamedTuple):
    system: str
    machine: str
    release: str
    """Of macOS, or of glibc. Empty with another C library."""
    python: str
    build: str
    """CPython, PyPy, free-threaded CPython and so on."""


def this_host() -> Host:
    library, version = platform.libc_ver()
    release = platform.mac_ver()[0] or (version if library == "glibc" else "")
    threading = "free-threaded " if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    python = ".".join(platform.python_version_tuple()[:2])
    build = threading + platform.python_implementation()
    return Host(platform.system(), platform.machine(), release, python, build)


def refusal(host: Host) -> str:
    """Why the pins cannot be installed there, or nothing."""
    if host.system.startswith(("Windows", "CYGWIN", "MSYS", "MINGW")):
        return "rlvr-lab does not run on Windows itself, so clone it inside WSL 2 and run make there."
    if (host.system, host.machine) == ("Darwin", "x86_64"):
        return (
            "PyTorch has no build for Intel Macs, so use Colab or Linux, "
            "or on Apple silicon name an arm64 Python with make PYTHON=..."
        )
    if f"{host.system} {host.machine}" not in MEGABYTES:
        return f"rlvr-lab needs Linux (x86-64 or Arm) or Apple silicon, and this is {host.system} on {host.machine}."
    if host.build != "CPython" or host.python not in PYTHONS:
        return (
            f"rlvr-lab needs standard CPython {PYTHONS[0]} to {PYTHONS[-1]} and this is {host.build} {host.python}, "
            "so name another, as in: make PYTHON=python3.12 lab"
        )
    if host.system == "Darwin" and older(host.release, OLDEST_MACOS):
        return f"PyTorch needs macOS {OLDEST_MACOS} or later and this is {host.release}, so update it or use Colab."
    if host.system == "Linux" and older(host.release, OLDEST_GLIBC):
        found = host.release or "another C library, such as musl"
        return f"PyTorch needs glibc {OLDEST_GLIBC} or later (Debian 10, Ubuntu 20.04) and this Linux has {found}."
    return ""


def older(release: str, than: str) -> bool:
    found, needed = ([int(part) for part in text.split(".") if part.isdigit()] for text in (release, than))
    return [*found, 0] < needed


def size(megabytes: int) -> str:
    return f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{megabytes} MB"


def ask(python: object, *arguments: str) -> str:
    """What that Python prints, or nothing if it fails."""
    try:
        return subprocess.check_output([str(python), *arguments], stderr=subprocess.DEVNULL).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def why_remake(named: bool, folder: str) -> str:
    """What is wrong with the `.venv` that is here, or nothing. `folder` is where it was last set up."""
    described = ask(PYTHON, __file__, "--describe")
    if not described:
        return "its Python does not start"
    host = Host(*json.loads(described))
    if refusal(host):
        return f"its Python ({host.build} {host.python}, {host.machine}) is not supported"
    base = "import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)"
    if named and ask(PYTHON, "-c", base) != ask(sys.executable, "-c", base):
        return "it was made by another Python than the one named"
    if folder != str(VENV):
        return "it was moved, and its commands still point to the old folder"
    return ""


def make_venv(reason: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("venv", "ensurepip")):
        package = f"python{this_host().python}-venv"
        sys.exit(
            f"This Python cannot make a virtual environment, so install {package} (Debian, Ubuntu) first."
        )
    if VENV.is_symlink() or VENV.exists():
        has_files = not VENV.is_dir() or not all(path.is_dir() for path in VENV.rglob("*"))
        if VENV.is_symlink() or (has_files and not (VENV / "pyvenv.cfg").exists()):  # Not ours to delete.
            sys.exit(f"{VENV} cannot be used, as {reason}, so move it away and run make again.")
        print(f"Making .venv again, as {reason}.", flush=True)
    # In an activated .venv, sys.executable is among the files that are about to go.
    base = getattr(sys, "_base_executable", sys.executable)
    if subprocess.call([base, "-m", "venv", "--clear", str(VENV)]):
        sys.exit("Making .venv failed, for the reason above.")


def set_up(purpose: str, named: bool) -> None:
    pins = hashlib.sha256(
        b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    )
    try:
        stamp = json.loads(STAMP.read_text("utf-8"))
    except (OSError, ValueError):
        stamp = {}
    reason = why_remake(named, stamp.get("folder", str(VENV)))
    if not reason and pins.hexdigest() in (stamp.get(purpose), stamp.get("tests")):
        return
    if not reason and not (ask(PYTHON, "-m", "pip", "--version") or ask(PYTHON, "-m", "ensurepip")):
        reason = "it has no pip"
    if reason and refusal(this_host()):
        sys.exit(refusal(this_host()))
    if purpose == "tests" and "tests" not in stamp and not shutil.which("cc"):
        sys.exit(
            "One of the tests' packages is built from source, so install a C compiler (the lessons need none)."
        )
    if reason:
        make_venv(reason)
        stamp = {}

    host = Host(*json.loads(ask(PYTHON, __file__, "--describe")))
    total = size(MEGABYTES[f"{host.system} {host.machine}"][purpose])
    print(
        f"Setting up .venv for the {purpose}. This downloads about {total}, less what pip has already.",
        flush=True,
    )
    install = ["install", "--constraint", "constraints.txt", "--editable", f".[{EXTRAS[purpose]}]"]
    if subprocess.call([str(PYTHON), "-m", "pip", *install], cwd=str(ROOT)):
        sys.exit(
            "pip stopped, for the reason above. Run make again to go on, or delete .venv to start afresh."
        )
    STAMP.write_text(json.dumps({**stamp, "folder": str(VENV), purpose: pins.hexdigest()}), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", nargs="?", choices=EXTRAS, default="lessons")
    parser.add_argument("--named", action="store_true", help="replace a .venv that another Python made")
    parser.add_argument("--describe", action="store_true", help="print this Python's platform, and stop")
    arguments = parser.parse_args()
    if arguments.describe:
        print(json.dumps(this_host()))
        return
    try:
        set_up(arguments.purpose, arguments.named)
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run make again to go on.")


if __name__ == "__main__":
    main()
