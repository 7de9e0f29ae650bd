"""The job that builds one library, and sends it back. With no GPU, CUDA is compiled and goes no further."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from rlvr_lab.kernels.jobs import Host
from rlvr_lab.kernels.jobs.toolkit import nvcc

_NO_GPU = "90"  # An H100.
_COMMANDS = {
    "c": ("kernel.c", "gcc -O3 -march=native -shared -fPIC -Werror=implicit-function-declaration"),
    "c++": ("kernel.cpp", "g++ -O3 -march=native -shared -fPIC -std=c++17"),
    "cuda": ("kernel.cu", "nvcc -O3 -shared -Xcompiler -fPIC -arch=sm_{arch}"),
}


class Failed(Exception):
    pass


def _run(command: list[str]) -> None:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise Failed(done.stdout)


def _plain(source: str, language: str, flags: list[str], arch: str | None) -> bytes:
    file, command = _COMMANDS[language]
    Path(file).write_text(source, encoding="utf-8")
    words = [*command.format(arch=arch or _NO_GPU).split(), file, *flags, "-o", "kernel.so", "-lm"]
    if language == "cuda":
        words[0] = nvcc()
    if language == "cuda" and not arch:
        _run([*words, "-c"])
        return b""
    _run(words)
    return Path("kernel.so").read_bytes()


def _extension(spec: dict[str, Any], cuda: bool, arch: str | None) -> bytes:
    from torch.utils import cpp_extension

    if cuda and not arch:  # torch's own build would need its CUDA libraries.
        sources = spec.get("cuda_sources") or ""
        head = ["#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>"]
        folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
        flags = ["-std=c++20", "--expt-relaxed-constexpr", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        flags += [f"-DTORCH_EXTENSION_NAME={spec['name']}", *(f"-I{folder}" for folder in folders)]
        return _plain(
            "\n".join(head + ([sources] if isinstance(sources, str) else sources)), "cuda", flags, None
        )
    if arch:
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{arch[:-1]}.{arch[-1]}"
    vars(cpp_extension)["_import_module_from_library"] = lambda *_: None  # Loading it would run it.
    cpp_extension.load_inline(**spec, build_directory=str(Path.cwd()))
    return Path(f"{spec['name']}.so").read_bytes()


def main(spec_json: str, cuda: bool, arch: str | None, **_: Any) -> None:
    host = Host()
    if cuda:  # For torch, which would not look in /opt/cuda.
        os.environ["PATH"] += f":{Path(nvcc()).parent}"
    try:
        spec = json.loads(spec_json)
        host.send({}, _plain(**spec, arch=arch) if "source" in spec else _extension(spec, cuda, arch))
    except Exception as error:
        host.send({"log": str(error)[:100_000]})
