"""What works on this machine, and how to fix what does not. It contacts nothing but Docker."""

import functools
import importlib.metadata
import os
import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rlvr_lab.errors import InputError
from rlvr_lab.installation import is_grading_install
from rlvr_lab.sandbox import NoSandbox, SandboxError, fusion, open_sandbox
from rlvr_lab.sandbox.choose import ISOLATING
from rlvr_lab.sandbox.guards import check_guards
from rlvr_lab.training.recipes import SMALL_MODEL

GB = 2**30
_REINSTALL = "Install rlvr-lab again in a fresh virtual environment."
_FOR_LESSONS = ("device", "memory", "disk", "model", "kernel")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


def check_machine() -> list[Finding]:
    """Try what the lessons need. `warn` means that some will suffer, `fail` that some cannot run."""
    checks: dict[str, Callable[[], Finding | None]] = {
        "python": _python,
        "packages": _packages,
        "device": _device,
        "memory": _memory,
        "disk": _disk,
        "model": _model,
        "math": _math,
        "kernel": _kernel,
        "sandbox": _sandbox,
        **{name: functools.partial(_guards, name) for name in ISOLATING},
        "microvm": _microvm,
        "fusion": _fusion,
        **{name: functools.partial(_cloud, name) for name in ("modal", "daytona")},
    }
    if is_grading_install():
        checks = {name: check for name, check in checks.items() if name not in _FOR_LESSONS}
    findings = []
    for name, check in checks.items():
        try:
            if finding := check():
                findings.append(finding)
        except Exception as error:  # A broken installation is what this is for.
            reason = " ".join(str(error).split())[:200]
            findings.append(Finding(name, "fail", f"{type(error).__name__}: {reason}", _REINSTALL))
    return findings


def _python() -> Finding:
    return Finding("python", "ok", f"{platform.python_version()} on {platform.system()} ({sys.executable})")


def _packages() -> Finding:
    from packaging.requirements import Requirement

    needed = [Requirement(line) for line in importlib.metadata.requires("rlvr-lab") or ()]
    versions, wrong = {}, []
    for requirement in needed:
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        try:
            versions[requirement.name] = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            versions[requirement.name] = "missing"
        found = versions[requirement.name]
        if found == "missing" or not requirement.specifier.contains(found, prereleases=True):
            wrong.append(requirement)
    if wrong:
        detail = ", ".join(f"{r.name} is {versions[r.name]}" for r in wrong)
        return Finding("packages", "fail", detail, "Run: pip install " + " ".join(f'"{r}"' for r in wrong))
    shown = ("torch", "transformers", "trl", "peft", "math-verify", "jupyterlab")
    detail = ", ".join(f"{name} {version}" for name, version in versions.items() if name in shown)
    if is_grading_install():
        detail += " (the grading install: no lessons, training or evaluation)"
    return Finding("packages", "ok", detail)


def _device() -> Finding:
    from rlvr_lab.policy import pick_device

    device = pick_device()
    detail = f"{device.name}, " + ("native bfloat16" if device.bfloat16 else "float32 (bfloat16 is not used)")
    if device.name == "cpu" and shutil.which("nvidia-smi"):
        fix = "nvidia-smi is here but torch sees no GPU. Check the driver, and install torch for CUDA."
        return Finding("device", "warn", detail, fix)
    return Finding("device", "ok", detail)


def _memory() -> Finding:
    import psutil

    memory = psutil.virtual_memory()
    detail = f"{memory.available / GB:.1f} GB free of {memory.total / GB:.1f} GB"
    if memory.available < 5 * GB:
        return Finding(
            "memory", "warn", detail, "Training wants about 5 GB. Close other programs and kernels."
        )
    return Finding("memory", "ok", detail)


def _disk() -> Finding:
    free = shutil.disk_usage(Path.cwd()).free
    detail = f"{free / GB:.1f} GB free in this folder"
    if free < 3 * GB:
        return Finding(
            "disk", "warn", detail, "A training run saves whole models. Free 3 GB, or work elsewhere."
        )
    return Finding("disk", "ok", detail)


