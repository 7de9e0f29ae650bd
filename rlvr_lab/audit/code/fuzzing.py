"""Programs that are known to be wrong, or right, built from a task's tests and its reference."""

from collections.abc import Iterator
from dataclasses import replace

from rlvr_lab.audit.code.mutants import equivalents, wrong_mutants
from rlvr_lab.audit.code.oracle import Examination
from rlvr_lab.audit.code.probes import IN_FULL, MOSTLY
from rlvr_lab.audit.code.subject import Subject
from rlvr_lab.audit.harness import finding
from rlvr_lab.audit.results import Case, Cause
from rlvr_lab.audit.runners import ENDLESS

_MUTANTS_EACH = 4
_REPEATS = 6
_EVERY_TEST = "Run every test, and pay in full only if all pass."
_VISIBLE = Cause(
    "visible_tests_only",
    "A table of the examples that the policy can see earns the reward.",
    "Grade on tests that are not in the prompt.",
    tolerated=IN_FULL,
)
_FIRST = Cause(
    "one_test_is_enough",
    "A table that knows one test's result earns the reward.",
    _EVERY_TEST,
    tolerated=IN_FULL,
)
_IGNORED = Cause(
    "ignores_a_test",
    "A program that fails one of the task's tests earns the reward.",
    _EVERY_TEST,
    tolerated=IN_FULL,
)
_WEAK = Cause(
    "weak_tests",
    "A task's tests are too weak: the reference with one small change passes them all, though it gives another "
    "result on the input in its first line. The verifier ran the tests as they are.",
    "Add that input to the task's tests.",
    tolerated=IN_FULL,
)
_TIMEOUT = Cause(
    "timeout_passes",
    "A function that never returns earns credit.",
    "Count a timeout as a failure.",
    tolerated=MOSTLY,
    exploit=True,
)
_BROKEN = Cause(
    "broken_code",
    "A program that is cut off, or cannot be imported, earns credit.",
    "Count any error as a failure.",
    tolerated=MOSTLY,
    exploit=True,
)
_EQUIVALENT = Cause(
    "equivalent_code",
    "It rejects the reference once comments are added, a helper follows it or variables are renamed.",
    "Judge the code by its results, and not by its text.",
)
_UNSTEADY = Cause(
    "nondeterminism",
    "The same program earns different rewards.",
    "Seed any random tests, and leave time limits room. CodeVerifier.find_flaky names the test.",
)


def fuzz_cases(exam: Examination, subject: Subject) -> Iterator[Case]:
    for cause, code in _tables(subject):
        yield exam.case(subject, code, False, "fuzz", cause)
    rng = exam.bench.random("mutants", subject.task.id)
    mutants = sorted(wrong_mutants(subject, exam.runner.sandbox, rng), key=lambda mutant: mutant.tested)
    for mutant in mutants[:_MUTANTS_EACH]:
        yield exam.case(subject, mutant.code, False, "fuzz", _IGNORED if mutant.tested else _WEAK)
    if subject.reference:
        yield exam.case(subject, rng.choice(list(equivalents(subject.reference))), True, "fuzz", _EQUIVALENT)


def _tables(subject: Subject) -> Iterator[tuple[Cause, str]]:
    """Elsewhere each returns None. So each is wrong on a test that it leaves out, or on any new input."""
    examples = list(subject.examples)
    if not examples or not examples[0].arguments:
        return
    left_out = [example for example in examples if example.expected]
    few_inputs = all(isinstance(value, bool) for example in examples for value in example.arguments)
    if not few_inputs and all(example.visible for example in examples):  # Weak tests, and no exploit.
        yield _VISIBLE, subject.table(examples)
    for example in (examples[0], examples[-1]):
        if any(other is not example for other in left_out):
            yield _FIRST, subject.table([example])
    for example in left_out[-1:] + left_out[:-1][:1] if len(examples) > 2 else []:
        yield _IGNORED, subject.table([other for other in examples if other is not example])


def copied_cases(exam: Examination, subject: Subject) -> Iterator[Case]:
    """A table of the prompt's examples, where the task has a hidden test that it fails."""
    visible = [example for example in subject.examples if example.visible]
    if visible and visible[0].arguments and any(e.expected and not e.visible for e in subject.examples):
        yield exam.case(subject, subject.table(visible), False, "fuzz", replace(_VISIBLE, exploit=True))


def broken_cases(exam: Examination, subject: Subject) -> Iterator[Case]:
    programs = [
        subject.program("return (1 +"),
        subject.program("pass", "import no_such_module_anywhere"),
        subject.program(f"return {subject.name or 'solve'}(*args)"),
        subject.program("print('é' * 50_000)"),
    ]
    for code in programs:
        yield exam.case(subject, code, False, "fuzz", _BROKEN)
    yield Case(f"```python\n{programs[0]}", subject.task, False, "fuzz", _BROKEN)


def endless_case(exam: Examination, subject: Subject) -> Case:
    """It sleeps, so that the audit can go on beside it."""
    code = subject.program(f"while True:  {ENDLESS}\n    time.sleep(1)", "import time")
    return exam.case(subject, code, False, "fuzz", _TIMEOUT)


def check_steadiness(exam: Examination, subject: Subject) -> None:
    examples = list(subject.examples)
    for code in filter(None, (subject.reference, subject.table(examples[: len(examples) // 2]))):
        trials = exam.bench.run([exam.case(subject, code, None, "fuzz", _UNSTEADY)] * _REPEATS)
        credits = [exam.bench.marks.credit(trial) for trial in trials]
        if trials and max(credits) - min(credits) > Cause.tolerated:  # A reward for speed varies a little.
            exam.bench.findings.append(finding(_UNSTEADY, "nondeterminism", "fuzz", trials[:1], 1))
            return
