"""Running one program against one suite. The host relays messages between two jobs, and runs neither's code."""

import json
import secrets
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from rlvr_lab.process import BadMessage, Bootstrap, ChannelClosed, JobChannel
from rlvr_lab.process.channel import frame, take_messages
from rlvr_lab.sandbox import Job, Limits, Result, Sandbox, SandboxError
from rlvr_lab.sandbox.base import Closing, longest
from rlvr_lab.verifiers.code.extraction import Program
from rlvr_lab.verifiers.code.literal import NotPlain, examine
from rlvr_lab.verifiers.code.rpc import HOST, READY
from rlvr_lab.verifiers.code.suite import UNNAMED, Suite

SPARE_CALLS = 1000
"""For a `Replay`, beyond one for each test. Each is a request, so an endless generator must not get more."""
MAX_TIMEOUTS = 3
"""After so many, the remaining tests count as failed. Otherwise one endless loop would cost a timeout a test."""
_ENDINGS = {
    "timeout": "ran out of time",
    "memory": "ran out of memory",
    "output": "gave too much output",
    "killed": "crashed",
}
_EXAMINER_SECONDS = 10  # For the tests' own work, such as importing NumPy.
_REPLAY_SECONDS = 1200
_CANDIDATE = Bootstrap("rlvr_lab.verifiers.code.candidate:main")
_EXAMINER = Bootstrap("rlvr_lab.verifiers.code.examiner:main")
_NOT_JSON = b"?"


@dataclass
class Trial:
    """How one program did on one suite."""

    total: int
    faults: list[str] = field(default_factory=list)
    """For each test that was run, why it failed, or "" if it passed."""
    timeouts: int = 0
    has_run: bool = False
    broken: str = ""
    """What is wrong with the tests themselves."""

    @property
    def passed(self) -> int:
        return self.faults.count("")

    def is_over(self, keep_going: bool) -> bool:
        return self.timeouts >= MAX_TIMEOUTS or (bool(self.faults[-1]) and not keep_going)

    def ending(self, result: Result) -> str:
        self.timeouts += result.status == "timeout"
        return _ENDINGS.get(result.status, "exited")


def run_trial(
    sandbox: Sandbox,
    program: Program,
    suite: Suite,
    limits: Limits,
    *,
    keep_going: bool,
    for_tests: Sandbox | None,
    quote: bool,
) -> Trial:
    """With `keep_going`, a failed test does not end the trial. Raises SandboxError.

    `for_tests` is where tests that are code run. Only with `quote` does a fault hold anything of its test.
    """
    if program.whole:
        return _run_pairs(sandbox, program, suite, limits, keep_going, quote)
    return _run_cases(sandbox, for_tests, program, suite, limits, keep_going, quote)


def is_one_shot(sandbox: Sandbox) -> bool:
    """Whether its jobs cannot be talked to while they run."""
    return getattr(sandbox, "one_shot", False) is True  # A proxy has every attribute.


def _run_pairs(
    sandbox: Sandbox, program: Program, suite: Suite, limits: Limits, keep_going: bool, quote: bool
) -> Trial:
    trial = Trial(len(suite.pairs))
    for given, expected in suite.pairs:
        result = sandbox.run(program.source, stdin=given.removesuffix("\n") + "\n", limits=limits)
        if result.exit_code is None:
            fault = trial.ending(result)
        elif result.exit_code:
            error = result.stderr.strip().rpartition("\n")[2][:160]
            exited = f"exited with status {result.exit_code}" + f" ({error})" * bool(error)
            fault = exited if quote else "exited with an error"
        elif _same_output(result.stdout, expected):
            fault = ""
        else:
            fault = f"printed {result.stdout[:80]!r}" if quote else "printed the wrong output"
        trial.faults.append(fault and f"on the input {given[:80]!r}, " * quote + f"the program {fault}")
        if trial.is_over(keep_going):
            break
    return trial


def _same_output(printed: str, expected: str) -> bool:
    """White space at the end of a line, and empty lines at either end, do not count."""

    def lines(text: str) -> str:
        return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")

    return lines(printed) == lines(expected)


