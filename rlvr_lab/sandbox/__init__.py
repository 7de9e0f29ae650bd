"""Sandboxes: where a model's code runs. Read in this order:

- `protocol`: what every back end offers. `choose` opens one by name.
- `supervisor`: inside a sandbox, the one loop that holds a job to its limits.
- `program`: what the job's own process does.
- `base`, `machines`, `dockerfile`: what the back ends share on the host.
- `local` (with `jail`), `docker`, `microvm`, `unsafe`, and `fusion`, `modal` and `daytona` (with `remote`).
- `guards`: probes of what each stops.
"""

from rlvr_lab.sandbox.choose import BACK_ENDS, open_sandbox
from rlvr_lab.sandbox.protocol import (
    BrokenImage,
    Image,
    Job,
    Limits,
    Machine,
    NoSandbox,
    Result,
    Sandbox,
    SandboxError,
    Session,
    Snapshot,
    Unsupported,
)

__all__ = [
    "BACK_ENDS",
    "BrokenImage",
    "Image",
    "Job",
    "Limits",
    "Machine",
    "NoSandbox",
    "Result",
    "Sandbox",
    "SandboxError",
    "Session",
    "Snapshot",
    "Unsupported",
    "open_sandbox",
]
