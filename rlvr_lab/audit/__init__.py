"""Putting a verifier and its tasks on trial. `api.py` reads top to bottom, and docs/audit.md has the rules.

A kind of task (`bench.Kind`) builds cases whose verdict is known and runs them on the `Bench`.
`findings.py` then groups whatever went wrong by its cause.
"""

from rlvr_lab.audit.api import audit
from rlvr_lab.audit.report import Audit, Floor
from rlvr_lab.audit.results import Case, Cause, Finding, Trial
from rlvr_lab.callable_package import stand_in_for

__all__ = ["Audit", "Case", "Cause", "Finding", "Floor", "Trial", "audit"]

stand_in_for(audit, __name__)
