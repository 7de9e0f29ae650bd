"""The kinds of task that an audit knows. The first that fits is used."""

from collections.abc import Sequence

from rlvr_lab.audit.code import CODE, SANDBOXED_TEXT
from rlvr_lab.audit.harness import Kind
from rlvr_lab.audit.kernels import KERNEL
from rlvr_lab.audit.text import TEXT
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Verifier
from rlvr_lab.verifiers.base import Purpose

KINDS: tuple[Kind, ...] = (KERNEL, CODE, SANDBOXED_TEXT, TEXT)


def choose_kind(verifier: Verifier, tasks: Sequence[Task], purpose: Purpose) -> Kind:
    for kind in KINDS:
        if kind.fits(verifier, tasks, purpose):
            return kind
    raise InputError(f"The audit has no probes for {verifier.name} on these tasks.")
