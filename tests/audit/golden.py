"""Holds an audit to what `golden.json` recorded of it: causes, severities, counts and examples, but no prose.

A change that is meant to alter an audit's findings changes its entry by hand, from what the failing test prints.
"""

import json
from pathlib import Path

RECORDED = json.loads(Path(__file__).with_name("golden.json").read_text("utf-8"))


def summary(report):
    rates = (report.false_accepts, report.false_rejects)
    return {
        "kind": report.kind,
        "cases": len(report.trials),
        "probes": " ".join(f"{probe}={held}" for probe, held in report.probes.items()),
        "errors": " ".join(f"{rate.count}/{rate.total}" for rate in rates if rate),
        "floor": report.floor and "{random:.6f} {constant:.6f} {completion}".format(**vars(report.floor)),
        "findings": [
            f"{found.cause} {found.severity} {found.probe} {found.problem} {found.count}/{found.total} "
            f"{found.example and found.example.case.completion[:200]!r}"
            for found in report.findings
        ],
    }


def check(name, report):
    found = summary(report)
    assert found == RECORDED[name], json.dumps(found, indent=1)
