"""The judge of kernels. The reference and the candidate are two jobs in a sandbox, and neither sees the other."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from filelock import FileLock

from rlvr_lab.errors import InputError
from rlvr_lab.installation import cache_folder
from rlvr_lab.kernels import rules
from rlvr_lab.kernels.builds import Builds, Spec
from rlvr_lab.kernels.problems import (
    MAX_SOURCE_BYTES,
    Problem,
    load_problem,
    load_problems,
    parse,
    read_source,
)
from rlvr_lab.kernels.result import KernelResult, KernelSuite, Verdict
from rlvr_lab.kernels.sides import Call, NotBuilt, Side
from rlvr_lab.kernels.trial import (
    CHECKS,
    FEWEST_ITERATIONS,
    CannotVary,
    OutOfMemory,
    Trial,
    candidates_doing,
    stage,
)
from rlvr_lab.kernels.workers import JobEnded, Worker, has_gpu, torch_sandbox
from rlvr_lab.sandbox import Limits, NoSandbox, Sandbox, SandboxError
from rlvr_lab.sandbox.base import Closing
from rlvr_lab.verifiers.usage import spend

_MOST_BUILDS = 8
_SUSPECT = 10
_CROWDED = 0.1
"""The share of a GPU's memory above which, with none of our jobs running, others are using it."""


@dataclass
class Gaps:
    """What a candidate asks for that this machine cannot run. It is given stand-ins, and judged as far as can be."""

    why: str = ""
    triton: bool = False
    libraries: list[Spec] = field(default_factory=list)


