"""One sandbox's machines, as the engine sees them: making their containers, and leaving nothing behind."""

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from typing import Any

import docker

from rlvr_lab.sandbox.docker import engine, shell
from rlvr_lab.sandbox.docker.line import Line
from rlvr_lab.sandbox.protocol import Limits

# Enough for root to own any file, change user and signal its processes, as a package manager or a service does.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE"]
_OWN_PROCESSES = 12
"""Four shells, and the runtime's threads as it starts a command."""
_JANITOR = (
    "import sys; from rlvr_lab.sandbox.docker import engine as e; e.remove_all(e.connect()[0], sys.argv[1])"
)


class Fleet:
    def __init__(
        self, api: docker.APIClient, runtime: str, security: list[str], owner: str, root: str | None
    ) -> None:
        self.api, self.runtime, self._security, self._owner = api, runtime, security, owner
        self.root = root
        """The engine's folder, if it is on this machine."""
        self.shares_kernel = runtime in ("runc", "crun")
        """If not, the runtime keeps its own view of the files, and the engine's may differ."""
        self._lock = threading.Lock()
        self._spent: list[str] = []
        self._janitor: weakref.finalize[Any, Any] | None = None

    def launch(self, image: str, limits: Limits, network: bool) -> tuple[str, Line]:
        """Start a container, and give its id and the line to `shell.KEEPER`."""
        self._hire_janitor()
        memory = f"{limits.memory_mb + (24 if self.shares_kernel else 96)}m"
        processes, file_bytes = limits.processes + _OWN_PROCESSES, limits.disk_mb * 2**20
        # The kernel's own count of root's processes covers the whole host. gVisor's covers the container.
        ulimits = {"core": 0, "fsize": file_bytes} | ({} if self.shares_kernel else {"nproc": processes})
        host = self.api.create_host_config(
            runtime=self.runtime,
            network_mode="bridge" if network else "none",
            ipc_mode="private",
            cap_drop=["ALL"],
            cap_add=_CAPABILITIES,
            security_opt=self._security,
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=10**9,
            pids_limit=processes if self.shares_kernel else 1024 + 4 * processes,
            ulimits=[{"name": name, "soft": most, "hard": most} for name, most in ulimits.items()],
            init=False,
            auto_remove=True,
            log_config={"type": "none"},
        )
        container = self.api.create_container(
            image,
            entrypoint=["/bin/sh", "-c", shell.KEEPER],
            user="0:1",  # Commands are in another group, so they cannot open its streams by accident.
            hostname="sandbox",
            stdin_open=True,
            healthcheck={"test": ["NONE"]},
            labels={engine.LABEL: self._owner},
            use_config_proxy=False,
            host_config=host,
        )["Id"]
        return container, engine.start_attached(self.api, container)

    def discard(self, *, container: str | None = None, image: str | None = None) -> None:
        """Remove it, while the caller goes on."""
        threading.Thread(target=self._remove, args=(container, image), daemon=True).start()

    def close(self) -> None:
        """Call it once the sandbox has removed everything."""
        with self._lock:
            if self._janitor and (waiting := self._janitor.detach()):
                process = waiting[2][0]
                process.kill()
                process.communicate()
            self._janitor, self._spent = None, []

    def _remove(self, container: str | None, image: str | None) -> None:
        with contextlib.suppress(*engine.FAULTS):
            engine.remove_containers(self.api, [container] if container else [])
            with self._lock:  # A snapshot's image can go only after the machines and snapshots made from it.
                self._spent = engine.remove_images(self.api, self._spent + ([image] if image else []))

    def _hire_janitor(self) -> None:
        """No image removes itself. So a process waits for ours to end, however it does, and then clears up."""
        with self._lock:
            if not self._janitor:
                wait = ["/bin/sh", "-c", 'read -r _; exec "$@"', "sh"]
                process = subprocess.Popen(
                    [*wait, sys.executable, "-c", _JANITOR, self._owner],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                self._janitor = weakref.finalize(self, _call_janitor, process, os.getpid())


def _call_janitor(process: subprocess.Popen[bytes], employer: int) -> None:
    """For a sandbox that was dropped, or left open at exit."""
    if os.getpid() == employer:
        process.communicate(b"\n")
