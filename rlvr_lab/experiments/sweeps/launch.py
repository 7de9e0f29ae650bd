"""Running a job in a process of its own, here or on a node of a Ray cluster. A crash then costs only that job."""

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.process import BadMessage, Channel, ChannelClosed, exit_when_closed, spawn
from rlvr_lab.verifiers.serialize import pack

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
        worker = spawn(f"{__name__}:_work", env=environment, cwd=folder, stdout=file, stderr=file)
    reason, stop = "", stop or Event()
    with worker:
        with contextlib.suppress(ChannelClosed):
            worker.channel.send(packed)
        while (status := worker.process.poll()) is None:
            if stop.wait(_POLL_SECONDS):
                worker.kill()
        # With no wait, as a process that it left behind may hold the channel open.
        with contextlib.suppress(ChannelClosed, BadMessage, TimeoutError):
            reason = worker.channel.receive(deadline=monotonic()).decode(errors="replace")
    if status < 0:
        return f"Its process died of signal {-status}, which is 9 when memory runs out."
    return None if status == 0 else reason or f"Its process exited with status {status}."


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
    # For these, Ray would start a cluster, on every interface and with no password.
    if address.strip() in ("", "local"):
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


def _work(channel: Channel) -> int:
    """In the job's process. Only the reason of a failure is sent back. All else goes to the log."""
    packed = channel.receive()
    exit_when_closed(channel)
    try:
        pickle.loads(packed)()
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        channel.send((kind + " ".join(str(error).split())[:500]).encode(errors="replace"))
        return 1
    return 0
