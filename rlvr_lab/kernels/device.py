"""The CPU or GPU that kernels run on: starting jobs there, taking turns on it, and building libraries for it."""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from filelock import FileLock

from rlvr_lab.installation import cache_folder
from rlvr_lab.kernels.result import Outcome, Verdict
from rlvr_lab.kernels.workers import JobClient, JobEnded, ModelJob, NotBuilt, Spec
from rlvr_lab.sandbox import Limits, Sandbox

T = TypeVar("T")

_MOST_BUILDS = 8
_CROWDED = 0.1
"""The share of a GPU's memory above which, with none of our jobs running, others are using it."""
_LAUNCHES = re.compile(r"<<<|Launch|cublas|cudnn|cufft|cusparse|cusolver|cutlass|thrust::|cub::")
_GOOD_C = "#include <math.h>\nfloat root(float x) { return sqrtf(x); }"
_GOOD_CUDA = "__global__ void kernel(float* x) { *x = 0; }\nvoid launch(float* x) { kernel<<<1, 1>>>(x); }"


@contextmanager
def stage(seconds: dict[str, float], name: str) -> Iterator[None]:
    """Add the time of this block to `seconds[name]`."""
    started = perf_counter()
    try:
        yield
    finally:
        seconds[name] = seconds.get(name, 0.0) + perf_counter() - started


@dataclass
class Stubs:
    """What a candidate asks for that this machine cannot run. It is given stubs, and judged as far as can be."""

    why: str = ""
    triton: bool = False
    libraries: list[Spec] = field(default_factory=list)


class KernelDevice:
    """`name` is `cpu`, `cuda` or `cuda:N`. Raises `JobEnded` or `SandboxError` if torch cannot use it."""

    def __init__(self, sandbox: Sandbox, name: str, limits: Limits, build_seconds: float) -> None:
        self._sandbox, self._name, self._limits = sandbox, name, limits
        # An evaluation takes two workers, and they load torch side by side.
        count = 2 if getattr(sandbox, "preload", ()) else 1
        with ThreadPoolExecutor(count) as pool:
            self.machine: dict[str, Any] = list(pool.map(lambda _: self._describe(), range(count)))[-1]
        self._builds = BuildCache(sandbox, self.machine, limits, build_seconds)

    @contextmanager
    def model_job(
        self, target: str, seconds: float, stubbed: Collection[Spec] = (), **arguments: Any
    ) -> Iterator[ModelJob]:
        """Start a job that holds a model. It gets its libraries from the cache, apart from the `stubbed` ones."""
        with JobClient(self._sandbox, target, self._limits, device=self._name, **arguments) as job:
            yield ModelJob(job, seconds, lambda spec: b"" if spec in stubbed else self._builds.cached(spec))

    def run(self, attempt: Callable[[], T], seconds: dict[str, float], stubs: Stubs | None = None) -> T:
        """Call `attempt` with the device to ourselves, and again after each library that it lacks is built.

        Nobody holds the device during a build. A library that cannot run here is added to `stubs`, if given.
        """
        for _ in range(_MOST_BUILDS + 1):
            try:
                with self._locked(seconds):
                    return attempt()
            except NotBuilt as lacking:
                try:
                    with stage(seconds, "compile"):
                        self._builds.build(lacking.spec)
                except Verdict as verdict:
                    if verdict.outcome != "not_run" or stubs is None:
                        raise
                    stubs.why = verdict.detail
                    stubs.libraries.append(lacking.spec)
        raise Verdict("broke_rule", f"It builds over {_MOST_BUILDS} libraries, or a different one each time.")

    def is_crowded(self) -> bool:
        """Whether others hold the GPU's memory."""
        try:
            return bool(self._describe(memory=True)["in_use"] > _CROWDED)
        except JobEnded:
            return True

    def _describe(self, *, memory: bool = False) -> dict[str, Any]:
        with JobClient(
            self._sandbox, "toolchain:describe", self._limits, device=self._name, memory=memory
        ) as job:
            return job.receive()[0]

    @contextmanager
    def _locked(self, seconds: dict[str, float]) -> Iterator[None]:
        """Against other threads and processes. A rented job has a device of its own."""
        with ExitStack() as held:
            with stage(seconds, "wait"):
                if self._sandbox.name != "modal":
                    file = cache_folder("kernels") / f"{self.machine['id']}.lock"
                    held.enter_context(FileLock(file, poll_interval=0.01))
            yield


