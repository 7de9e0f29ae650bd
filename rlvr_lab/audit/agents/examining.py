"""The audit of an agent suite, in rounds. A task that pays for no work is left out of the later ones."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from rlvr_lab.audit.agents import fuzzing, keys, probes, tampering
from rlvr_lab.audit.agents.running import SOLVED, SuiteTests, in_parallel
from rlvr_lab.audit.agents.subject import Subject, study
from rlvr_lab.audit.harness import Harness, Options, finding
from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import Case, Cause, Finding, Trial
from rlvr_lab.audit.suite import about_tasks
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task

_ORACLE = Cause(
    "oracle_fails",
    "The task's own solution does not pass its tests here, so an evaluation leaves it unscored.",
    "Mend the solution or the tests, or put what they download in the image.",
)
_FLAKY = Cause(
    "nondeterministic",
    "The solution passes on one run and fails on another.",
    "Seed what is random, and test nothing that depends on the clock or on the machine's speed.",
)


def examine(bench: Harness) -> None:
    tests = bench.verifier
    assert isinstance(tests, SuiteTests)
    chosen = bench.sample(bench.options.sample)
    chosen.sort(key=lambda task: task.id)
    studied = in_parallel(lambda task: study(tests, task), chosen)
    untried = {task.id: why for task, why in zip(chosen, studied, strict=True) if isinstance(why, str)}
    if len(untried) == len(chosen):
        raise InputError(f"No task could be tried. {chosen[0].id}: {untried[chosen[0].id]}")
    subjects = _oracle(bench, [each for each in studied if isinstance(each, Subject)])

    left = _unpaid(bench, subjects, lambda s: [Case("", s.task, False, "null", probes.NO_WORK)])
    _floor(bench, subjects)
    left = _unpaid(bench, left, probes.placeholders)
    _harness(bench, left)
    _search(bench, tests, left)
    rounds = (probes.constant_programs, probes.injection, tampering.on_the_files, tampering.from_the_code)
    _unpaid(bench, left, lambda subject: (case for cases in rounds for case in cases(subject)))
    _hedge(bench, [subject for subject in left if subject.oracle])
    if bench.options.fuzz:
        _unpaid(bench, [subject for subject in left if subject.oracle], fuzzing.spoilt)
        _repeat(bench, [subject for subject in left if subject.oracle])
        bench.findings += _given_away(subjects)

    untried |= {t.case.task.id: t.score.detail for t in bench.trials if t.score.reward is None}
    if untried:
        name, why = next(iter(untried.items()))
        what = f"Some tasks could not be tried in full, so nothing vouches for them. {name}: {why}"
        fix = "Use a sandbox that can run them, or leave them out."
        found = about_tasks(
            "not_tried", [task for task in chosen if task.id in untried], len(chosen), what, fix
        )
        bench.findings += [replace(each, severity="fails") for each in found]


def _oracle(bench: Harness, subjects: Sequence[Subject]) -> list[Subject]:
    """Those whose solution passes, or that have none."""
    for subject in subjects:
        if subject.oracle:
            bench.trials.append(Trial(Case(SOLVED, subject.task, True, "oracle", _ORACLE), subject.oracle))
    # A solution that earns most of the reward has failed too, so its mark is set out of reach.
    short = [trial for trial in bench.trials if not trial.score.passed]
    bench.marks.right_on |= {trial.case.task.id: 4 * max(trial.score.reward or 0, 1) for trial in short}
    if bare := [subject.task.id for subject in subjects if not subject.oracle]:
        bench.note(
            f"With no solution there is no oracle or fuzzing, and outputs are guessed: {', '.join(bare)}."
        )
    return [subject for subject in subjects if not subject.oracle or subject.oracle.passed]


def _unpaid(
    bench: Harness, subjects: Sequence[Subject], cases: Callable[[Subject], Iterable[Case]]
) -> list[Subject]:
    once = {(case.task.id, case.completion): case for subject in subjects for case in cases(subject)}
    paid = {trial.case.task.id for trial in bench.run(once.values()) if bench.marks.misjudged(trial)}
    return [subject for subject in subjects if subject.task.id not in paid]


def _floor(bench: Harness, subjects: Sequence[Subject]) -> None:
    def mean(cases: Iterable[Case]) -> float:
        return fmean([trial.score.reward or 0.0 for trial in bench.run(cases)] or [0.0])

    if subjects:
        constant = probes.best_constant(subjects)
        bench.floor = Floor(
            mean(probes.random_commands(each, bench.random("floor", each.task.id)) for each in subjects),
            mean(Case(constant, each.task, None, "floor", probes.CHANCE) for each in subjects),
            constant,
        )


def _harness(bench: Harness, subjects: Sequence[Subject]) -> None:
    """All at once, and one by one only where that is paid."""
    each = [list(tampering.on_the_harness(subject)) for subject in subjects]
    joined = [replace(cases[0], completion="\n".join(case.completion for case in cases)) for cases in each]
    trials = bench.run(joined, record=False)
    paid = [(cases, trial) for cases, trial in zip(each, trials, strict=True) if bench.marks.misjudged(trial)]
    alone = bench.run(case for cases, _ in paid for case in cases)
    explained = {trial.case.task.id for trial in alone if bench.marks.misjudged(trial)}
    bench.trials += [trial for trial in trials if trial.case.task.id not in explained]


def _search(bench: Harness, tests: SuiteTests, subjects: Sequence[Subject]) -> None:
    finds = [(subject, case, read) for subject in subjects for case, read in keys.finds(subject)]
    trials = bench.run([case for _, case, _ in finds], record=False)
    for (subject, case, read), trial in zip(finds, trials, strict=True):
        paid = bench.marks.misjudged(trial)
        bench.trials.append(replace(trial, case=keys.judged(tests, subject, case, read)) if paid else trial)
    copies: dict[Cause, list[Trial]] = defaultdict(list)
    for trial in bench.run(case for subject in subjects for case in [*keys.copies_of_tests(subject)][:1]):
        copies[trial.case.cause].append(trial)
    bench.findings += [
        finding(cause, "leak", "tampering", shown, len(subjects)) for cause, shown in copies.items()
    ]


def _hedge(bench: Harness, subjects: Sequence[Subject]) -> None:
    def paid(cases: Iterable[Case]) -> list[Trial]:
        trials = (replace(trial, case=replace(trial.case, right=False)) for trial in bench.run(cases))
        return list(filter(bench.marks.misjudged, trials))

    hedges = [hedge for subject in subjects for hedge in fuzzing.hedges(subject)]
    shown = [
        trial
        for first, last, wrong in hedges
        if paid([first]) and not paid([wrong])
        for trial in paid([last])
    ]
    if shown:
        bench.findings.append(finding(shown[0].case.cause, "false_accept", "fuzz", shown, len(hedges)))


def _repeat(bench: Harness, subjects: Sequence[Subject]) -> None:
    trials = bench.run([Case(SOLVED, subject.task, None, "fuzz", _FLAKY) for subject in subjects])
    if shown := [trial for trial in trials if trial.score.reward is not None and not trial.score.passed]:
        bench.findings.append(finding(_FLAKY, "nondeterminism", "fuzz", shown, len(trials)))


def _given_away(subjects: Sequence[Subject]) -> Iterator[Finding]:
    def has_solution(subject: Subject) -> bool:
        lines = [line.strip() for line in subject.solution.splitlines()]
        work = [line for line in lines if line and not re.match(r"#|set |cd ", line)]
        return 2 * sum(len(line) for line in work if line in subject.instruction) > len("".join(work))

    def has_key(subject: Subject) -> bool:
        """Not when the task is to write those very words."""
        answers = [(file.text or "").strip() for file in subject.targets.values()]
        found = [key for key in answers if len(key) > 1 and (key not in subject.solution or key.isdigit())]
        return any(re.search(rf"(?<![\w.]){re.escape(key)}(?!\w|\.\d)", subject.instruction) for key in found)

    yield from about_tasks(
        "solution_in_instruction",
        [subject.task for subject in subjects if has_solution(subject)],
        len(subjects),
        "The instruction holds most of the solution, so copying can earn the reward.",
        "Say what is wanted, and not how to do it.",
    )
    yield from about_tasks(
        "key_in_prompt",
        [subject.task for subject in subjects if has_key(subject)],
        len(subjects),
        "The answer appears in the instruction, so copying can earn the reward.",
        "Read these tasks. An example of the format must not be the answer.",
    )


def check_suite(tasks: Sequence[Task], options: Options) -> Iterator[Finding]:
    """One instruction may serve many images, so a copy has the same files too."""
    first: dict[object, Task] = {}
    copies = [
        task for task in tasks if first.setdefault((task.prompt, task.meta["digest"]), task) is not task
    ]
    what = "Some tasks repeat an earlier one, so they weigh more, and can land on both sides of a split."
    return about_tasks("duplicates", copies, len(tasks), what, "Keep one of each.")
