"""The Linux side of the `local` sandbox. Read in this order:

- `pool`: the host's hold on its workers.
- `layout`: which files of Python and of the CUDA toolkit a job needs.
- `answers`: which installed files it must not see.
- `walls`: the namespaces and the read-only root that a worker builds around itself, once.
- `syscalls`: what the kernel is told to refuse.
- `worker`: process 1 in there. It forks each job, watches it, and wipes up after it.
- `usage`: how it measures a job.
- `program`: what the fork does.
- `machine`: the same for an agent's machines, which are writable and outlast their commands.

A worker never holds a job's text, which goes from the host straight to the fork, so no later fork inherits it.
"""

NOBODY = 65534
STOP, HEARD = b"stop", b"heard"
PRELOAD, GPU = "RLVR_PRELOAD", "RLVR_GPU"
"""Variables that tell a worker what to import before it forks, and that its jobs have a GPU."""
HIDDEN = "RLVR_HIDDEN_BYTES"
"""A variable with the size of the list of paths to hide, which comes on a worker's standard input."""
PATIENCE = 5
GRACE_SECONDS = 30
"""On a busy machine, a job's wall time may stretch to that many times its limit, or by this many seconds."""


def longest(seconds: float) -> float:
    """When a job with this limit is ended at the latest, however long it has waited for a core."""
    return max(PATIENCE * seconds, seconds + GRACE_SECONDS)
