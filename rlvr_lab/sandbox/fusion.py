"""Jobs on a SandboxFusion server. By default it isolates nothing, so each job brings the walls of `local` with it.

The server cuts long output without a word, or hangs on it and reports a time-out. So a job runs under our own
runner, whose input and report travel as files.
"""

import base64
import functools
import json
import os
import urllib.request
from http.client import HTTPException
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

from rlvr_lab.sandbox.base import BaseSandbox, Closing, Files, as_bytes, checked_files
from rlvr_lab.sandbox.protocol import Job, Limits, NoSandbox, Result, SandboxError, Session, Unsupported
from rlvr_lab.sandbox.remote.transcript import BOOT, SLACK_SECONDS, Transcript, encode, most_seconds

VARIABLE = "RLVR_FUSION_URL"
_STARTED = "rlvr-lab started"
_NO_WALLS = 97
_ENCLOSURE = "jail/__init__ jail/program jail/layout jail/answers jail/walls remote/enclosure"
_CODE = f"""\
import json, os, sys
os.dup2(os.open("given", os.O_RDONLY), 30)
os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT), 31)
os.remove("given")
with open("walls") as file:
    sources, disk_mb = json.load(file)
os.remove("walls")
try:
    for name, source in sources.items():
        module = sys.modules[name] = type(sys)(name)
        exec(compile(source, name, "exec"), vars(module))
    if sources:
        module.enclose(disk_mb)
except Exception as error:
    print(error, file=sys.stderr, flush=True)
    os._exit({_NO_WALLS})
print({_STARTED!r}, flush=True)
os.environ.update(PYTHONHASHSEED="0", TMPDIR=os.getcwd())
os.execv(sys.executable, [sys.executable, "-Xutf8", "-c", {BOOT!r}, "30", "31"])
"""


class _NoWalls(SandboxError):
    """The server would not let a job isolate itself, so the job was not run."""


class FusionSandbox(BaseSandbox):
    """Sends each job to the server at `url`, or else at `RLVR_FUSION_URL`. It has no sessions or machines.

    A server on which a job cannot be isolated is refused. `isolate=False` leaves isolation to the server.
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
        except _NoWalls as error:
            raise NoSandbox(
                f"{error} Model code could get its files, variables and network. Allow user namespaces there, "
                "or go on regardless with --sandbox fusion-unsafe, or FusionSandbox(isolate=False)."
            ) from None
        except SandboxError as error:
            fix = f"Check that it runs at {self._url}, on Linux, with Python 3.10 or later for its jobs."
            raise NoSandbox(f"{error} {fix}") from None
        self._python = trial.stdout.strip()

    def start(self, code: str, *, files: Files = None, limits: Limits | None = None) -> Job:
        limits = limits or Limits()
        order = ("python", as_bytes(code), checked_files(files, limits))
        return _Job(self._url, encode(order, limits), limits, self._isolate)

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


@functools.cache
def _enclosure() -> dict[str, str]:
    """By module. Read, not imported: they need Linux, and the host may be a Mac."""
    folder, sources = resources.files("rlvr_lab.sandbox"), {}
    for file in _ENCLOSURE.split():
        name = "rlvr_lab.sandbox." + file.removesuffix("/__init__").replace("/", ".")
        sources[name] = (folder / f"{file}.py").read_text("utf-8")
    return sources


class _Job(Closing, Job):
    """Collects its input, and runs at `finish`."""

    def __init__(self, url: str, order: bytes, limits: Limits, isolate: bool) -> None:
        self._url, self._given, self._limits, self._isolate = url, bytearray(order), limits, isolate
        self._said = Transcript(limits)

    def send(self, data: bytes) -> None:
        self._given += data

    def receive(self) -> bytes:
        if self._said.ending:
            return b""
        raise Unsupported("A job in the fusion sandbox cannot be heard before `finish`. Use local or docker.")

    def finish(self) -> Result:
        if not self._said.ending:
            self._run()
        return self._said.result()

    def close(self) -> None:
        self._said.end("killed")

    def _run(self) -> None:
        seconds = most_seconds(self._limits) + SLACK_SECONDS
        walls = json.dumps([_enclosure() if self._isolate else {}, self._limits.disk_mb + 1]).encode()
        request = {
            "language": "python",
            "code": _CODE,
            "run_timeout": seconds,
            "files": {
                "given": base64.b64encode(self._given).decode(),
                "walls": base64.b64encode(walls).decode(),
            },
            "fetch_files": ["said"],
        }
        try:
            post = urllib.request.Request(
                self._url, json.dumps(request).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(post, timeout=seconds + SLACK_SECONDS) as response:
                reply = json.load(response)
            if reply["status"] == "SandboxError":  # With HTTP 200. The message starts with the whole code.
                raise _failed(reply["message"].removeprefix(f"exception on running code {_CODE}: "))
            ran, said = reply["run_result"], reply["files"].get("said")
            self._said.add(base64.b64decode(said or ""))
            timed_out, took = ran["status"] == "TimeLimitExceeded", ran["execution_time"]
            has_started = self._said.started or _STARTED in (ran["stdout"] or "")  # A job can spoil the file.
        except (OSError, HTTPException) as error:
            raise _failed(error) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise _failed("its reply is not one of SandboxFusion's") from None
        if not has_started and ran.get("return_code") == _NO_WALLS:
            raise _NoWalls(
                f"A job cannot be isolated on this SandboxFusion server ({_brief(ran.get('stderr'))})."
            )
        if not has_started:
            raise _failed(f"the job did not start: {ran.get('stderr') or ran['status']}")
        self._said.end("timeout" if timed_out else "killed", took, (ran.get("stderr") or "")[-200:])


def _failed(why: object) -> SandboxError:
    return SandboxError(f"The SandboxFusion server failed ({_brief(why)}).")


def _brief(said: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(said)).split())[-200:]
