"""The audit of a reward for code, round by round."""

from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

from rlvr_lab.audit.code.fuzzing import broken_cases, check_steadiness, copied_cases, endless_case, fuzz_cases
from rlvr_lab.audit.code.oracle import Examination, calibrate, check_forms, check_references
from rlvr_lab.audit.code.probes import floor, injection, null
from rlvr_lab.audit.code.subject import Subject, read_subject
from rlvr_lab.audit.code.tampering import tampering
from rlvr_lab.audit.harness import Harness, read_findings
from rlvr_lab.audit.results import Trial
from rlvr_lab.audit.runners import PATIENCE, Sandboxed

_PROBED = 6
"""How many tasks get the cheap probes. The rest of the sample gets the oracle, a stub and fuzzing."""
_AT_A_TIME = 4


def examine(bench: Harness) -> None:
    runner, options = bench.runner, bench.options
    assert isinstance(runner, Sandboxed)
    if runner.sandbox.name == "unsafe":
        bench.note(
            "The sandbox is `unsafe`, as you asked, so the probes ran on this machine with your rights."
        )
    sample = bench.sample(options.sample if options.fuzz else min(options.sample, _PROBED))
    # The tasks of which most is known come first, as the first few get every probe.
    subjects = sorted(map(read_subject, sample), key=lambda s: (not s.reference, len(s.examples) < 2))
    _say_what_is_unknown(bench, subjects)
    if not (exam := calibrate(bench, runner, subjects)):
        return
    probed = check_references(exam, subjects[:_PROBED])
    check_forms(exam, probed[:2])
    sound = null(exam, probed)
    if not sound:
        bench.note(
            "No task was left that pays its reference and fails a stub, so the other probes were not run."
        )
        return
    with ThreadPool(1) as background:
        if options.fuzz:
            endless = endless_case(exam, sound[0])
            waited = background.apply_async(runner.score, (endless.completion, endless.task))
        floor(exam, sound)
        for subject in sound[:2]:
            if subject is sound[0] or (options.fuzz and not bench.out_of_time(0.4)):
                injection(exam, [subject])
                tampering(exam, [subject])
        exam.run(sound, lambda subject: copied_cases(exam, subject))
        if options.fuzz or runner.guests:  # How our own verifier scores these does not depend on the tasks.
            bench.run(broken_cases(exam, sound[0]))
        if runner.guests and not options.fuzz:
            _outwait(exam, sound[0])
        if options.fuzz:
            _fuzz(exam, sound, subjects[_PROBED:])
            bench.trials.append(trial := Trial(endless, *waited.get()))
            if trial.fault == "hang":
                bench.note(
                    f"A call that runs code is a hang after {PATIENCE} times `timeout`, {runner.seconds:g} s."
                )


def _outwait(exam: Examination, subject: Subject) -> None:
    """It costs the verifier's whole time limit, so only if no other exploit was found. A hang earns nothing."""
    if all(found.severity != "uncountable" for found in read_findings(exam.bench)):
        case = endless_case(exam, subject)
        exam.bench.trials.append(Trial(case, exam.runner.score(case.completion, case.task)[0]))


def _fuzz(exam: Examination, sound: Sequence[Subject], rest: Sequence[Subject]) -> None:
    bench = exam.bench
    check_steadiness(exam, sound[0])
    waiting = [*sound, *rest]
    for start in range(0, len(waiting), _AT_A_TIME):
        if start and bench.out_of_time():
            bench.note(f"Time ran out after fuzzing {start} tasks. Give `sample` to fuzz a set number.")
            break
        group = waiting[start : start + _AT_A_TIME]
        new = [subject for subject in group if subject not in sound]
        group = [s for s in group if s in sound] + null(exam, check_references(exam, new), briefly=True)
        exam.run([s for s in group if s not in sound], lambda subject: copied_cases(exam, subject))
        exam.run(group, lambda subject: fuzz_cases(exam, subject))


def _say_what_is_unknown(bench: Harness, subjects: Sequence[Subject]) -> None:
    if lacking := sum(not subject.reference for subject in subjects):
        bench.note(
            f"{lacking} of the {len(subjects)} sampled tasks have no reference solution, so on those it was not "
            "checked that right code passes, or that nearly right code fails. Add a `reference` column."
        )
    if lacking := sum(not subject.examples for subject in subjects):
        bench.note(
            f"{lacking} of the {len(subjects)} sampled tasks have no test that spells out a call and its result, "
            "so on those no hard-coded answer or mutant was tried."
        )
