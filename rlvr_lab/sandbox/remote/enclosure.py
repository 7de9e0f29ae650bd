"""On a server that may isolate nothing: puts the runner inside the walls of the `local` sandbox.

It needs Linux 5.12 and user namespaces, and only the standard library of Python 3.10.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

from rlvr_lab.sandbox.jail import layout, walls
from rlvr_lab.sandbox.jail.answers import installed_answers


def enclose(disk_mb: int) -> None:
    """Return in a process that has none of the server's files, variables, processes or network, or else raise."""
    hidden = installed_answers()
    (unshared, say_unshared), (mapped, say_mapped) = os.pipe(), os.pipe()
    if child := os.fork():
        os.close(say_unshared)
        if os.read(unshared, 1):
            layout.map_users(child)
            os.write(say_mapped, b".")
        _wait_for(child)
    os.close(say_mapped)
    walls.enter_namespaces()
    os.write(say_unshared, b".")
    if not os.read(mapped, 1):
        raise OSError("its users could not be mapped")
    if child := os.fork():
        _wait_for(child)

    walls.die_with_parent()
    walls.mount("none", "/", flags=walls.RECURSIVE | walls.PRIVATE)
    walls.shed_groups()
    proc, links = walls.build_root(hidden)
    os.close(proc)
    walls.mount_disk(disk_mb)
    walls.link_python(links)
    if child := os.fork():  # Process 1 keeps its privileges, so the server's variables in it cannot be read.
        _wait_for(child)
    walls.drop_privileges()
    os.chdir("/tmp")
    has_own_libraries = "LD_LIBRARY_PATH" in os.environ
    os.environ.clear()
    os.environ.update(PATH=f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin", HOME="/tmp/work")
    os.environ.update(LANG="C.UTF-8", MALLOC_ARENA_MAX="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if has_own_libraries:
        os.environ["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"


def _wait_for(child: int) -> NoReturn:
    while (ended := os.wait())[0] != child:
        pass
    os._exit(os.waitstatus_to_exitcode(ended[1]) & 0xFF)
