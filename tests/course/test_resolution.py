"""What would be installed on other machines, worked out from the package index alone. Nothing is installed."""

import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from scripts.setup_venv import EXTRAS, MEGABYTES, OLDEST_GLIBC, OLDEST_MACOS, PYTHONS, size

ROOT = Path(__file__).parents[2]
WHOLE, GRADING, PINS = ROOT / "pyproject.toml", ROOT / "grading" / "pyproject.toml", ROOT / "constraints.txt"
MANYLINUX = "manylinux_" + OLDEST_GLIBC.replace(".", "_")
LINUX, MAC = "Linux x86_64", "Darwin arm64"
TARGETS = {LINUX: f"x86_64-{MANYLINUX}", "Linux aarch64": f"aarch64-{MANYLINUX}", MAC: "aarch64-apple-darwin"}
UV = [sys.executable, "-m", "uv", "--quiet", "--no-config", "--no-python-downloads"]
# From googlecolab/backend-info, August 2026, on Python 3.13. Replacing one breaks Colab or needs a restart.
COLAB = [
    "ipykernel==6.17.1",
    "ipython==7.34.0",
    "ipywidgets==7.7.1",
    "jupyter-client==7.4.9",
    "jupyter-server==2.20.0",
    "matplotlib==3.10.0",
    "notebook==6.5.7",
    "numpy==2.1.3",
    "pandas==2.2.3",
    "psutil==5.9.5",
    "requests==2.32.4",
    "scipy==1.16.3",
    "torch==2.11.0",
    "torchao==0.10.0",
    "tornado==6.5.7",
    "traitlets==5.7.1",
]


class Unresolved(Exception):
    pass


def resolve(*arguments, target=TARGETS[LINUX], python="3.12", macos=OLDEST_MACOS):
    """Each package by name, with the wheels that suit the target. uv reads none of pip's settings."""
    command = [*UV, "pip", "compile", "--python", sys.executable, "--format", "pylock.toml", *arguments]
    command += ["--python-platform", target, "--python-version", python]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment | {"MACOSX_DEPLOYMENT_TARGET": macos}
    )
    if done.returncode:
        raise Unresolved(" ".join(done.stderr.split()))
    return {package["name"]: package for package in tomllib.loads(done.stdout)["packages"]}


def listed(folder, *lines):
    (folder / "listed.txt").write_text("\n".join(lines))
    return folder / "listed.txt"


def project(file):
    return tomllib.loads(file.read_text("utf-8"))["project"]


def megabytes(packages):
    sizes = ([wheel["size"] for wheel in package.get("wheels", ())] for package in packages.values())
    return sum(max(each, default=0) for each in sizes) / 1e6


@pytest.fixture(scope="module")
def pinned():
    """The index is read afresh once for each Python. That is most of the time, and serves every platform."""
    with ThreadPoolExecutor() as pool:  # What does not resolve is reported by its own test.
        for python in PYTHONS:
            pool.submit(resolve, WHOLE, "--extra", EXTRAS["tests"], "-c", PINS, python=python)

    def pinned(purpose, platform, python):
        arguments = (WHOLE, "--extra", EXTRAS[purpose], "-c", PINS)
        try:
            return resolve(*arguments, "--offline", target=TARGETS[platform], python=python)
        except Unresolved:  # It may need a page that has not been read.
            return resolve(*arguments, target=TARGETS[platform], python=python)

    return pinned


