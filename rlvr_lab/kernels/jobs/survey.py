"""The job that says what this machine has. All of it but `id` bears on what a build gives."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rlvr_lab.kernels.jobs import Host
from rlvr_lab.kernels.jobs.toolkit import nvcc


def _says(program: str, *arguments: str) -> str:
    found = shutil.which(program)
    done = found and subprocess.run([found, *arguments], capture_output=True, text=True)
    return done.stdout.strip() if done and not done.returncode else ""


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} CPU"


def _facts(device: str) -> dict[str, Any]:
    native = _says("g++", "-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    facts = {
        "id": "cpu",
        "name": _processor(),
        "arch": None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": None,
        "g++": _says("g++", "-dumpversion"),
        "native": hashlib.sha256(native.encode()).hexdigest(),
        "nvcc": _says(nvcc(), "--version").rpartition("release ")[2].partition(",")[0],
    }
    with suppress(importlib.metadata.PackageNotFoundError):
        facts["triton"] = importlib.metadata.version("triton")
    if device != "cpu":
        card = torch.cuda.get_device_properties(torch.device(device).index or 0)
        facts |= {"id": str(card.uuid), "name": card.name, "arch": f"{card.major}{card.minor}"}
    return facts


def _memory(device: str) -> dict[str, Any]:
    free, total = torch.cuda.mem_get_info(torch.device(device).index or 0)
    return {"in_use": 1 - free / total}


def main(device: str, memory: bool = False) -> None:
    host = Host()
    try:
        host.send(_memory(device) if memory else _facts(device))
    except Exception:
        host.send_exception()