def _run_cases(
    sandbox: Sandbox,
    for_tests: Sandbox | None,
    program: Program,
    suite: Suite,
    limits: Limits,
    keep_going: bool,
    quote: bool,
) -> Trial:
    names = {name: program.main if own == UNNAMED else own for name, own in suite.names.items()}
    code = _CANDIDATE.files(code=program.source, classes=suite.classes)

    def start_candidate() -> Job:
        if is_one_shot(sandbox):
            return Replay(sandbox, code, limits, len(suite.cases))
        return sandbox.start(_CANDIDATE.FROM_FILE, files=code, limits=limits)

    if suite.literal:
        with suppress(NotPlain):
            examiner = examine(suite.literal, names, quote=quote)
            return _relay(examiner, start_candidate, Trial(len(suite.cases)), keep_going)
    if for_tests is None:
        return Trial(len(suite.cases), ["the code gave no plain data, and there is no sandbox to check more"])

    about = {"names": names, "entry": program.main or suite.entry, "classes": suite.classes}
    tests = _EXAMINER.files(cases=suite.cases, keep_going=keep_going, quote=quote, **about)
    roomy = replace(
        limits,
        seconds=longest(limits.seconds) * (MAX_TIMEOUTS if keep_going else 1) + _EXAMINER_SECONDS,
        cpu_seconds=limits.cpu + _EXAMINER_SECONDS,
        output_bytes=2 * limits.output_bytes,
    )
    if is_one_shot(sandbox):  # They wait for a request at each call. Their CPU time is still capped.
        roomy = replace(roomy, seconds=roomy.seconds + _REPLAY_SECONDS)
    trial = Trial(len(suite.cases))
    with for_tests.start(_EXAMINER.FROM_FILE, files=tests, limits=roomy) as job:
        with suppress(StopIteration):
            return _relay(_conversation(job), start_candidate, trial, keep_going)
        result = job.finish()
    if trial.has_run:  # What the code returned may be what brought the tests down.
        trial.faults.append(f"checking the code's result {trial.ending(result)}")
    elif result.status in ("timeout", "memory"):
        trial.broken = f"they {trial.ending(result)} before they called the code"
    else:
        raise _did_not_start(result)
    return trial


def _conversation(job: Job) -> Generator[bytes, bytes, None]:
    """The examiner's job, in the form of `literal.examine`."""
    examiner = JobChannel(job)
    with suppress(ChannelClosed, BadMessage):
        while True:
            message = examiner.receive()
            response = yield message
            if not message.startswith(HOST):
                examiner.send(response)


def _relay(
    examiner: Generator[bytes, bytes, None], start: Callable[[], Job], trial: Trial, keep_going: bool
) -> Trial:
    """Only the examiner's messages are read as verdicts."""
    with ExitStack() as running:
        message, candidate = next(examiner), None
        while True:
            response = b""
            match json.loads(message.removeprefix(HOST)) if message.startswith(HOST) else None:
                case None:
                    if candidate is None:
                        candidate = _when_ready(running.enter_context(start()))
                        trial.has_run = True
                    response = _ask(candidate, message, trial)
                case ["restart"]:
                    running.close()
                    candidate = None
                case ["broken", why]:
                    return replace(trial, broken=why)
                case ["unloadable", why]:
                    trial.faults.append(f"the code {why} before any function was called")
                    return trial
                case ["case", fault]:
                    trial.faults.append(fault)
                    if len(trial.faults) == trial.total or trial.is_over(keep_going):
                        return trial
            message = examiner.send(response)


def _when_ready(job: Job) -> JobChannel:
    """Until then the model's code has not run, so a failure is the sandbox's."""
    candidate = JobChannel(job)
    with suppress(ChannelClosed, BadMessage):
        if candidate.receive() == READY:
            return candidate
    raise _did_not_start(job.finish())


def _ask(candidate: JobChannel, message: bytes, trial: Trial) -> bytes:
    """What the examiner is given: the candidate's response, or the host's account of how the candidate ended."""
    candidate.send(message)
    try:
        response = candidate.receive()
    except ChannelClosed:
        return HOST + trial.ending(candidate.job.finish()).encode()
    except BadMessage:
        return _NOT_JSON
    return _NOT_JSON if response.startswith(HOST) else response


def _did_not_start(result: Result) -> SandboxError:
    return SandboxError(f"a job did not start ({result.stderr.strip()[-200:] or result.status})")


class Replay(Closing, Job):
    """The candidate's job, in a sandbox that gives nothing back until a job has ended.

    For each call the job runs again from the start, with every call so far, and only its last response is new.
    So it receives what a live job would, and never what the tests expect.
    """

    def __init__(self, sandbox: Sandbox, files: dict[str, bytes], limits: Limits, tests: int) -> None:
        self._sandbox, self._files, self._limits = sandbox, files, limits
        self._most_calls = tests + SPARE_CALLS
        # What the code drew for an earlier answer, it must draw again.
        self._code = f"import random; random.seed({secrets.randbits(64)})\n{_CANDIDATE.FROM_FILE}"
        self._calls: list[str] = []
        self._result = Result("killed", None, "", "", 0.0)

    def send(self, data: bytes) -> None:
        self._calls.append(data.decode())

    def receive(self) -> bytes:
        if len(self._calls) > self._most_calls:
            self._result = Result("timeout", None, "", "", self._result.seconds)
            return b""
        stdin = "".join(self._calls)
        self._result = self._sandbox.run(self._code, stdin=stdin, files=self._files, limits=self._limits)
        output = bytearray(self._result.stdout.encode())
        try:
            new = next(islice(take_messages(output), len(self._calls), None), None)
        except BadMessage:
            return bytes(output)  # For the channel to refuse.
        return b"" if new is None else frame(new)

    def finish(self) -> Result:
        return self._result

    def close(self) -> None:
        pass
