"""Installed as a user would, in a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from rlvr_lab.course.lessons import find_lessons
from tests.course.serving import lab

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
LESSONS = [path.name for path in find_lessons()]
PIP = [sys.executable, "-m", "pip", "-q"]


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for folder in ("rlvr_lab", "notebooks", "sandboxes", "data", "docs"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.safetensors", "*.pt"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    (copy / "notebooks" / "runs").mkdir(exist_ok=True)
    (copy / "notebooks" / "runs" / "left_over.ipynb").write_text("{}")
    return copy


def wheel(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", source.parent, source], check=True)
    (built,) = source.parent.glob("*.whl")
    packed = [name for name in zipfile.ZipFile(built).namelist() if "notebooks/" in name]
    assert sorted(packed) == [f"rlvr_lab/notebooks/{name}" for name in ("00_start_here.md", *LESSONS)]
    return built


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *step], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_carries_the_course_and_runs_it(package, source, tmp_path):
    prefix, home = tmp_path / "venv", tmp_path / "home"
    venv.create(prefix, symlinks=True)
    subprocess.run(
        [*PIP, "--python", prefix / "bin" / "python", "install", "--no-deps", package(source)], check=True
    )
    shutil.rmtree(source)
    # The dependencies are gigabytes, so they are borrowed. This does not bring in an editable install.
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (prefix / "share").symlink_to(Path(sys.prefix, "share"))
    for file in (
        "sandboxes/rlvr-base/Dockerfile",
        "data/kernels/problems/relu.py",
        "data/examples/shop.csv",
        "display/report.html",
    ):
        assert (site / "rlvr_lab" / file).is_file()

    home.mkdir()
    command, alone = prefix / "bin" / "rlvr-lab", {"PATH": os.defpath, "PYTHONPATH": ""}
    subprocess.run([command, "run", "01", "--profile", "smoke"], cwd=home, env=os.environ | alone, check=True)
    executed = json.loads((home / "runs" / "lessons" / LESSONS[0]).read_text())
    assert Path(executed["metadata"]["papermill"]["input_path"]).parent == site / "rlvr_lab" / "notebooks"
    with lab(home, [command, "lab"], **alone) as served:
        assert served.get(f"/api/contents/{LESSONS[-1]}")[0] == 200
        assert served.get("/lab")[0] == 200
        assert served.get("/api/contents/manual/docs/cost.md")[0] == 200