class KernelEvaluator(Closing):
    """Keeps its workers warm until it is closed. It may be used from many threads.

    device: `cpu`, `cuda` or `cuda:N`. By default the first GPU, if there is one.
    gpu: for the `modal` sandbox, the GPU to rent.
    allow: PyTorch operators and other libraries that a candidate may use, by name, or `all`.
    tolerance: in place of the one for the output's type.
    vary: whether signs and scales of the inputs are varied.
    timeout: the seconds that a candidate's own code has in all. `build_timeout` is each compilation's.
    """

    def __init__(
        self,
        *,
        sandbox: str | Sandbox | None = None,
        device: str | None = None,
        gpu: str | None = None,
        allow: str | Iterable[str] = (),
        tolerance: float | None = None,
        vary: bool = True,
        iterations: int = 100,
        timeout: float = 30.0,
        build_timeout: float = 600.0,
        memory_mb: int = 4096,
    ) -> None:
        _check(device, tolerance, iterations, timeout, build_timeout)
        self.allow = tuple(
            sorted({name.strip("_ ") for name in ([allow] if isinstance(allow, str) else allow)})
        )
        self.tolerance, self.vary, self.iterations = tolerance, bool(vary), int(iterations)
        self.timeout, self.build_timeout = float(timeout), float(build_timeout)
        if isinstance(sandbox, str | None):
            is_there = bool(gpu) if sandbox == "modal" else has_gpu()
        else:
            is_there = bool(getattr(sandbox, "gpu", sandbox.name == "unsafe" and has_gpu()))
        self.device = device or ("cuda" if is_there or gpu else "cpu")
        # On a GPU, Triton compiles and tunes a kernel in its first call.
        self._tuning_seconds = float(build_timeout) * (self.device != "cpu")
        # A job also waits for the other side, and makes its inputs.
        self.limits = Limits(
            seconds=4 * self.timeout + self._tuning_seconds + 60,
            memory_mb=memory_mb,
            processes=256,
            disk_mb=max(512, memory_mb),  # The inputs are shared through a file.
            output_bytes=2**29,
        )
        self.sandbox = torch_sandbox(sandbox, gpu=self.device != "cpu" and (gpu or True))
        self._is_ours = self.sandbox is not sandbox
        try:
            # An evaluation takes two workers, and they load torch side by side.
            count = 2 if getattr(self.sandbox, "preload", ()) else 1
            with ThreadPoolExecutor(count) as pool:
                self.machine: dict[str, Any] = list(pool.map(self._survey, range(count)))[-1]
        except (JobEnded, SandboxError) as error:
            self.close()
            cause = str(error).strip().rpartition("\n")[2]
            fix = "Its image needs torch." if self.device == "cpu" else "For the CPU, give --device cpu."
            raise NoSandbox(
                f"Kernels cannot run on {self.device} in {self.sandbox.name} ({cause}). {fix}"
            ) from None
        self._builds = Builds(self.sandbox, self.machine, self.limits, float(build_timeout))

    def evaluate(self, problem: str | Path | Problem, candidate: str | Path) -> KernelResult:
        """`candidate` is the source that defines `ModelNew`, or a `Path` to it. Nothing that it does raises."""
        problem = load_problem(problem)
        source = read_source(candidate) if isinstance(candidate, Path) else str(candidate)
        seconds: dict[str, float] = {}
        try:
            result = self._with_builds(problem, source, seconds)
        except Verdict as verdict:
            result = KernelResult(verdict.outcome, verdict.detail, retry=verdict.retry)
        except SandboxError as error:
            result = KernelResult("fault", str(error), retry=True)
        spend(sandbox_seconds=sum(seconds.values()) - seconds.get("wait", 0))
        return replace(result, device=self.machine["name"], seconds=seconds)

    def suite(
        self,
        problems: Any,
        candidates: str | Path,
        *,
        on_result: Callable[[str, KernelResult], None] | None = None,
    ) -> KernelSuite:
        """Each problem against the file of the same name in the folder `candidates`. One with none earns 0."""
        results = {}
        for problem, file in self.candidate_files(problems, candidates).items():
            found = read_candidate(file)
            results[problem.name] = self.evaluate(problem, found) if isinstance(found, str) else found
            if on_result:
                on_result(problem.name, results[problem.name])
        return KernelSuite(results)

    @staticmethod
    def candidate_files(problems: Any, candidates: str | Path) -> dict[Problem, Path]:
        folder = Path(candidates).expanduser()
        files = {problem: folder / f"{problem.name}.py" for problem in load_problems(problems)}
        if not any(file.is_file() for file in files.values()):
            example = next(iter(files.values())).name
            raise InputError(
                f"{folder} holds no candidate. Name a folder with a file for each problem, as {example}."
            )
        return files

    def settings(self) -> dict[str, Any]:
        """Every choice that can change a result, as JSON."""
        chosen = {name: getattr(self, name) for name in ("tolerance", "vary", "iterations", "timeout")}
        machine = {name: self.machine[name] for name in ("name", "torch", "triton", "g++", "nvcc")}
        return chosen | machine | {"allow": list(self.allow), "memory_mb": self.limits.memory_mb}

    def relaxed(self) -> "KernelEvaluator":
        """On the same workers, with every operator allowed and the fewest calls timed."""
        other = copy.copy(self)
        other.allow, other.iterations, other._is_ours = (rules.ALL,), FEWEST_ITERATIONS, False
        return other

    def job(self, main: str, **plan: Any) -> Worker:
        """Start one of `jobs` on the device."""
        return Worker(self.sandbox, main, self.limits, device=self.device, **plan)

    def side(self, worker: Worker, missing: Collection[Spec] = ()) -> Side:
        return Side(worker, self.timeout, lambda spec: b"" if spec in missing else self._builds.kept(spec))

    def building(
        self, attempt: Callable[[], Any], seconds: dict[str, float], gaps: Gaps | None = None
    ) -> Any:
        """Try again after each library that an attempt lacks is built. Nobody holds the device meanwhile."""
        for _ in range(_MOST_BUILDS + 1):
            try:
                with self._device_to_ourselves(seconds):
                    return attempt()
            except NotBuilt as lacking:
                try:
                    with stage(seconds, "compile"):
                        self._builds.build(lacking.spec)
                except Verdict as verdict:
                    if verdict.outcome != "not_run" or gaps is None:
                        raise
                    gaps.why = verdict.detail
                    gaps.libraries.append(lacking.spec)
        raise Verdict("broke_rule", f"It builds over {_MOST_BUILDS} libraries, or a different one each time.")

    def close(self) -> None:
        if self._is_ours:
            self.sandbox.close()

    def _survey(self, _: int) -> dict[str, Any]:
        with self.job("survey") as worker:
            return worker.hear()[0]

    def _with_builds(self, problem: Problem, source: str, seconds: dict[str, float]) -> KernelResult:
        is_triton, gaps = "triton" in _screened(source, self.allow), Gaps()
        judged = partial(self._judged, partial(self._attempt, problem, source, is_triton, gaps, seconds))
        if is_triton and not self.machine["triton"]:
            gaps.why = "It needs Triton, which is not here, so it was not run. Run: pip install triton"
        elif is_triton and self.device == "cpu" and "bfloat16" in rules.names_in(parse(problem.source)):
            gaps.why = "Triton's interpreter gets bfloat16 wrong, so with no GPU it was not run."
        gaps.triton = bool(gaps.why)
        try:
            return judged(seconds, gaps)
        except OutOfMemory:
            pass  # There is room now, and may not have been then.
        except Verdict as verdict:
            was_interpreted = is_triton and self.device == "cpu" and not gaps.triton
            if not (verdict.outcome == "crash" and was_interpreted and rules.calls_libdevice(parse(source))):
                raise
            gaps.triton = True
            gaps.why = "Triton's interpreter has no libdevice, so with no GPU it was not run."
        return judged(seconds, gaps)

    def _judged(self, attempt: Callable[..., Any], seconds: dict[str, float], gaps: Gaps) -> KernelResult:
        try:
            return self.building(partial(attempt, varied=self.vary), seconds, gaps)
        except CannotVary:
            return self.building(partial(attempt, varied=False), seconds, gaps)

    def _attempt(
        self,
        problem: Problem,
        source: str,
        is_triton: bool,
        gaps: Gaps,
        seconds: dict[str, float],
        *,
        varied: bool,
    ) -> KernelResult:
        triton = "stand-in" if gaps.triton else "interpreted" if is_triton and self.device == "cpu" else None
        untimed = bool(triton or gaps.why)
        try:
            with ExitStack() as jobs:
                with stage(seconds, "reference"):
                    reference = self.side(jobs.enter_context(self.job("supervisor", problem=problem.source)))
                    trial = Trial(reference, self.allow, self.tolerance, self.timeout, varied, gaps.why)
                    trial.run_reference()
                with stage(seconds, "load"), candidates_doing():
                    plan = {"candidate": source, "triton": triton, "untimed": untimed}
                    job = jobs.enter_context(self.job("supervisor", problem=problem.inputs_source, **plan))
                    candidate = self.side(job, gaps.libraries)
                    candidate.load()
                with stage(seconds, "check"):
                    candidate.seconds += self._tuning_seconds * is_triton
                    trial.check(candidate)
                    candidate.seconds = min(candidate.seconds, self.timeout)
                told = f"Right on {CHECKS} inputs"
                if self.vary and not varied:
                    told += " (not varied, as the reference has no finite answer then)"
                if gaps.why:
                    why = "It loads a kernel that it does not call and this machine cannot run"
                    return KernelResult("untimed", f"{told}. {why}, so it was not timed. Remove that.")
                if untimed:
                    why = "With no GPU it was not timed, so speed earns nothing."
                    return KernelResult("untimed", f"{told}, in Triton's interpreter. {why}")
                with stage(seconds, "time"):
                    return _timed(told, trial.time(candidate, self.iterations))
        except JobEnded as ended:  # The reference's, before there was a candidate.
            shrink = " It may be too large for this machine: try --max-size."
            detail = f"The problem {problem.name} does not run. {ended}"
            detail += shrink * (ended.kind == "timeout" or ended.memory)
            retry = ended.memory and self.device != "cpu" and self._is_crowded()
            raise Verdict("fault", detail, retry=retry) from None
        except OutOfMemory:
            with stage(seconds, "reference"):
                self._check_room(problem)
            raise

    def _check_room(self, problem: Problem) -> None:
        """A candidate can claim to be out of memory, so a second reference is tried in its place."""
        try:
            with ExitStack() as jobs:
                for _ in range(2):
                    side = self.side(jobs.enter_context(self.job("supervisor", problem=problem.source)))
                    side.load()
                    side.call(Call(varied=False, watched=False))
        except JobEnded as ended:
            detail = f"There is no room for a candidate beside the reference. {ended}"
            retry = self.device == "cpu" or self._is_crowded()
            raise Verdict("fault", f"{detail} Free some memory, or try --max-size.", retry=retry) from None

    def _is_crowded(self) -> bool:
        try:
            with self.job("survey", memory=True) as worker:
                return bool(worker.hear()[0]["in_use"] > _CROWDED)
        except JobEnded:
            return True

    @contextmanager
    def _device_to_ourselves(self, seconds: dict[str, float]) -> Iterator[None]:
        """Against other threads and processes. A rented job has a device of its own."""
        lock: AbstractContextManager[Any] = nullcontext()
        if self.sandbox.name != "modal":
            lock = FileLock(cache_folder("kernels") / f"{self.machine['id']}.lock", poll_interval=0.01)
        with ExitStack() as held:
            with stage(seconds, "wait"):
                held.enter_context(lock)
            yield


