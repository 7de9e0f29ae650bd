"""Which nvcc a job uses."""

import os
import shutil


def nvcc() -> str:
    """In torch's order: CUDA_HOME, PATH, and then the usual places."""
    named = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    folders = [*named, os.environ.get("PATH", os.defpath), "/usr/local/cuda/bin", "/opt/cuda/bin"]
    return shutil.which("nvcc", path=":".join(folders)) or "nvcc"
