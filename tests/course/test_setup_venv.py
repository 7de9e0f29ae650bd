"""`make` in a small stand-in for a clone, with real virtual environments and a pip that only takes notes."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from scripts.setup_venv import Host, refusal

ROOT = Path(__file__).parents[2]
LINUX = Host("Linux", "x86_64", "2.28", "3.11", "CPython")
MAC = Host("Darwin", "arm64", "14.0", "3.14", "CPython")
NO_REAL_PIP = "import venv; venv.EnvBuilder._setup_pip = lambda *_: None\n"  # Unpacking it takes seconds.
PIP = """
import os, sys
if "install" in sys.argv:
    print("pip installs", sys.argv[-1])
    sys.exit("PIP_FAILS" in os.environ)
print("pip")
"""


@pytest.mark.parametrize(
    "host", [LINUX, MAC, LINUX._replace(machine="aarch64", release="2.100"), MAC._replace(release="14")]
)
def test_supported_machines_are_let_through(host):
    assert refusal(host) == ""


@pytest.mark.parametrize(
    ("host", "named"),
    [
        (MAC._replace(machine="x86_64"), "Intel Macs"),
        (MAC._replace(release="13.7.1"), "macOS 14.0 or later and this is 13.7.1"),
        (LINUX._replace(system="Windows", machine="AMD64"), "WSL 2"),
        (LINUX._replace(system="MINGW64_NT-10.0"), "WSL 2"),
        (LINUX._replace(machine="armv7l"), "Linux on armv7l"),
        (LINUX._replace(release="2.9"), "has 2.9"),
        (LINUX._replace(release=""), "musl"),
        (LINUX._replace(python="3.9"), "3.11 to 3.14 and this is CPython 3.9"),
        (LINUX._replace(python="3.15"), "this is CPython 3.15"),
        (LINUX._replace(build="PyPy"), "this is PyPy"),
    ],
)
def test_others_get_one_sentence(host, named):
    assert named in refusal(host)
    assert ". " not in refusal(host)


class Clone:
    def __init__(self, folder):
        self.path, self.site = folder / "my clone", folder / "site"
        (self.path / "scripts").mkdir(parents=True)
        for name in ("Makefile", "pyproject.toml", "constraints.txt", "scripts/setup_venv.py"):
            shutil.copy(ROOT / name, self.path / name)
        self.site.mkdir()
        (self.site / "pip.py").write_text(PIP)
        (self.site / "ensurepip.py").touch()

    def make(self, target="venv-lessons", *settings, python="", **environment):
        """`python` runs at the start of every Python, to make it look like another."""
        (self.site / "sitecustomize.py").write_text(NO_REAL_PIP + python)
        own = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            ["make", target, *settings],
            cwd=self.path,
            env=own | {"PYTHONPATH": str(self.site)} | environment,
            capture_output=True,
            text=True,
        )
        errors = [line for line in done.stderr.splitlines() if not line.startswith("make")]
        assert bool(done.returncode) == bool(errors), done.stderr
        return done.stdout, errors


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_pip_runs_once_for_each_purpose_and_again_when_the_pins_change(clone):
    said, _ = clone.make()
    assert said.index("downloads about") < said.index("pip installs .[triton]")
    assert clone.make() == ("", [])
    assert "pip installs .[dev]" in clone.make("setup")[0]
    (clone.path / "constraints.txt").write_text("six==1.16.0")
    assert "pip installs .[dev]" in clone.make("setup")[0]
    assert clone.make() == ("", [])


@pytest.mark.parametrize("target", ["lab", "run", "test"])
@pytest.mark.parametrize(
    ("python", "named"),
    [
        ("import platform; platform.python_version_tuple = lambda: ('3', '15', '0')", "CPython 3.15"),
        ("import sys; sys.modules['ensurepip'] = None", "-venv (Debian, Ubuntu)"),
    ],
)
def test_make_refuses_before_it_makes_anything(clone, target, python, named):
    said, (error,) = clone.make(target, python=python)
    assert named in error
    assert (said, (clone.path / ".venv").exists()) == ("", False)


def test_a_python_that_is_not_there_is_named(clone):
    assert "There is no python3.99 here" in clone.make("run", "PYTHON=python3.99")[1][0]


def test_a_failed_install_is_tried_again(clone):
    assert "Run make again" in clone.make(PIP_FAILS="1")[1][0]
    assert "pip installs" in clone.make()[0]


def test_a_venv_whose_python_is_gone_is_made_again(clone):
    clone.make()
    python = clone.path / ".venv" / "bin" / "python"
    python.unlink()
    python.symlink_to("uninstalled")
    said, errors = clone.make()
    assert ("does not start" in said, "pip installs" in said, errors) == (True, True, [])


def test_a_moved_clone_gets_a_new_venv(clone):
    clone.make()
    clone.path = clone.path.rename(clone.path.with_name("elsewhere"))
    assert "it was moved" in clone.make()[0]
    assert clone.make() == ("", [])


def test_a_venv_of_another_python_is_kept_unless_one_is_named(clone):
    venv.create(clone.path / ".venv", symlinks=True)
    (mine := clone.path / ".venv" / "mine").touch()
    other = "import os, sys\nif os.path.exists(sys.prefix + '/mine'): sys.version += ' other'"
    assert ("pip installs" in clone.make(python=other)[0], mine.exists()) == (True, True)
    assert clone.make("venv-lessons", f"PYTHON={sys.executable}") == ("", [])
    assert "another Python" in clone.make("venv-lessons", f"PYTHON={sys.executable}", python=other)[0]
    assert not mine.exists()


def test_a_folder_that_is_no_venv_is_never_emptied(clone):
    (clone.path / ".venv").mkdir()
    (notes := clone.path / ".venv" / "notes.txt").touch()
    assert "move it away" in clone.make()[1][0]
    notes.unlink()
    assert "pip installs" in clone.make()[0]
