"""Jobs on a SandboxFusion server. By default it isolates nothing, so each job brings the isolation of `local`.

The server cuts long output without a word, or hangs on it and reports a time-out. So a job runs under our own
runner, whose input and report travel as files.
"""

import base64
import json
import os
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from rlvr_lab.errors import Argument
from rlvr_lab.process import Bootstrap
from rlvr_lab.sandbox.base import Action, BaseSandbox, Files, python_action
from rlvr_lab.sandbox.protocol import Job, Limits, NoSandbox, SandboxError, Session, Unsupported
from rlvr_lab.sandbox.remote.job import RUNNER, SLACK_SECONDS, RunnerJob, most_seconds, payload

VARIABLE = "RLVR_FUSION_URL"
_STARTED = "rlvr-lab started"
_NOT_ISOLATED = 97
_INPUT, _REPORT = 30, 31  # The descriptors of the two files.
_ENCLOSE = Bootstrap("rlvr_lab.sandbox.jail.isolation:enclose", also=["rlvr_lab.sandbox.jail.answers"])
_CODE = f"""\
import os, sys
os.dup2(os.open("input", os.O_RDONLY), {_INPUT})
os.dup2(os.open("report", os.O_WRONLY | os.O_CREAT), {_REPORT})
os.remove("input")
with open("isolation") as file:
    isolation = file.read()
os.remove("isolation")
try:
    exec(isolation)
except Exception as error:
    print(error, file=sys.stderr, flush=True)
    os._exit({_NOT_ISOLATED})
print({_STARTED!r}, flush=True)
os.environ.update(PYTHONHASHSEED="0", TMPDIR=os.getcwd())
os.execv(sys.executable, [sys.executable, "-Xutf8", "-c", {RUNNER.FROM_DESCRIPTOR!r}, "{_INPUT}"])
"""


class _NotIsolated(SandboxError):
    """The server would not let a job isolate itself, so the job was not run."""


class FusionSandbox(BaseSandbox):
    """Sends each job to a SandboxFusion server of yours. It has no sessions or machines.

    Args:
        url: The server's address. By default, `RLVR_FUSION_URL`.
        isolate: Refuse a server on which a job cannot isolate itself. False leaves isolation to the server.
    """

    name = "fusion"
    one_shot = True
    """A job gets all its input before it starts, and nothing comes back until it has ended."""

    def __init__(self, *, url: str | None = None, isolate: bool = True) -> None:
        self._url, self._isolate = endpoint(url), isolate is not False
        try:
            trial = self.run("import platform; print(platform.python_version())", limits=Limits(seconds=20))
            if trial.exit_code != 0:
                raise _failed(f"a trial job did not finish: {trial.stderr or trial.status}")
        except _NotIsolated as error:
            raise NoSandbox(
                f"{error} Model code could get its files, variables and network. Allow user namespaces there, "
                "or go on regardless with ",
                Argument('sandbox="fusion-unsafe"', "--sandbox fusion-unsafe"),
                ", or FusionSandbox(isolate=False).",
            ) from None
        except SandboxError as error:
            fix = f"Check that it runs at {self._url}, on Linux, with Python 3.10 or later for its jobs."
            raise NoSandbox(f"{error} {fix}") from None
        self._python = trial.stdout.strip()

    def start(self, code: str, *, files: Files = None, limits: Limits | None = None) -> Job:
        limits = limits or Limits()
        return _Job(self._url, python_action(code, files, limits), limits, self._isolate)

    def session(self, *, limits: Limits | None = None) -> Session:
        raise Unsupported("The fusion sandbox has no sessions, as it keeps no files. Use local or docker.")

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "python": self._python, "isolation": "unknown"}

    def close(self) -> None:
        pass


def endpoint(url: str | None = None) -> str:
    """Where jobs are posted. It contacts nothing."""
    url = str(os.environ.get(VARIABLE, "") if url is None else url).strip()
    how = f"Set {VARIABLE} to its address, such as http://127.0.0.1:8080."
    if not url:
        raise NoSandbox(f"The fusion sandbox needs a SandboxFusion server of yours. {how}")
    if "@" in url:
        raise NoSandbox(f"The SandboxFusion address holds a password, which it has no use for. {how}")
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(url)
    except ValueError:
        raise NoSandbox(f"{url!r} is not the address of a SandboxFusion server. {how}") from None
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/run_code") + "/run_code").geturl()


class _Job(RunnerJob):
    """Collects its input, and runs at `finish`."""

    def __init__(self, url: str, action: Action, limits: Limits, isolate: bool) -> None:
        super().__init__(limits)
        self._url, self._limits, self._isolate = url, limits, isolate
        self._input = bytearray(payload(action, limits, _INPUT, _REPORT))

    def send(self, data: bytes) -> None:
        self._input += data

    def receive(self) -> bytes:
        if self._ending:
            return b""
        raise Unsupported("A job in the fusion sandbox sends no output before `finish`. Use local or docker.")

    def _close_input(self) -> None:
        pass

    def _release(self) -> None:
        pass

    def _pump(self) -> None:
        seconds = most_seconds(self._limits) + SLACK_SECONDS
        isolation = _ENCLOSE.program(disk_mb=self._limits.disk_mb + 1) if self._isolate else ""
        request = {
            "language": "python",
            "code": _CODE,
            "run_timeout": seconds,
            "files": {
                "input": base64.b64encode(self._input).decode(),
                "isolation": base64.b64encode(isolation.encode()).decode(),
            },
            "fetch_files": ["report"],
        }
        try:
            post = urllib.request.Request(
                self._url, json.dumps(request).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(post, timeout=seconds + SLACK_SECONDS) as connection:
                response = json.load(connection)
            if response["status"] == "SandboxError":  # With HTTP 200. The message starts with the whole code.
                raise _failed(response["message"].removeprefix(f"exception on running code {_CODE}: "))
            ran, report = response["run_result"], response["files"].get("report")
            self._read_lines(base64.b64decode(report or ""))
            timed_out, took = ran["status"] == "TimeLimitExceeded", ran["execution_time"]
            has_started = self._has_started or _STARTED in (ran["stdout"] or "")  # A job can spoil the file.
        except (OSError, HTTPException) as error:
            raise _failed(error) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise _failed("its response is not one of SandboxFusion's") from None
        if not has_started and ran.get("return_code") == _NOT_ISOLATED:
            raise _NotIsolated(
                f"A job cannot be isolated on this SandboxFusion server ({_brief(ran.get('stderr'))})."
            )
        if not has_started:
            raise _failed(f"the job did not start: {ran.get('stderr') or ran['status']}")
        self._end_unreported("timeout" if timed_out else "killed", (ran.get("stderr") or "")[-200:], took)


def _failed(why: object) -> SandboxError:
    return SandboxError(f"The SandboxFusion server failed ({_brief(why)}).")


def _brief(text: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())[-200:]
