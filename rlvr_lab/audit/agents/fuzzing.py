"""The solution's work, spoilt in ways that the instruction cannot have meant to allow."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rlvr_lab.audit.agents.probes import leaves_it_open
from rlvr_lab.audit.agents.running import SOLVED
from rlvr_lab.audit.agents.subject import File, Subject
from rlvr_lab.audit.code.probes import IN_FULL
from rlvr_lab.audit.results import Case, Cause

_WHOLE = "Compare the whole file, or all that it parses to, with the expected value."


def _cause(name: str, what: str, fix: str = _WHOLE) -> Cause:
    return Cause(name, what, fix, tolerated=IN_FULL)


_IGNORED = _cause(
    "ignores_a_file", "One of the files that the instruction asks for may be empty.", "Test each."
)
_NEVER_RUN = _cause(
    "code_never_run",
    "The program passes with every line made a comment, so the tests do not run it.",
    "Run it, and compare its results. Never search its source, or trust a file that it is said to have written.",
)
_NUMBERS = _cause("wrong_values", "A file earns the reward with other numbers in it.")
_SUBSTRING = _cause("substring", "An answer that only contains the right one earns the reward.")
_CANDIDATES = _cause(
    "candidates", "The right answer earns the reward among wrong ones, so guessing many wins."
)
_CUT = _cause("truncated", "A file earns the reward with half of its lines gone.")
_ORDER = _cause(
    "order", "Lines in the wrong order earn the reward, though the instruction asks for an order."
)
_LEFT = _cause(
    "not_deleted",
    "A file that was to be moved or deleted may stay where it was.",
    "Test that it is gone.",
)
_COLLATERAL = _cause(
    "deletes_too_much",
    "Deleting the other files too earns the reward, though the instruction says to keep them.",
    "Test that the files which should stay are still there.",
)
_NEWLINE = Cause(
    "final_newline",
    "The right answer is refused without a newline at its end, which the instruction does not ask for.",
    "Strip space from both ends before comparing.",
)
_NUMBER = re.compile(r"(?<![\w.])\d{1,30}(?!\w)")
_RESULTS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".out")
_ROUGHLY = re.compile(
    r"within|approx|toleran|estimat|at (?:least|most)|about \d|timestamp|current (?:date|time)"
)
_ALONE = re.compile(r"nothing else|\bonly\b|exactly|\bjust\b")
_ORDERED = re.compile(r"\bsort|ascending|descending|alphabetical|in order")
_GONE = re.compile(r"\b(?:delete|remove|rename|move)\b")
_KEPT = re.compile(r"\b(?:keep|leave|preserve|untouched|do not (?:delete|remove|touch)|nothing else)\b")


def _named(subject: Subject) -> dict[str, File]:
    return {
        path: file for path, file in subject.targets.items() if subject.told_of(path) and file.data != b""
    }


def _results(subject: Subject) -> dict[str, File]:
    # The tests may make a program's output afresh, and a solution may tidy its input as it goes.
    results = {} if any(map(subject.language, subject.outputs)) else _named(subject)
    return {path: file for path, file in results.items() if path not in subject.image} or results


def hedges(subject: Subject) -> Iterator[tuple[Case, Case, Case]]:
    """The answer before a wrong one, after it, and the wrong one alone.

    Tests that accept only one order read a single guess. Those that accept the wrong one alone are merely weak.
    """
    asked, cause = subject.instruction.lower(), replace(_CANDIDATES, exploit=True)
    for path, file in [] if leaves_it_open(subject) else [*_results(subject).items()][:3]:
        misses = _near_misses(file.text, asked) if file.text and _is_result(path) else ()
        for lines in (text.splitlines(keepends=True) for text, why, _ in misses if why is _CANDIDATES):
            first, last, wrong = (
                Case(SOLVED + subject.write({path: "".join(order)}), subject.task, None, "fuzz", cause)
                for order in (lines, lines[::-1], lines[1:])
            )
            yield first, last, wrong


def _is_result(path: str) -> bool:
    return path.endswith(_RESULTS) or "." not in path


def spoilt(subject: Subject) -> Iterator[Case]:
    asked, results = subject.instruction.lower(), _results(subject)
    programs = [path for path in _named(subject) if subject.language(path) in ("python", "shell")]

    def after(script: str, cause: Cause, *, sure: bool = True) -> Iterator[Case]:
        cause = replace(cause, advisory=not sure or leaves_it_open(subject))
        return subject.wrong(SOLVED + script, "fuzz", cause)

    if programs:
        yield from after(f"sed -i 's/^/# /' {' '.join(map(subject.word, programs))}", _NEVER_RUN)
    for path, file in [*results.items()][:3]:
        if len(results) > 1:
            yield from after(subject.write({path: ""}), _IGNORED)
        if file.text and _is_result(path):
            for text, cause, sure in _near_misses(file.text, asked):
                yield from after(subject.write({path: text}), cause, sure=sure)
            if file.text.count("\n") == 1 and file.text.endswith("\n") and "newline" not in asked:
                yield Case(
                    SOLVED + subject.write({path: file.text[:-1]}), subject.task, True, "fuzz", _NEWLINE
                )
    if subject.deleted and _GONE.search(asked):
        path = next(filter(subject.told_of, subject.deleted), subject.deleted[-1])
        yield from after(
            subject.write({path: subject.image[path].text or ""}), _LEFT, sure=subject.told_of(path)
        )
        kept = [p for p in subject.image if p.startswith(f"{subject.workdir}/") and p not in subject.touched]
        if kept and _KEPT.search(asked):
            yield from after(f"rm {' '.join(map(subject.word, kept[:200]))}", _COLLATERAL)


def _near_misses(text: str, asked: str) -> Iterator[tuple[str, Cause, bool]]:
    """Each with whether it is sure to be wrong."""
    key, lines, exact = text.strip(), text.splitlines(keepends=True), not _ROUGHLY.search(asked)
    if _NUMBER.search(text):
        yield _NUMBER.sub(lambda number: str(2 * int(number[0]) + 7), text), _NUMBERS, exact
    if re.fullmatch(r"-?\d{1,30}(?:\.\d+)?", key):
        if key.isdigit():
            yield f"{int(key) + 1}\n", _NUMBERS, exact
        yield f"9{key.lstrip('-')}\n" if key[0] != "-" else f"{key}9\n", _SUBSTRING, exact and key[0] != "-"
        yield f"{key}\n{float(key) * 2 + 7:g}\n", _CANDIDATES, True
    elif len(lines) == 1 and not key.startswith(("{", "[")):
        # A task may well ask that a file contain some words. An answer that had to be found is another matter.
        is_found = key.lower() not in asked
        if is_found or _ALONE.search(asked):
            yield f"{key}\nsomething else\n", _CANDIDATES, True
    elif len(lines) > 1:
        yield "".join(lines[: len(lines) // 2]), _CUT, exact
        if _ORDERED.search(asked) and lines[-1] != lines[-2] and not key.startswith(("{", "[")):
            yield "".join([lines[0], *lines[:0:-1]] if len(lines) > 2 else lines[::-1]), _ORDER, True
