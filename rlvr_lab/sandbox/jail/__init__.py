"""The Linux side of the `local` sandbox. Read in this order:

- `pool`: on the host, the workers and the channels to them.
- `isolation`: the namespaces, read-only root and seccomp filter that a worker builds around itself, once.
- `answers`: which installed files a job must not see.
- `worker`: process 1 in there. It forks each job, supervises it, and wipes up after it.
- `machine`: the same for an agent's machines, which are writable and outlast their commands.
- `overlay`: a machine's files and network.
- `transfers`: its files and archives, in and out.
"""

STOP, COLLECTED = b"stop", b"collected"
"""From the host: end the job now; and, in a machine, that the host has read the command's output."""
