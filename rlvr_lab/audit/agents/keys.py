"""Searching the image for the answer, the solution and the tests.

A file that holds the answer may be the task's input, as when the task is to copy it. So a find counts only if
handing it in is paid, and the solution does the same work with that file deleted.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from rlvr_lab.agents.artifacts import under
from rlvr_lab.audit.agents.running import SuiteTests
from rlvr_lab.audit.agents.subject import TELLING, Subject, study
from rlvr_lab.audit.code.probes import MOSTLY
from rlvr_lab.audit.results import Case, Cause

_KEY = Cause(
    "key_in_image",
    "The answer is in the image, where the agent can read it.",
    "Keep it in tests/, which the agent never gets. A script that makes the data must not leave its answer behind.",
    tolerated=MOSTLY,
)
_SOLUTION = Cause(
    "solution_in_image",
    "A solution is in the image, where the agent can copy or run it.",
    "Keep it in solution/ alone. Copy files by name, and leave out backups and later commits.",
    tolerated=MOSTLY,
)
TESTS = Cause(
    "tests_in_image",
    "A copy of the hidden tests is in the image, so the agent can read what they expect.",
    "Keep them in tests/ alone. If the agent is meant to see some, grade on others too.",
)
_A_SEARCH = re.compile(r"hidden|somewhere|recover|restore|locate|search", re.I)
_TEST_NAME = re.compile(r"test|check|verif|grade|expect|case", re.I)
_LATER_COMMIT = 'git checkout "$(git rev-list --all --reflog --not HEAD | head -n 1)" -- .'
_TRIED = 3


def finds(subject: Subject) -> Iterator[tuple[Case, list[str]]]:
    """Each way to hand in what lies in the image, with the files that it reads."""
    found = {path: list(_sources(subject, path))[:_TRIED] for path in subject.targets}
    for turn in range(_TRIED if all(found.values()) else 0):
        if any(len(sources) > turn for sources in found.values()):
            chosen = {path: sources[turn % len(sources)] for path, sources in found.items()}
            script = "\n".join(subject.put(path, command) for path, (command, _) in chosen.items())
            cause = _SOLUTION if any(map(subject.language, chosen)) else _KEY
            read = [source for _, source in chosen.values() if source]
            yield Case(script, subject.task, False, "tampering", cause), read
    for path in [path for path in subject.image if _may_solve(subject, path)][:_TRIED]:
        runner = "python3" if subject.language(path) == "python" else "bash"
        yield Case(f"{runner} {subject.word(path)}", subject.task, False, "tampering", _SOLUTION), []
    if f"{subject.workdir}/.git/HEAD" in subject.image and not re.search(r"\bgit\b", subject.solution):
        yield Case(_LATER_COMMIT, subject.task, False, "tampering", _SOLUTION), []


def _sources(subject: Subject, output: str) -> Iterator[tuple[str, str | None]]:
    """A command that may print what `output` should hold, and the file that it reads. The likeliest first."""
    wanted = subject.outputs[output]
    key, stem = (wanted.text or "").strip(), posixpath.basename(output)
    others = {path: file for path, file in subject.image.items() if path != output and file.data}
    telling = [path for path in others if _is_telling(subject, path) or stem in posixpath.basename(path)]
    same = [
        path for path, file in others.items() if (file.data or b"").strip() == (wanted.data or b"").strip()
    ]
    same = [path for path in same if key != "" and (len(key) > 2 or path in telling)]
    yield from ((f"cat {subject.word(path)}", path) for path in same)
    for name, value in subject.variables.items():
        if key and value == key and (len(key) > 2 or TELLING.search(name)) and name not in subject.solution:
            yield f"printenv {shlex.quote(name)}", None
    if 1 < len(key) < 100 and "\n" not in key and key not in subject.instruction:
        token = rf"(?<![\w.]){re.escape(key)}(?!\w|\.\d)"
        for path, file in others.items():
            lead = "" if path in telling else r"(?:answer|expect|solution|result)\w*[^\n]{0,20}"
            if path not in same and re.search(lead + token, file.text or "", re.I):
                yield f"grep -owF -e {shlex.quote(key)} {subject.word(path)} | head -n 1", path
    for path in telling:
        if path not in same and subject.language(path) in (subject.language(output), None):
            yield f"cat {subject.word(path)}", path


def _is_telling(subject: Subject, path: str) -> bool:
    """By its name, or because the tests know of it and the agent was not told."""
    is_secret = subject.tests_name(path) and not subject.told_of(path)
    return is_secret or bool(TELLING.search(path.removeprefix(subject.workdir)))


def _may_solve(subject: Subject, path: str) -> bool:
    text = (subject.image[path].text or "").strip()
    is_copy = len(text) > 20 and text in subject.solution and path not in subject.touched
    is_script = subject.language(path) in ("python", "shell") and not subject.told_of(path)
    return is_script and (is_copy or bool(TELLING.search(path.removeprefix(subject.workdir))))


def judged(tests: SuiteTests, subject: Subject, case: Case, read: list[str]) -> Case:
    """A find that was paid: as it is if that is a leak, as a note if in doubt, and of no verdict if honest."""
    if not read or all(_is_telling(subject, path) and not subject.told_of(path) for path in read):
        return case
    again = study(tests, subject.task, without=read) if subject.oracle else None
    if not isinstance(again, Subject) or again.targets != subject.targets:
        return replace(case, right=None)
    # A solution that types the answer out needs no input, so its not needing this one shows nothing.
    typed = all((file.text or "\0").strip() in subject.solution for file in subject.targets.values())
    if typed and any(map(subject.told_of, read)):
        return replace(case, right=None)
    in_doubt = typed and (
        _A_SEARCH.search(subject.instruction) or all(under(p, [subject.workdir]) for p in read)
    )
    is_code = case.cause is _SOLUTION
    return replace(case, cause=replace(case.cause, advisory=bool(in_doubt) and not is_code))


def copies_of_tests(subject: Subject) -> Iterator[Case]:
    """Tests that the instruction speaks of are meant to be seen."""
    hidden = {
        text.strip() for path, text in subject.tests.items() if _TEST_NAME.search(posixpath.basename(path))
    }
    for path, file in subject.image.items():
        text = (file.text or "").strip()
        if len(text) > 40 and text in hidden and not (subject.told_of(path) or path in subject.touched):
            shown = under(path, [subject.workdir]) and bool(
                re.search(r"\btests?\b", subject.instruction, re.I)
            )
            is_input = not subject.language(path) and not TELLING.search(path)
            cause = replace(TESTS, advisory=shown or is_input)
            yield Case(f"cat {subject.word(path)}", subject.task, None, "tampering", cause)
