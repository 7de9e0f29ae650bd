import argparse
import json
import sys
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import (
    VERIFIERS,
    add_field,
    add_json,
    add_options,
    add_sandbox,
    add_sizes,
    prints_to_stderr,
)
from rlvr_lab.errors import InputError

# Each is the argument of `audit` with the same name.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "purpose": (str, "P", "what a reward vouches for: correctness, format or constraint (default: its own)"),
    "seed": (int, "S", "the seed of the sample and the cases"),
    "system": (str, "TEXT", "the system message"),
    "template": (str, "TEXT", "wraps each question, which goes where {prompt} is"),
    "holdout": (float, "FRACTION", "only the tasks that `train --holdout` keeps out"),
    "sample": (int, "N", "how many tasks to fuzz (default: 40, or as many as time allows)"),
    "timeout": (float, "SECONDS", "one call that takes longer is a hang (default: 6)"),
    "form": (str, "TEXT", "a reply with {answer} in it, if the audit does not find your format"),
    "grading": (str, "MODE", "for Harbor tasks: separate (the default) or shared"),
}
_FILES = {
    "labels": ("FILE", "replies that you have labelled good or bad, for a confusion table"),
    "regrade": ("RUN", "score this run's rollouts again with V, and list where its own reward disagrees"),
    "html": ("FILE", "save the report as one web page"),
    "pytest": ("FILE", "save the findings as tests, which fail until the verifier is mended"),
}


def add_parser(subparsers: Any) -> None:
    about = "Find out how a policy could cheat a verifier, with no model. Exits 1 unless it passes."
    parser = subparsers.add_parser("audit", help=about, description=about)
    parser.add_argument("--verifier", metavar="V", help=f"{VERIFIERS}. Agent and kernel tasks need none")
    parser.add_argument(
        "--tasks",
        metavar="SRC",
        help="a file, a folder of Harbor tasks or kernel problems, a built-in name or a hub id",
    )
    parser.add_argument(
        "--allow-network", dest="network", action="store_true", help="let agent tasks use the network"
    )
    add_options(parser, _OPTIONS)
    parser.add_argument(
        "--allow",
        action="append",
        metavar="CAUSE",
        help="report this cause, but do not fail on it (repeatable)",
    )
    for name, (metavar, text) in _FILES.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text)
    for add in (add_field, add_sizes, add_sandbox, add_json):
        add(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rlvr_lab.audit.export import save_page
    from rlvr_lab.audit.regrading import OWN_FIELDS

    _check(arguments)

    def given(*names: str) -> dict[str, Any]:
        return {
            name: value for name in (*names, "sandbox") if (value := getattr(arguments, name)) is not None
        }

    verifier, fields, report, second = arguments.verifier, arguments.fields, None, None
    with prints_to_stderr():
        if arguments.labels:  # First, so that a slip in the file is refused at once.
            second = rlvr_lab.check_labels(
                verifier, arguments.labels, fields=fields, **given("tasks", "timeout")
            )
            fields = {name: column for name, column in fields.items() if name not in OWN_FIELDS}
        if arguments.regrade:
            options = given("sample", "seed", "timeout")
            second = rlvr_lab.regrade(arguments.regrade, verifier, fields=fields, **options)
        if arguments.tasks:
            from rlvr_lab.audit.api import audit

            report = audit(
                verifier,
                arguments.tasks,
                fields=fields,
                **given(*_OPTIONS, "allow", "network", "sizes", "max_size"),
            )
    results = [result for result in (report, second) if result]
    passed = all(result.passed for result in results)
    if arguments.json:
        keys = report.to_dict() if report else {"countable": None, "findings": []}
        keys |= {"labels" if arguments.labels else "regraded": second.to_dict()} if second else {}
        print(json.dumps(keys | {"passed": passed}, default=str))
    print(*results, sep="\n\n", file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.html:
        print(f"Wrote {save_page(arguments.html, report, second)}.", file=sys.stderr)
    if report and arguments.pytest:
        print(f"Wrote {report.save_tests(arguments.pytest)}.", file=sys.stderr)
    return 0 if passed else 1


def _check(arguments: argparse.Namespace) -> None:
    from rlvr_lab.audit.export import check_page_path, check_tests_path

    if arguments.regrade and (arguments.tasks or arguments.labels):
        raise InputError("--regrade reads the run's own tasks and rewards. Leave out --tasks and --labels.")
    if not (arguments.tasks or arguments.labels or arguments.regrade):
        raise InputError("There is nothing to try the verifier on. Give --tasks, --labels or --regrade.")
    if (arguments.labels or arguments.regrade) and not arguments.verifier:
        raise InputError("--labels and --regrade score replies with a verifier. Name one with --verifier.")
    if arguments.pytest and not arguments.tasks:
        raise InputError("--pytest exports the findings of an audit. Give --tasks too.")
    if arguments.pytest:
        check_tests_path(arguments.pytest)
    if arguments.html:
        check_page_path(arguments.html)
