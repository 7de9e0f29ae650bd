"""Running a job in a process of its own, here or on a node of a Ray cluster. A crash then costs only that job."""

import contextlib
import os
import pickle
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.verifiers.serialize import pack

_LENGTH = struct.Struct("<Q")
_RAY_RETRIES = 3
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    work: Callable[[], None]
    log: Path
    cpus: float | None
    gpus: float


Outcome = Future[str | None]
"""Why a job failed, or None."""
Start = Callable[[Job], Outcome]


def in_a_process(
    packed: bytes, log: str, folder: str, threads: int | None, stop: Event | None = None
) -> str | None:
    """Wait for it. It ends by itself when this process does, however that ends."""
    if not Path(log).parent.is_dir():
        return f"This node cannot see {Path(log).parent}. The sweep's folder must be on a disk that all nodes share."
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with Path(log).open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=file,
            env=environment,
            cwd=folder,
        )
    with process:
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(_LENGTH.pack(len(packed)) + packed)
            process.stdin.flush()
        while process.poll() is None:
            if (stop or Event()).wait(_POLL_SECONDS):
                process.kill()
        os.set_blocking(
            process.stdout.fileno(), False
        )  # A process that it left behind may hold the pipe open.
        said = (process.stdout.read() or b"").decode(errors="replace")
    if process.returncode < 0:
        return f"Its process died of signal {-process.returncode}, which is 9 when memory runs out."
    return (
        None if process.returncode == 0 else said or f"Its process exited with status {process.returncode}."
    )


@contextlib.contextmanager
def locally() -> Iterator[Start]:
    """One job at a time, as one uses every core."""
    pool, stop = ThreadPoolExecutor(1), Event()
    try:
        yield lambda job: pool.submit(in_a_process, *_arguments(job, job.cpus), stop)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


@contextlib.contextmanager
def on_ray(address: str, needs: list[tuple[float | None, float]]) -> Iterator[Start]:
    """A job whose node is lost starts again on another, from its last checkpoint."""
    if address.strip() in (
        "",
        "local",
    ):  # Ray would start a cluster, on every interface and with no password.
        raise InputError(
            "A sweep joins a Ray cluster and starts none. Give its head's HOST:PORT, or leave Ray out."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise InputError("A sweep on Ray needs it installed. Run: pip install ray") from None
    started: list[Any] = []
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
            except (ConnectionError, ValueError, RuntimeError) as error:
                why = " ".join(str(error).split())[:200]
                raise InputError(
                    f"Ray did not answer at {address} ({why}). Give its head's HOST:PORT."
                ) from None
            stack.callback(ray.shutdown)
        stack.callback(lambda: [ray.cancel(each, force=True) for each in started])
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for cpus, gpus in needs:
            if not any(node.get("CPU", 0) >= (cpus or 1) and node.get("GPU", 0) >= gpus for node in nodes):
                raise InputError(
                    f"No node has the {cpus or 1:g} CPUs and {gpus:g} GPUs of a cell. Lower cpus or gpus."
                )
        remote = ray.remote(in_a_process)

        def start(job: Job) -> Outcome:
            options = {"num_cpus": job.cpus or 1, "num_gpus": job.gpus, "max_retries": _RAY_RETRIES}
            started.append(remote.options(**options).remote(*_arguments(job, job.cpus or 1)))
            return started[-1].future()

        yield start


def _arguments(job: Job, cpus: float | None) -> tuple[bytes, str, str, int | None]:
    job.log.parent.mkdir(parents=True, exist_ok=True)
    return pack(job.work), str(job.log.resolve()), str(Path.cwd()), max(1, int(cpus)) if cpus else None


def _main() -> int:
    """Standard output is kept for the reason of a failure. All else goes to the log."""
    reason = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    with open(0, "rb", closefd=False) as given:
        packed = given.read(*_LENGTH.unpack(given.read(_LENGTH.size)))
    Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    try:
        pickle.loads(packed)()
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        print(kind + " ".join(str(error).split())[:500], end="", file=reason, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
