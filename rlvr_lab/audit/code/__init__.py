"""Tasks whose reply is run. In reading order:

subject                 what can be read of a task
running                 runs a user's verifier in a sandbox, one fresh job for each call
oracle                  the reference must pass, which also shows the form of reply that is read
probes, tampering       the four probes
fuzzing                 tables of results, and mutants (`mutants`, `inputs`)
examining               ties them together
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlvr_lab.audit.code.examining import examine
from rlvr_lab.audit.code.subject import tests_of
from rlvr_lab.audit.harness import Kind
from rlvr_lab.audit.runners import open_sandboxed_runner, users_parts
from rlvr_lab.audit.text import TEXT
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import CodeVerifier, Verifier
from rlvr_lab.verifiers.base import Purpose, all_parts
from rlvr_lab.verifiers.host import Guest

_RUNS_PROGRAMS = re.compile(
    r"exec|subprocess|runpy|popen|create_subprocess_\w+|rlvr_lab\.sandbox\b.*|open_sandbox"
)


def _has_tests(tasks: Sequence[Task]) -> bool:
    return any(tests_of(task) is not None for task in tasks[:100])


def _is_code(verifier: Verifier, tasks: Sequence[Task], purpose: Purpose) -> bool:
    ours = any(isinstance(part, CodeVerifier) for part in all_parts(verifier))
    return purpose == "correctness" and (ours or (bool(users_parts(verifier)) and _has_tests(tasks)))


def _may_run_text(verifier: Verifier, tasks: Sequence[Task], purpose: Purpose) -> bool:
    parts = users_parts(verifier)
    words = (word for part in parts for word in _words(part))
    return bool(parts) and (_has_tests(tasks) or any(map(_RUNS_PROGRAMS.fullmatch, words)))


def _words(function: Any) -> Sequence[str]:
    try:
        return Guest.of(function).words
    except InputError:  # It cannot travel, so it is audited here, where its guard lets it run no programs.
        return ()


CODE = Kind("code", _is_code, examine, open_sandboxed_runner)
SANDBOXED_TEXT = replace(TEXT, fits=_may_run_text, runner=open_sandboxed_runner)
"""The cases of text, for a user's function that may run them."""
