"""Training in several processes on this machine, which meet through a file and talk over loopback alone.

`accelerate launch` and `torchrun` open their rendezvous on every interface, with no password.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle

from rlvr_lab.errors import InputError

_RENDEZVOUS = "RLVR_RENDEZVOUS"


def in_processes(count: int, job: Callable[[], Any]) -> None:
    """Call `job` in each of `count` processes. The first to fail ends the rest, and its exception is raised here."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        try:
            (folder / "job").write_bytes(cloudpickle.dumps(job))
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise InputError(
                f"The arguments cannot be sent to another process ({error}). Name the verifier as file.py:function."
            ) from None
        shared = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)), **os.environ}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
        shared["PYTHONPATH"] = os.pathsep.join(sys.path)
        running = {}
        for rank in map(str, range(count)):
            own = {"RANK": rank, "LOCAL_RANK": rank, _RENDEZVOUS: f"file://{folder}/store"}
            command = [sys.executable, "-m", __name__, scratch]
            running[rank] = stack.enter_context(subprocess.Popen(command, env=shared | own))
            stack.callback(running[rank].terminate)
        while not all(code == 0 for code in [process.poll() for process in running.values()]):
            if failed := [rank for rank, process in running.items() if process.returncode]:
                if errors := sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns):
                    raise pickle.loads(errors[0].read_bytes())
                raise ChildProcessError(f"Training process {failed[0]} died. Repeat the call to resume.")
            time.sleep(0.1)


def process_group_options() -> dict[str, Any]:
    """For `init_process_group`. Whoever started them, the processes of one machine talk over loopback."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE"):
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, loopback)
    if _RENDEZVOUS not in os.environ:
        return {}
    place = {name: int(os.environ[name.upper()]) for name in ("rank", "world_size")}
    return {"init_method": os.environ[_RENDEZVOUS], **place}


def _work(folder: Path) -> None:
    try:
        pickle.loads((folder / "job").read_bytes())()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        draft = folder / os.environ["RANK"]
        draft.write_bytes(cloudpickle.dumps(error))
        draft.rename(draft.with_suffix(".error"))
        sys.exit(1)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
