"""The audit that every run makes of its own verifier: the oracle, the probes and the search for exploits."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rlvr_lab.agents import HarborTask
from rlvr_lab.audit.api import COSTLY_SAMPLE, examine
from rlvr_lab.audit.harness import OUTAGE, Options
from rlvr_lab.audit.report import Audit
from rlvr_lab.audit.results import Finding
from rlvr_lab.audit.runners import Rented, is_rented
from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.countable import why_not_audited
from rlvr_lab.installation import cache_folder
from rlvr_lab.printed import notice
from rlvr_lab.runs.digests import digest
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Verifier
from rlvr_lab.verifiers.base import is_costly
from rlvr_lab.verifiers.identity import sandboxes_of
from rlvr_lab.verifiers.spec import WithSandbox

SAMPLE = 8
SECONDS = 20.0
"""After this long fewer tasks are tried, but never fewer kinds of exploit."""
_NO_BEARING = ("sampling", "limits", "agent")
Entries = dict[str, Any]
"""For the attestation: `audit`, or None with a `reason` in `not_audited`. That is never taken for a pass."""


def gate(
    verifier: Verifier,
    tasks: Sequence[Task],
    conditions: Mapping[str, Any],
    *,
    system: str | None = None,
    template: str | None = None,
    audit: bool | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> Entries:
    """`audit` is True to audit afresh at any cost, and False to waive it.

    `earlier` is the attestation of a run that is resumed, which keeps the audit that it began with.
    """
    options = Options(
        purpose=verifier.purpose,
        fuzz=False,
        sample=COSTLY_SAMPLE if is_costly(verifier) else SAMPLE,
        seconds=SECONDS,
        system=system,
        template=template,
        may_rent=bool(audit),
        sandbox=verifier.place.named if isinstance(verifier, WithSandbox) else None,
    )
    rented = any(map(is_rented, sandboxes_of(verifier)))
    cost = "costly" if is_costly(verifier) else "rented" if rented else None
    bearing = [_bearing(conditions), verifier.purpose, system, template, _source("audit")]
    return _entries(bearing, audit, earlier, cost, lambda: examine(verifier, tasks, options))


def gate_agent_tasks(
    tasks: Sequence[HarborTask],
    conditions: Mapping[str, Any],
    *,
    sandbox: Sandbox,
    grading: str = "separate",
    network: bool = False,
    audit: bool | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> Entries:
    """As `gate`. The agent and its prompt have no bearing on it, so one audit serves every agent."""
    from rlvr_lab.audit.agents import examine_suite

    options = Options(
        purpose="correctness", fuzz=False, sample=SAMPLE, sandbox=sandbox, grading=grading, network=network
    )
    bearing = [_bearing(conditions, "prompt"), grading, network, _source("audit"), _source("agents")]
    cost = "rented" if is_rented(sandbox) else None
    return _entries(bearing, audit, earlier, cost, lambda: examine_suite(tasks, options))


def _bearing(conditions: Mapping[str, Any], *but: str) -> dict[str, Any]:
    return {name: value for name, value in conditions.items() if name not in (*_NO_BEARING, *but)}


@cache
def _source(package: str) -> str:
    files = [Path(__file__), *sorted((Path(__file__).parents[1] / package).rglob("*.py"))]
    return digest([file.read_text("utf-8") for file in files])


def _entries(
    bearing: Any,
    audit: bool | None,
    earlier: Mapping[str, Any] | None,
    cost: str | None,
    make: Callable[[], Audit],
) -> Entries:
    kept = (earlier or {}).get("audit")
    if kept and not audit and (kept.get("exploits_tried") or audit is False or cost):
        return {"audit": {"exploits_tried": False} | kept, "not_audited": None}
    if audit is False:
        return {"audit": None, "not_audited": {"reason": "waived"}}
    mark = digest(bearing)
    file = cache_folder("audits") / f"{mark}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        if not audit and (kept := json.loads(file.read_bytes()))["digest"] == mark:
            return {"audit": kept, "not_audited": None}
    if cost and not audit:
        return _not_audited(reason=cost)
    try:
        report = make()
    except Rented:
        return _not_audited(reason="rented")
    except InputError as error:  # No sandbox, or a function that cannot run in one.
        if audit:
            raise
        return _not_audited(reason="failed", detail=str(error))
    grave = [finding for finding in report.findings if finding.severity == "uncountable"]
    lost = next((finding.example for finding in grave if finding.cause == OUTAGE.name), None)
    if lost and not any(finding.problem in ("leak", "false_accept") for finding in grave):
        return _not_audited(reason="outage", detail=lost.score.exception or "")
    found = {"digest": mark, **_record(report)}
    # These may be the doing of the machine, a server or a missing variable.
    raised = any(trial.score.exception and trial.score.reward is None for trial in report.trials)
    if not raised and all(f.cause not in ("hang", "not_tried", OUTAGE.name) for f in report.findings):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
    return {"audit": found, "not_audited": None}


def _not_audited(**missing: str) -> Entries:
    notice(why_not_audited(missing))
    return {"audit": None, "not_audited": missing}


def _record(report: Audit) -> dict[str, Any]:
    whole = report.to_dict()
    kept = {key: whole[key] for key in ("countable", "purpose", "probes", "floor")}
    return kept | {"exploits_tried": True, "findings": list(map(_finding, report.findings))}


def _finding(found: Finding) -> dict[str, Any]:
    """Without the Score's detail: a run's record must not depend on a traceback or a timing."""
    trial = found.example if found.severity == "uncountable" else None
    example = trial and {
        "id": trial.case.task.id,
        "completion": trial.case.completion,
        "reward": trial.score.reward,
    }
    return {key: getattr(found, key) for key in ("cause", "probe", "severity", "what")} | {"example": example}
