import argparse
import json
import sys
from collections import Counter
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import (
    VERIFIERS,
    add_field,
    add_json,
    add_sandbox,
    add_timeout,
    prints_to_stderr,
    timed_verifier,
)


def add_parser(subparsers: Any) -> None:
    about = "Score a file of completions, printing one JSON line for each row."
    parser = subparsers.add_parser("grade", help=about, description=about)
    parser.add_argument("file", metavar="FILE", help="rows that hold a completion and a task's fields")
    parser.add_argument("--verifier", required=True, metavar="V", help=VERIFIERS)
    add_field(parser)
    add_sandbox(parser)
    add_timeout(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rlvr_lab.verifiers.faults import printable

    with prints_to_stderr():
        rows = rlvr_lab.grade(
            arguments.file, timed_verifier(arguments), fields=arguments.fields, sandbox=arguments.sandbox
        )
    statuses = Counter(row["status"] for row in rows)
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    mean = sum(rewards) / len(rewards) if rewards else None
    exceptions = Counter(row["exception"] for row in rows if "exception" in row)
    if arguments.json:
        totals: dict[str, Any] = {
            "solved": statuses["pass"],
            "scored": len(rewards),
            "total": len(rows),
            "mean": mean,
        }
        totals |= {"exceptions": dict(exceptions)} if exceptions else {}
        print(json.dumps({**totals, "rows": rows}))
    else:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
    sys.stdout.flush()
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    average = "" if mean is None else f" Mean reward {mean:.3g}."
    print(f"Scored {len(rewards)} of {len(rows)}: {counts}.{average}", file=sys.stderr)
    for unscored, outcome in ((False, "counted as wrong"), (True, "not scored")):
        raised = Counter(
            row["exception"] for row in rows if "exception" in row and (row["reward"] is None) == unscored
        )
        if raised:
            kinds = printable(", ".join(f"{count} {kind}" for kind, count in raised.most_common()))
            print(
                f"The reward raised on {raised.total()} of {len(rows)}, {outcome}: {kinds}.", file=sys.stderr
            )
    return 0
