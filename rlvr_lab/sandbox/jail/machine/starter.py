"""Forks once for each machine. It exits, taking every machine with it, when the host hangs up."""

import array  # noqa: F401 (socket.recv_fds imports it, from Python 3.13)
import contextlib
import gc
import marshal
import os
import resource
import signal
import socket
import sys
import warnings  # noqa: F401 (os.execvp imports it)
from pathlib import Path
from typing import Any, NoReturn

from rlvr_lab.sandbox.jail import NOBODY, walls
from rlvr_lab.sandbox.jail.machine import command, init, root, system


def main(descriptor: int) -> NoReturn:
    host, syscall_filter = walls.become_process_one(descriptor, network=True)  # Each machine chooses.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    base = system.prepare()
    walls.die_with_parent()
    sys.meta_path.clear()  # From here on, an import would run a file that a machine had written.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)  # Process 1 then hears none, and commands ignore none.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    gc.freeze()
    host.send(b"ready")
    while True:
        message, descriptors, _, _ = socket.recv_fds(host, 2**16, 2)
        if not message:
            os._exit(0)
        with contextlib.suppress(OSError):  # If there is no process to be had, the host sees its line close.
            if not os.fork():
                try:
                    host.close()
                    _be_machine(base, syscall_filter, marshal.loads(message), *descriptors)
                finally:
                    os._exit(0)
        for received in descriptors:
            os.close(received)


def _be_machine(
    base: system.System, syscall_filter: bytes, request: dict[str, Any], line: int, files: int
) -> None:
    host = socket.socket(fileno=line)
    host.setblocking(True)
    try:
        walls.enter_namespaces(network=request["network"])  # A user namespace each, so processes count apart.
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {NOBODY} 1"), ("gid_map", f"0 {NOBODY} 1")):
            Path("/proc/self", name).write_text(text)
        Path("/proc/self/oom_score_adj").write_text("1000")  # If the host runs short, machines go first.
        if os.fork():
            return
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        disk, proc, image_size = root.build(base, request, files)
        walls.seal(syscall_filter)
        walls.bound_capabilities(command.CAPABILITIES)
        if request["network"]:
            root.share_network(request["resolver"])
        else:
            root.raise_loopback()
    except Exception as error:
        host.send(marshal.dumps(str(error)))
        return
    host.send(marshal.dumps(image_size))
    init.Init(host, proc, disk, request["memory_mb"]).serve()