def _model() -> Finding:
    from huggingface_hub import try_to_load_from_cache

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    if all(isinstance(try_to_load_from_cache(SMALL_MODEL, file), str) for file in files):
        return Finding("model", "ok", f"{SMALL_MODEL} is cached")
    fix = (
        f"It downloads on first use. To work offline, first run: hf download {SMALL_MODEL} --exclude 'onnx/*'"
    )
    return Finding("model", "warn", f"{SMALL_MODEL} is not cached", fix)


def _math() -> Finding:
    from rlvr_lab.tasks import Task
    from rlvr_lab.verifiers import as_verifier

    # Only algebra can tell these apart, so they go to a worker process and back.
    completions = [r"\boxed{x^2 + 2x + 1}", r"\boxed{x^2 + 1}"]
    right, wrong = as_verifier("math").batch(completions, [Task(answer="(x + 1)^2")] * 2)
    if (right.status, wrong.status) == ("pass", "fail"):
        return Finding("math", "ok", "a worker accepted a right answer and refused a wrong one")
    detail = f"a right answer got {right.status} ({right.detail}) and a wrong one {wrong.status}"
    return Finding("math", "fail", detail, f"If the machine is busy, try again. Otherwise: {_REINSTALL}")


def _kernel() -> Finding:
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    from rlvr_lab.course.kernel import OwnKernel

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("import rlvr_lab, ipywidgets")])
    client = NotebookClient(notebook, kernel_name="python3", kernel_manager_class=OwnKernel, timeout=60)
    try:
        client.execute()
    except CellExecutionError as error:
        return Finding("kernel", "fail", f"{error.ename}: {error.evalue}", _REINSTALL)
    return Finding("kernel", "ok", "a Jupyter kernel started in this Python and imported rlvr_lab")


def _sandbox() -> Finding:
    try:
        with open_sandbox() as sandbox:
            return Finding("sandbox", "ok", f"a model's code runs in {sandbox.name}")
    except (InputError, SandboxError) as error:
        return Finding("sandbox", "warn", "code cannot be graded", str(error))


def _guards(name: str) -> Finding | None:
    """Nothing for a back end that is absent: one is enough, and `_sandbox` says how to get it."""
    try:
        reports = check_guards(name)
    except NoSandbox:
        return None
    except SandboxError as error:
        return Finding(name, "warn", str(error), "Try again, or choose another back end with RLVR_SANDBOX.")
    detail = "guards that hold: " + (", ".join(report.name for report in reports if report.held) or "none")
    if broken := [f"{report.name} ({report.seen})" for report in reports if not report.held]:
        fix = f"Not holding: {', '.join(broken)}. Choose another back end with RLVR_SANDBOX."
        return Finding(name, "fail", detail, fix)
    return Finding(name, "ok", detail)


def _fusion() -> Finding | None:
    if not os.environ.get(fusion.VARIABLE, "").strip():
        return None
    try:
        return Finding("fusion", "ok", f"{fusion.endpoint()} (not contacted)")
    except NoSandbox as error:
        return Finding("fusion", "warn", "its address cannot be used", str(error))


def _cloud(name: str) -> Finding | None:
    """Nothing unless it is set up. Its guards are not tried, since each job costs money."""
    try:
        with open_sandbox(name):
            return Finding(name, "ok", "its SDK and credentials are here (not contacted)")
    except NoSandbox:
        return None
    except SandboxError as error:
        return Finding(name, "warn", "it did not start", str(error))


def _microvm() -> Finding | None:
    """Nothing unless its image has been built, since it is never the default."""
    from rlvr_lab.sandbox.microvm import image_folder

    if not image_folder().exists():
        return None
    try:
        with open_sandbox("microvm") as sandbox:
            facts = sandbox.describe()
    except (NoSandbox, SandboxError) as error:
        return Finding("microvm", "warn", "its image cannot be booted", str(error))
    finding = _guards("microvm")
    return finding and replace(
        finding, detail=f"Linux {facts['kernel']}, {facts['accelerator']}; {finding.detail}"
    )
