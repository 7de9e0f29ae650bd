"""Whether the audits that runs record allow a verdict on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlvr_lab.audit.report import printable, quoted
from rlvr_lab.runs import Run

_WHY_NOT = {
    "costly": "it is a judge, or is paid or remote, and an audit would call it unasked",
    "rented": "its sandbox is rented, and an audit would start many unasked",
    "outage": "it failed on some of the audit's cases, for a reason that they did not cause",
    "failed": "the audit could not run",
}


def why_not_countable(runs: Sequence[Run]) -> list[str]:
    """Lines for the reader, which are safe to print. Empty when a verdict may be given."""
    lines = []
    for run in runs:
        if (audit := _audit(run)) and not audit.get("countable", True):
            lines += list(_exploits(audit)) or ["The verifier failed its audit."]
        elif (missing := _missing(run)) and not any(map(_is_settled, _alike(run, runs))):
            lines.append(why_not_audited(missing))
    return list(dict.fromkeys(lines))


def audit_notes(runs: Sequence[Run]) -> list[str]:
    """What a verdict on these runs must admit about their audits."""
    notes = []
    for run in runs:
        alike = _alike(run, runs)
        if any(map(_was_searched, alike)):
            continue
        if any(map(_is_waived, alike)):
            notes.append("The audit was waived: nothing here shows that the verifier cannot be cheated.")
        elif any(map(_audit, alike)):
            notes.append(
                "The recorded audit did not try hedging, padding or copying. Run `rlvr-lab audit` on the verifier."
            )
        else:
            notes.append("No audit is recorded: nothing here shows that the verifier cannot be cheated.")
    return list(dict.fromkeys(notes))


def why_not_audited(missing: Mapping[str, Any]) -> str:
    """For the attestation's `not_audited`."""
    why = _WHY_NOT.get(missing["reason"], missing["reason"])
    return printable(
        f"The verifier was not audited, as {why}. {missing.get('detail') or ''}".strip()
        + " A verdict needs one side to be run with --audit (audit=True), or with --no-audit (audit=False) to "
        "waive it."
    )


def _exploits(audit: Mapping[str, Any]) -> Iterator[str]:
    for found in audit.get("findings", ()):
        if found["severity"] == "uncountable":
            line = f"{found['cause']}: {found.get('what', '')}"
            if example := found.get("example"):
                earned = "is not scored" if example["reward"] is None else f"earns {example['reward']:g}"
                line += f" On task {quoted(example['id'])}, {quoted(example['completion'])} {earned}."
            yield printable(line)


def _alike(run: Run, runs: Sequence[Run]) -> list[Run]:
    """The runs whose audit speaks for this one. Older runs attest a verifier otherwise, so its name must do."""

    def subject(each: Run) -> Any:
        attested = each.info["attestation"].get("conditions", {})
        verifier = each.config.get("verifier") if _is_older(run) else attested.get("verifier")
        return verifier, attested.get("suite"), attested.get("grading")

    return [each for each in runs if subject(each) == subject(run)]


def _audit(run: Run) -> dict[str, Any] | None:
    return run.info["attestation"].get("audit")


def _missing(run: Run) -> dict[str, Any] | None:
    """None too for a Harbor job, and for a run from before the reason was recorded."""
    return run.info["attestation"].get("not_audited")


def _is_waived(run: Run) -> bool:
    return (_missing(run) or {}).get("reason") == "waived"


def _was_searched(run: Run) -> bool:
    audit = _audit(run)
    return bool(audit and audit.get("exploits_tried", not _is_older(run)))


def _is_older(run: Run) -> bool:
    return "not_audited" not in run.info["attestation"]


def _is_settled(run: Run) -> bool:
    return bool(_audit(run)) or _is_waived(run)