@pytest.mark.full
@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", MEGABYTES)
def test_the_pins_resolve_and_only_reasoning_gym_needs_building(pinned, platform, python):
    packages = pinned("tests", platform, python)
    assert {name for name in packages if "wheels" not in packages[name]} <= {"cellpylib", "pycosat", "zss"}
    assert megabytes(packages) == pytest.approx(MEGABYTES[platform]["tests"], rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("platform", MEGABYTES)
def test_the_lessons_need_no_compiler_and_download_what_set_up_says(pinned, platform):
    packages = pinned("lessons", platform, PYTHONS[0])
    assert [name for name in packages if "wheels" not in packages[name]] == []
    assert megabytes(packages) == pytest.approx(MEGABYTES[platform]["lessons"], rel=0.1)


@pytest.mark.full
def test_a_triton_that_torch_refuses_is_noticed(tmp_path):
    pins = [line for line in PINS.read_text("utf-8").splitlines() if not line.startswith("triton")]
    (tmp_path / "old.txt").write_text("\n".join([*pins, "triton==3.9.0"]))
    with pytest.raises(Unresolved, match=r"torch==\S+ depends on triton.*==3\.9\.0"):
        resolve(listed(tmp_path, "torch", "triton"), "-c", tmp_path / "old.txt")


@pytest.mark.full
@pytest.mark.parametrize(
    "where",
    [
        {"python": f"3.{int(PYTHONS[-1][2:]) + 1}"},
        {"target": "x86_64-apple-darwin"},
        {"target": TARGETS[MAC], "macos": f"{float(OLDEST_MACOS) - 1}"},
        {"target": "x86_64-manylinux_2_17"},
        {"target": "x86_64-unknown-linux-musl"},
    ],
    ids=lambda where: "-".join(where.values()),
)
def test_what_set_up_refuses_has_no_wheels(where, tmp_path):
    with pytest.raises(Unresolved, match=r"(torch|numpy)==\S+ has no (usable )?wheels"):
        resolve(
            listed(tmp_path, "torch", "numpy"), "-c", PINS, "--no-deps", "--only-binary", ":all:", **where
        )


@pytest.mark.full
def test_colab_keeps_its_torch_and_its_kernel(tmp_path):
    packages = resolve(WHOLE, listed(tmp_path, *COLAB), python="3.13")
    assert [packages[name]["version"] for name in ("torch", "ipywidgets")] == ["2.11.0", "7.7.1"]


def test_colabs_peft_is_replaced():
    """It raises ImportError over Colab's torchao as soon as LoRA is applied."""
    (peft,) = (each for each in map(Requirement, project(WHOLE)["dependencies"]) if each.name == "peft")
    assert "0.20.0" not in peft.specifier


@pytest.mark.full
def test_widgets_work_under_colabs_ipywidgets(tmp_path):
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path]
    subprocess.run([*UV, *install, "ipywidgets==7.7.1", "ipython-genutils"], check=True)
    script = (
        "import ipywidgets, pytest, sys; assert ipywidgets.__version__ == '7.7.1'; sys.exit(pytest.main())"
    )
    chosen = [
        "tests/display",
        "-k",
        "(control or slider or ticking or redraws or reveals) and not trains",
        "-m",
        "not full",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "MPLBACKEND": "Agg"}
    subprocess.run([sys.executable, "-c", script, "-q", *chosen], cwd=ROOT, env=environment, check=True)


@pytest.mark.full
def test_only_the_grading_install_fits_beside_verl(tmp_path):
    verl = listed(tmp_path, "verl[math]==0.9.1")
    assert {"verl", "py3langid"} <= set(resolve(GRADING, verl))
    with pytest.raises(Unresolved, match="transformers"):
        resolve(WHOLE, verl)


def test_the_grading_install_has_the_same_ranges_as_the_whole():
    whole, grading = project(WHOLE), project(GRADING)
    assert set(grading["dependencies"]) < set(whole["dependencies"])
    for key in ("name", "requires-python", "scripts", "license"):
        assert grading[key] == whole[key]


def test_pip_set_up_and_the_manual_claim_the_same():
    allowed = SpecifierSet(project(WHOLE)["requires-python"])
    assert tuple(allowed.filter(f"3.{minor}" for minor in range(30))) == PYTHONS
    manual = (ROOT / "docs" / "setup.md").read_text("utf-8")
    claims = [f"Python {PYTHONS[0]} to {PYTHONS[-1]}", f"glibc {OLDEST_GLIBC}", f"macOS {OLDEST_MACOS}"]
    claims += [f"| {size(each['lessons'])} | {size(each['tests'])} |" for each in MEGABYTES.values()]
    assert [claim for claim in claims if claim not in manual] == []
