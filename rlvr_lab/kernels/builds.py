"""Compiling a candidate's C, C++ or CUDA, once for each source.

A build is a job of its own, in which no candidate has run. So what is kept under a source's digest came from that
source alone, and no candidate can plant code for another.
"""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvr_lab.installation import cache_folder
from rlvr_lab.kernels.result import Verdict
from rlvr_lab.kernels.workers import JobEnded, Worker
from rlvr_lab.sandbox import Limits, Sandbox

Spec = dict[str, Any]
_LAUNCHES = re.compile(r"<<<|Launch|cublas|cudnn|cufft|cusparse|cusolver|cutlass|thrust::|cub::")
_SOUND = "#include <math.h>\nfloat root(float x) { return sqrtf(x); }"
_SOUND_CUDA = "__global__ void kernel(float* x) { *x = 0; }\nvoid launch(float* x) { kernel<<<1, 1>>>(x); }"


def is_cuda(spec: Spec) -> bool:
    return spec.get("language") == "cuda" or bool(spec.get("cuda_sources") or spec.get("with_cuda"))


class Builds:
    def __init__(self, sandbox: Sandbox, machine: dict[str, Any], limits: Limits, seconds: float) -> None:
        self._sandbox, self._machine = sandbox, machine
        self._limits = replace(limits, seconds=seconds, cpu_seconds=None)
        self._held: dict[str, bytes] = {}  # Those that the cache folder would not take.
        self._sound: set[Path] = set()
        self._building: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def kept(self, spec: Spec) -> bytes | None:
        file = self._file(spec)
        try:
            return file.read_bytes()
        except OSError:
            return self._held.get(file.name)

    def build(self, spec: Spec) -> None:
        """Raises the `Verdict` if there is nothing to run afterwards."""
        can_run = not is_cuda(spec) or self._machine["arch"]
        try:
            self._build(spec, keep=can_run)
            if not can_run:
                raise Verdict(
                    "not_run", "Its CUDA compiles. There is no GPU here, so it was not run or timed."
                )
        except Verdict as verdict:
            if verdict.outcome == "not_run" and is_cuda(spec) and not _LAUNCHES.search(json.dumps(spec)):
                raise Verdict("broke_rule", "Its CUDA launches no kernel. Launch one, or use C.") from None
            raise

    def _build(self, spec: Spec, *, keep: bool) -> None:
        if is_cuda(spec) and not self._machine["nvcc"]:
            raise Verdict(
                "not_run", "It is CUDA, and there is no nvcc here. It was not compiled, run or timed."
            )
        if not self._machine["g++"]:
            raise Verdict("not_run", "There is no C++ compiler here, so it was not compiled. Install g++.")
        file = self._file(spec)
        with self._building[file.name]:
            if self.kept(spec) is None:
                try:
                    library = self._compile(spec)
                except Verdict:
                    self._check_toolchain(spec)
                    raise
                if keep:
                    self._keep(file, library)

    def _check_toolchain(self, failed: Spec) -> None:
        """A failed build is the candidate's fault only if a sound source of the same kind builds."""
        spec = _sound_like(failed)
        if (file := self._file(spec)) in self._sound or self.kept(spec):
            return
        try:
            library = self._compile(spec)
        except Verdict as verdict:
            why = "The compiler here fails on a sound kernel too, so this one was not judged."
            raise Verdict("not_run", f"{why} {verdict.detail}") from None
        self._sound.add(file)
        if library and "source" not in spec:  # An extension takes a minute to build.
            self._keep(file, library)

    def _compile(self, spec: Spec) -> bytes:
        # As text, since a candidate wrote it, and may have nested it deeper than a job's arguments can be.
        plan = {"spec_json": json.dumps(spec), "cuda": is_cuda(spec), "arch": self._machine["arch"]}
        try:
            with Worker(self._sandbox, "compiler", self._limits, **plan) as worker:
                message, library = worker.hear()
        except JobEnded as ended:
            outcome: Any = "timeout" if ended.kind == "timeout" else "compile_error"
            raise Verdict(outcome, f"The compiler did not finish. {ended}") from None
        if "log" in message:
            raise Verdict("compile_error", f"It does not compile.\n{_first_errors(str(message['log']))}")
        return library

    def _keep(self, file: Path, library: bytes) -> None:
        self._held[file.name] = library
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
                draft.write(library)
                os.fsync(draft.fileno())
            Path(draft.name).replace(file)
            del self._held[file.name]

    def _file(self, spec: Spec) -> Path:
        toolchain = {name: fact for name, fact in self._machine.items() if name != "id"}
        key = json.dumps([spec, toolchain, self._sandbox.describe()], sort_keys=True)
        return cache_folder("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()}.so"


def _sound_like(spec: Spec) -> Spec:
    """It takes nothing from `spec` but its kind, so no candidate can make it fail."""
    if "source" in spec:
        language = "cuda" if is_cuda(spec) else "c++" if spec.get("language") == "c++" else "c"
        return {"source": _SOUND_CUDA if is_cuda(spec) else _SOUND, "language": language, "flags": []}
    extension = {"name": "sound", "cpp_sources": _SOUND, "functions": ["root"]}
    return extension | ({"cuda_sources": _SOUND_CUDA} if is_cuda(spec) else {})


def _first_errors(log: str) -> str:
    """From the first error on, which is the one to fix, and without the folders that differ from job to job."""
    lines = [re.sub(r"(?<![\w.)\]])/[\w./+-]+/", "", line[:400]) for line in log.splitlines()]
    first = next((n for n, line in enumerate(lines) if re.search(r"\berror( #\d+)?:", line)), 0)
    return "\n".join(lines[first : first + 15])