def read_candidate(file: Path) -> str | KernelResult:
    """Of a suite, in which a file that is missing is empty, and one that cannot be read earns 0."""
    try:
        return read_source(file) if file.is_file() else ""
    except InputError as error:
        return KernelResult("compile_error", str(error))


def _screened(source: str, allow: tuple[str, ...]) -> set[str]:
    if not source.strip():
        raise Verdict("no_answer", "There is no candidate.")
    if len(source) > MAX_SOURCE_BYTES:
        raise Verdict("broke_rule", f"It has over {MAX_SOURCE_BYTES:,} characters, so it was not read.")
    try:
        names = rules.names_in(parse(source))
    except SyntaxError as error:
        where = f", on line {error.lineno}" * bool(error.lineno)
        raise Verdict("compile_error", f"It is not Python: {error.msg}{where}.") from None
    rules.check_source(names, allow)
    return names


def _timed(told: str, figures: dict[str, Any]) -> KernelResult:
    result = KernelResult("correct", "", **figures)
    detail = (
        f"{told}, and {result.speedup:.3g} times as fast as the reference ({result.low:.3g} to {result.high:.3g}): "
        f"{result.candidate_ms:.3g} ms against {result.reference_ms:.3g} ms, over {result.iterations} calls."
    )
    detail += " That is inside the timing noise, and counts as 1." * (result.counted_speedup == 1)
    detail += f" Read any kernel that is over {_SUSPECT} times as fast." * (figures["speedup"] > _SUSPECT)
    return replace(result, detail=detail)


def _check(device: Any, tolerance: Any, iterations: Any, timeout: Any, build_timeout: Any) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise InputError(f"The device is {device!r}. Give cpu, cuda or cuda:N.")
    if not isinstance(iterations, Integral) or not FEWEST_ITERATIONS <= int(iterations) <= 10_000:
        raise InputError(
            f"iterations is {iterations!r}. Give a whole number from {FEWEST_ITERATIONS} to 10,000."
        )
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) <= 0.1):
        raise InputError(f"tolerance is {tolerance!r}. Give a number above 0 and at most 0.1.")
    for name, value in (("timeout", timeout), ("build_timeout", build_timeout)):
        if not isinstance(value, Real) or not 0 < float(value) <= 86_400:
            raise InputError(f"{name} is {value!r}. Give seconds, above 0 and at most 86,400.")