class BuildCache:
    """Compiles a candidate's C, C++ or CUDA, once for each source.

    A build is a job of its own, in which no candidate has run. So what is kept under a source's digest came from that
    source alone, and no candidate can plant code for another.
    """

    def __init__(self, sandbox: Sandbox, machine: dict[str, Any], limits: Limits, seconds: float) -> None:
        self._sandbox, self._machine = sandbox, machine
        self._limits = replace(limits, seconds=seconds, cpu_seconds=None)
        self._in_memory: dict[str, bytes] = {}  # Those that the cache folder would not take.
        self._known_good: set[Path] = set()
        self._building: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def cached(self, spec: Spec) -> bytes | None:
        file = self._file(spec)
        try:
            return file.read_bytes()
        except OSError:
            return self._in_memory.get(file.name)

    def build(self, spec: Spec) -> None:
        """Raises the `Verdict` if there is nothing to run afterwards."""
        can_run = not _is_cuda(spec) or self._machine["arch"]
        try:
            self._build(spec, keep=can_run)
            if not can_run:
                raise Verdict(
                    "not_run", "Its CUDA compiles. There is no GPU here, so it was not run or timed."
                )
        except Verdict as verdict:
            if verdict.outcome == "not_run" and _is_cuda(spec) and not _LAUNCHES.search(json.dumps(spec)):
                raise Verdict("broke_rule", "Its CUDA launches no kernel. Launch one, or use C.") from None
            raise

    def _build(self, spec: Spec, *, keep: bool) -> None:
        if _is_cuda(spec) and not self._machine["nvcc"]:
            raise Verdict(
                "not_run", "It is CUDA, and there is no nvcc here. It was not compiled, run or timed."
            )
        if not self._machine["g++"]:
            raise Verdict("not_run", "There is no C++ compiler here, so it was not compiled. Install g++.")
        file = self._file(spec)
        with self._building[file.name]:
            if self.cached(spec) is None:
                try:
                    library = self._compile(spec)
                except Verdict:
                    self._check_toolchain(spec)
                    raise
                if keep:
                    self._store(file, library)

    def _check_toolchain(self, failed: Spec) -> None:
        """A failed build is the candidate's fault only if a known good source of the same kind builds."""
        spec = _known_good_like(failed)
        if (file := self._file(spec)) in self._known_good or self.cached(spec):
            return
        try:
            library = self._compile(spec)
        except Verdict as verdict:
            why = "The compiler here fails on a sound kernel too, so this one was not judged."
            raise Verdict("not_run", f"{why} {verdict.detail}") from None
        self._known_good.add(file)
        if library and "source" not in spec:  # An extension takes a minute to build.
            self._store(file, library)

    def _compile(self, spec: Spec) -> bytes:
        # As text, since a candidate wrote it, and may have nested it deeper than a job's arguments can be.
        arguments = {"spec_json": json.dumps(spec), "cuda": _is_cuda(spec), "arch": self._machine["arch"]}
        try:
            with JobClient(self._sandbox, "toolchain:build", self._limits, **arguments) as job:
                message, library = job.receive()
        except JobEnded as ended:
            outcome: Outcome = "timeout" if ended.kind == "timeout" else "compile_error"
            raise Verdict(outcome, f"The compiler did not finish. {ended}") from None
        if "log" in message:
            raise Verdict("compile_error", f"It does not compile.\n{_first_errors(str(message['log']))}")
        return library

    def _store(self, file: Path, library: bytes) -> None:
        self._in_memory[file.name] = library
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
                draft.write(library)
                os.fsync(draft.fileno())
            Path(draft.name).replace(file)
            del self._in_memory[file.name]

    def _file(self, spec: Spec) -> Path:
        toolchain = {name: fact for name, fact in self._machine.items() if name != "id"}
        key = json.dumps([spec, toolchain, self._sandbox.describe()], sort_keys=True)
        return cache_folder("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()}.so"


def _is_cuda(spec: Spec) -> bool:
    return spec.get("language") == "cuda" or bool(spec.get("cuda_sources") or spec.get("with_cuda"))


def _known_good_like(spec: Spec) -> Spec:
    """It takes nothing from `spec` but its kind, so no candidate can make it fail."""
    if "source" in spec:
        language = "cuda" if _is_cuda(spec) else "c++" if spec.get("language") == "c++" else "c"
        return {"source": _GOOD_CUDA if _is_cuda(spec) else _GOOD_C, "language": language, "flags": []}
    extension = {"name": "sound", "cpp_sources": _GOOD_C, "functions": ["root"]}
    return extension | ({"cuda_sources": _GOOD_CUDA} if _is_cuda(spec) else {})


def _first_errors(log: str) -> str:
    """From the first error on, which is the one to fix, and without the folders that differ from job to job."""
    lines = [re.sub(r"(?<![\w.)\]])/[\w./+-]+/", "", line[:400]) for line in log.splitlines()]
    first = next((n for n, line in enumerate(lines) if re.search(r"\berror( #\d+)?:", line)), 0)
    return "\n".join(lines[first : first + 15])
