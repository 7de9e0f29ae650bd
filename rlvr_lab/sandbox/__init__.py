"""Sandboxes: where a model's code runs."""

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
