"""Holding a machine to its `disk_mb`. Docker has quotas only on a few file systems, so the host measures."""

import contextlib
import shutil
import threading
import time

import docker

from rlvr_lab.sandbox.docker import engine

_PAUSE_SECONDS = 0.25
_RESERVE = 2**30
"""The bytes of Docker's disk that no machine may go on to use."""


class DiskWatch:
    """Kills a container that has written more than `most` bytes. `root` is the engine's folder, if it is here."""

    def __init__(self, api: docker.APIClient, container: str, most: int, root: str | None) -> None:
        self._api, self._container, self._most, self._root = api, container, most, root
        self._first_free = self._free()
        self.passed = False
        """It was killed for passing its own limit."""
        self.crowded = False
        """It was killed as Docker's disk ran out, which others may have caused."""
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def look(self) -> None:
        with contextlib.suppress(*engine.FAULTS):  # Whoever uses the machine next hears of those.
            rows = self._api.containers(all=True, size=True, filters={"id": self._container})
            if not rows:
                self.stopped.set()
            elif rows[0].get("SizeRw", 0) > self._most:
                self.passed = True
            # The engine's measure misses volumes, and files that are deleted but still open.
            elif self._free() < min(_RESERVE, self._first_free - self._most):
                self.crowded = True
            if self.passed or self.crowded:
                self._api.kill(self._container)

    def _free(self) -> float:
        with contextlib.suppress(OSError):
            if self._root:
                return shutil.disk_usage(self._root).free
        return float("inf")

    def _watch(self) -> None:
        pause = _PAUSE_SECONDS
        while not self.stopped.wait(pause):
            began = time.monotonic()
            self.look()
            pause = max(_PAUSE_SECONDS, time.monotonic() - began)  # Many files take long to add up.
