"""An audit's findings as a pytest file. Replies go into it as literals, and only `replay.py` scores them."""

import inspect
import math
import os
import pprint
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvr_lab.audit.cases import Finding
from rlvr_lab.audit.credit import Marks
from rlvr_lab.audit.page import check_replaceable, save
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.load import BUILT_IN
from rlvr_lab.verifiers.spec import KIND_NAMES, FileVerifier

if TYPE_CHECKING:
    from rlvr_lab.audit.report import Audit

_FIRST_LINE = '"""Findings of `rlvr-lab audit`. Each test fails until its flaw is mended.'
_SPARE_TASKS = 3
_FILE = '''

Replies are data. They are scored with a deadline, and programs run only in a sandbox.
To add a case, give it a name, a `completion`, its `task` and whether it is `right`.
"""

# ruff: noqa: E501, RUF100

from pathlib import Path

import pytest

from rlvr_lab.audit.replay import replaying

# A path is relative to this file. A function or a Verifier will do too.
# fmt: off
VERIFIER = {verifier}

SETTINGS = {settings}

CASES = {cases}

TASKS = {tasks}
# fmt: on


@pytest.fixture(scope="module")
def replay():
    verifier = VERIFIER
    if ".py:" in str(verifier) or str(verifier).startswith("./"):
        verifier = str(Path(__file__).resolve().parent / verifier)
    with replaying(verifier, TASKS, **SETTINGS) as opened:
        yield opened


def test_right_answers_are_paid(replay):
    fault = replay.oracle()
    assert fault is None, fault
'''
_TEST = """

@pytest.mark.parametrize("name", CASES)
def test_the_flaw_is_mended(replay, name):
    case = CASES[name]
    fault = replay.fault(name.partition("/")[0], case)
    if fault and case.get("note"):
        pytest.xfail(fault)
    assert fault is None, f"{fault} {case.get('fix', '')}"
"""


def address_of(spec: Any) -> str | None:
    """How a file can name this verifier, if it has a name outside this process."""
    if isinstance(spec, FileVerifier):
        return f"{spec.path}:{spec.name}"
    if isinstance(spec, str):
        file, _, name = spec.rpartition(":")
        return spec if spec in KIND_NAMES else f"{Path(file).expanduser().resolve()}:{name}"
    if not inspect.isfunction(spec) or spec.__module__ == "__main__":
        return None
    module, name = sys.modules.get(spec.__module__), spec.__name__
    # A module of a package may import its neighbours in ways that a file run by itself cannot.
    if getattr(module, name, None) is spec and not getattr(module, "__package__", None):
        file = getattr(module, "__file__", None) or ""
        return f"{Path(file).resolve()}:{name}" if file.endswith(".py") else None
    return None


def check_tests_path(path: str | Path) -> Path:
    file = Path(path).expanduser()
    if file.suffix != ".py":
        raise InputError(f"{path} is not the name of a Python file. Name it as test_reward.py.")
    return check_replaceable(path)


def save_tests(audit: "Audit", path: str | Path, verifier: str | None) -> Path:
    file, address = check_tests_path(path), audit.address
    if audit.kind == "kernel":
        raise InputError(
            "The findings on kernel problems are not exported. Run the audit itself in your tests."
        )
    of_agents = audit.kind == "agent"
    if of_agents and (verifier is not None or address is None):
        raise InputError(
            "The tests have to load these tasks from one folder. Audit that, and name no verifier."
        )
    if verifier is not None:
        named = verifier in KIND_NAMES or ".py:" in str(verifier)
        address = address_of(verifier) if named else None
    if address is None or audit.options is None or audit.marks is None:
        raise InputError(
            f"The tests have to load {audit.verifier} from a file. "
            'Save it in one, and give verifier="file.py:function".'
        )
    if address not in (*KIND_NAMES, BUILT_IN):
        address = "./" * of_agents + Path(os.path.relpath(address, file.resolve().parent)).as_posix()
    cases: dict[str, dict[str, Any]] = {}
    for found in (each for each in audit.findings if each.probe != "suite"):
        name = f"{found.cause}/{len(cases) + 1}" if found.cause in cases else found.cause
        if case := _case(found, audit.marks):
            cases[name] = case
    again = any("completion" not in case for case in cases.values())
    # Backwards, so that a task as it was first tried wins over a copy that a probe has changed.
    tasks = {trial.case.task.id: trial.case.task for trial in reversed(audit.trials)}
    first = list(dict.fromkeys(trial.case.task.id for trial in audit.trials))
    shown = [case["task"].get("id", "") for case in cases.values() if "task" in case]
    kept = dict.fromkeys([*shown, *(first if again else first[:_SPARE_TASKS])])
    options = audit.options
    settings = {"kind": audit.kind, "fuzz": again} | {
        name: value
        for name in ("purpose", "seed", "timeout", "system", "template", "form", "allow")
        if (value := getattr(options, name)) not in (None, ())
    }
    if of_agents:
        settings |= {"grading": options.grading, "network": options.network}
    if options.sandbox in ("local", "docker"):  # Never `unsafe`: whoever runs the file did not choose that.
        settings["sandbox"] = options.sandbox
    data = {
        "verifier": address,
        "settings": settings,
        "cases": cases,
        "tasks": [_task(tasks[i]) for i in kept],
    }
    text = _FILE.format(**{name: _literal(value) for name, value in data.items()})
    return save(file, _FIRST_LINE + text + _TEST * bool(cases))


def _case(found: Finding, marks: Marks) -> dict[str, Any]:
    """Empty for a note that no one reply shows."""
    case: dict[str, Any] = {"fix": found.fix} | ({"note": True} if found.severity == "note" else {})
    # A mend may pay right answers in any form, so the oracle is run again and not held to one reply.
    if (trial := found.example) and found.probe != "oracle":
        asked = trial.case
        reply = {"completion": asked.completion, "task": _task(asked.task)}
        if found.cause != asked.cause.name and trial.fault and found.problem != "nondeterminism":
            return reply | {"right": None} | case
        if found.cause == asked.cause.name and found.problem != "nondeterminism" and marks.misjudged(trial):
            return (
                reply
                | {"right": asked.right, "probe": asked.probe, "tolerated": asked.cause.tolerated}
                | case
            )
    return {} if found.severity == "note" else case


def _task(task: Task) -> dict[str, Any]:
    return {name: value for name, value in asdict(task).items() if value is not None and value != {}}


def _literal(value: Any) -> str:
    """ASCII, so that no reply can hide anything from whoever reads the file."""
    text = pprint.pformat(_plain(value), width=100, sort_dicts=False)
    return text.encode("ascii", "backslashreplace").decode()


def _plain(value: Any) -> Any:
    """Only what Python writes as a literal. Anything else, such as a date, becomes its text."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(map(_plain, value))
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return value if value is None or type(value) in (bool, int, bytes) else "".join(str(value))
