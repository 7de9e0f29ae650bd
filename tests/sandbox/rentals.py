"""What the stand-ins for Modal and Daytona share: each rented sandbox is a `local` machine.

They are written from the SDKs' source. So they show what we send and how we take the answers, and nothing of
how the live services behave.
"""

import contextlib
import itertools
import marshal
import os
import queue
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlvr_lab import InputError, Limits, SandboxError
from rlvr_lab.sandbox import Image, Snapshot

PUBLIC_BASE = "FROM python:3.11-slim-bookworm"
ROOMY = {"seconds": 3600, "processes": 128, "disk_mb": 256, "output_bytes": 2**28}


class Refusal(Exception):
    """Its arguments are an HTTP status and a message."""


@dataclass
class Rental:
    machine: Any
    asked: dict[str, Any]
    """`cpus`, `memory_mb` and `seconds` as caps, `is_blocked`, and what else its service was told."""
    state: str = "running"
    processes: list["Process"] = field(default_factory=list)


class Rentals:
    """A test may put a function in `hooks`, to be called before the step of that name."""

    def __init__(self, local, folder):
        self.local, self.folder = local, folder
        self.boxes, self.images, self.processes, self.hooks = {}, {}, {}, {}
        self._numbers = itertools.count(1)

    def step(self, name):
        self.hooks.get(name, lambda: None)()

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def left(self):
        """What still costs money."""
        snapshots = [name for name, image in list(self.images.items()) if not isinstance(image, Image)]
        return snapshots + [name for name, box in list(self.boxes.items()) if box.state != "deleted"]

    def build(self, name, files):
        """`files` has each path's contents and mode. Returns why the build failed, if it did."""
        self.step("build")
        for path, (data, mode) in files.items():
            target = Path(self.folder, name, path.lstrip("/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
            target.chmod(mode)
        recipe = self.folder / name / "Dockerfile"
        if PUBLIC_BASE not in recipe.read_text():
            return "pull access denied"
        recipe.write_text(recipe.read_text().replace(PUBLIC_BASE, "FROM rlvr-base"))
        self.images[name] = Image(context=recipe.parent)
        try:
            self.local.machine(self.images[name]).close()
        except (SandboxError, InputError) as error:
            return str(error)

    def create(self, name, image, asked):
        self.step("create")
        source: Image | Snapshot = self.images[image]
        if isinstance(source, Image):
            limits = Limits(memory_mb=asked["memory_mb"], **ROOMY)
            machine = self.local.machine(source, limits=limits, network=not asked["is_blocked"])
        else:
            machine = source.start()
        self.boxes[name] = Rental(machine, asked)

    def running(self, name):
        if self.boxes[name].state != "running":
            raise Refusal(404, "the sandbox is not running")
        return self.boxes[name]

    def idle(self, name):
        """A local machine does one thing at a time."""
        for process in self.running(name).processes:
            process.ended.wait()
        return self.boxes[name].machine

    def start(self, name, process, argv):
        self.step("start")
        self.processes[process] = Process(self.idle(name), argv)
        self.boxes[name].processes.append(self.processes[process])

    def capture(self, name, image):
        self.step("capture")
        self.images[image] = self.idle(name).snapshot()

    def forget(self, image):
        self.images.pop(image).close()

    def delete(self, name):
        self.step("delete")
        self.boxes[name].state = "deleted"
        self.boxes[name].machine.close()


class Process:
    """A command whose streams are live, which a machine's own `exec` does not offer."""

    def __init__(self, machine, argv):
        self.chunks, self.stderr, self.ended = [], b"", threading.Event()
        self._input, self._changed = queue.SimpleQueue(), threading.Condition()
        env = {name.encode(): value.encode() for name, value in machine._env.items()}
        arguments = marshal.dumps(([part.encode() for part in argv], machine.workdir.encode(), env))
        command = machine._begin("exec", len(arguments), machine._limits)
        stdin = os.dup(command._stdin)
        command._close_input()
        os.set_blocking(stdin, True)
        self.write(arguments)
        threading.Thread(target=self._feed, args=(stdin,), daemon=True).start()
        threading.Thread(target=self._listen, args=(command,), daemon=True).start()

    def write(self, data, *, eof=False):
        self._input.put(data)
        if eof:
            self._input.put(None)

    def chunk(self, number):
        """Waits for that piece of its standard output. Empty if there will be none."""
        with self._changed:
            self._changed.wait_for(lambda: number < len(self.chunks) or self.ended.is_set())
            return self.chunks[number] if number < len(self.chunks) else b""

    def _feed(self, stdin):
        with contextlib.suppress(OSError), os.fdopen(stdin, "wb") as file:
            for data in iter(self._input.get, None):
                file.write(data)
                file.flush()

    def _listen(self, command):
        with contextlib.suppress(OSError, SandboxError), command:  # Its machine may be deleted.
            for data in iter(command.receive, b""):
                with self._changed:
                    self.chunks.append(data)
                    self._changed.notify_all()
            self.stderr = command.finish_raw().stderr
        self._input.put(None)
        with self._changed:
            self.ended.set()
            self._changed.notify_all()
