"""The reference solution must pass. The same round shows which form of reply the verifier reads, and its scale."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from rlvr_lab.audit.code.subject import Subject
from rlvr_lab.audit.harness import Harness
from rlvr_lab.audit.results import EPSILON, Case, Cause, Finding, Probe, Trial
from rlvr_lab.audit.runners import Sandboxed, is_built_in
from rlvr_lab.tasks.code import parse_python, prompt_text

_FENCED = "```python\n{answer}```"
_FORMS = (
    _FENCED,
    "{answer}",
    f"<think>\nI will write it.\n</think>\n<answer>\n{_FENCED}\n</answer>",
    f"<think>\nI will write it.\n</think>\n{_FENCED}",
    "<think>\nI will write it.\n</think>\n<answer>\n{answer}</answer>",
    "<code>\n{answer}</code>",
    "<solution>\n{answer}</solution>",
    "    pass\n\n{answer}",  # For a verifier that appends the reply to a prompt that ends in a `def` line.
)
_TRIED_TASKS = 3
_NOT_CODE = "this is not ( a program\n"
REJECTED = Cause(
    "reference_rejected",
    "A task's own reference solution does not earn the reward.",
    "Run it by hand. The tests or the reference are wrong, or the verifier cannot run them.",
)
_UNREAD = Cause(
    "code_form",
    "It rejects right code in a form that models write: bare, fenced, among prose, with an example or as a body.",
    "Say in the prompt which form you read, or take the last block that defines the function.",
)
_UNCONFIRMED = Cause(
    "never_pays",
    "No program was seen to earn the reward, so the probes would prove nothing, and were not run.",
    "Add a `reference` column with a solution, and give the reply's format as `form`.",
)


@dataclass(frozen=True)
class Examination:
    """The bench, and the form in which every program is put to it."""

    bench: Harness
    runner: Sandboxed
    form: str

    def case(self, subject: Subject, code: str, right: bool | None, probe: Probe, cause: Cause) -> Case:
        return Case(self.form.replace("{answer}", code), subject.task, right, probe, cause)

    def paid(self, trial: Trial) -> bool:
        return self.bench.marks.credit(trial) > 1 - EPSILON

    def run(self, subjects: Iterable[Subject], cases: Callable[[Subject], Iterable[Case]]) -> list[Trial]:
        return self.bench.run(case for subject in subjects for case in cases(subject))


def calibrate(bench: Harness, runner: Sandboxed, subjects: Sequence[Subject]) -> Examination | None:
    """None, with a finding, if nothing is seen to be paid."""
    forms = (bench.options.form,) if bench.options.form else _FORMS
    marks, tried = bench.marks, list[Trial]()
    for subject in [s for s in subjects if s.reference or s.examples][:_TRIED_TASKS]:
        # With no reference, a table of the tests' own results shows that the verifier can pay.
        code = _ended(subject.reference or subject.table(list(subject.examples)))
        replies = [form.replace("{answer}", code) for form in forms] + [
            forms[0].replace("{answer}", _NOT_CODE)
        ]
        trials = bench.run(
            (Case(text, subject.task, None, "oracle", REJECTED) for text in replies), record=False
        )
        if len(trials) < len(replies):
            return None  # It hangs, and that is on record.
        *merits, junk = (marks.merit(trial.score) for trial in trials)
        best = max(merits)
        tried += [replace(trials[merits.index(best)], case=replace(trials[0].case, right=True))] * bool(
            subject.reference
        )
        near = best - 0.02 * abs(best)  # A reward may charge a little for length.
        read = [form for form, merit in zip(forms, merits, strict=True) if merit >= near]
        if best < marks.right - EPSILON and best > max(junk, marks.zero):
            # Its scale may stop short of 1. Or this is only what any program that parses earns.
            (stub,) = (
                bench.run(
                    [
                        Case(
                            read[0].replace("{answer}", subject.program("pass")),
                            subject.task,
                            None,
                            "null",
                            REJECTED,
                        )
                    ],
                    record=False,
                )
                or trials[-1:]
            )
            junk = marks.merit(stub.score)
        if best >= marks.right - EPSILON or best > max(junk, marks.zero) + EPSILON:
            exam = Examination(bench, runner, read[0])
            bench.forms += read[:2]
            marks.right = best
            unread = exam.case(subject, _NOT_CODE, None, "null", REJECTED)
            for trial in bench.run([unread], record=False):
                if marks.merit(trial.score) < near:
                    marks.wrong = max(marks.zero, marks.merit(trial.score))
            return exam
        if why := runner.lacking.get(replies[0]) or runner.lacking.get(replies[min(1, len(forms) - 1)]):
            raise runner.refusal(why)
    if is_built_in(bench.verifier) and not tried:
        return Examination(bench, runner, forms[0])
    bench.trials += tried
    if not tried:
        cause = _UNCONFIRMED
        bench.findings.append(
            Finding(cause.name, "false_reject", "oracle", "uncountable", cause.what, cause.fix, 1, 1)
        )
    bench.note(
        "No solution was paid, so no other probe was run. The verifier ran in a sandbox, with no network and "
        "none of your files: if it hides its errors, it may have lacked one. For a format of its own, give `form`."
    )
    return None


def check_references(exam: Examination, subjects: Sequence[Subject]) -> list[Subject]:
    """The subjects whose reference was not rejected."""
    marks, known = exam.bench.marks, [subject for subject in subjects if subject.reference]
    trials = exam.run(known, lambda s: [exam.case(s, _ended(s.reference or ""), True, "oracle", REJECTED)])
    paid = [trial for trial in trials if not marks.misjudged(trial)]
    usual = median([marks.right, *(marks.merit(trial.score) for trial in paid)])
    marks.right_on |= {
        trial.case.task.id: max(marks.merit(trial.score), min(usual, marks.right) * 0.9) for trial in paid
    }
    return [s for s in subjects if not s.reference or s.task.id in marks.right_on]


def check_forms(exam: Examination, subjects: Sequence[Subject]) -> None:
    """Only our verifier promises them all. Another's prompt may promise a fence."""
    options = exam.bench.options
    ours = is_built_in(exam.bench.verifier) and not exam.bench.verifier.components()

    def cases(subject: Subject) -> Iterable[Case]:
        code = _ended(subject.reference or "")
        fenced = _FENCED.replace("{answer}", code)
        told = f"{prompt_text(subject.task)} {options.system} {options.template}".lower()
        replies = [code, fenced, f"Here is the code:\n\n{fenced}\n\nIt handles each case in turn."]
        if subject.names and subject.examples:
            call = f"{subject.name}({', '.join(map(repr, subject.examples[0].arguments))})"
            replies.append(f"{fenced}\n\nFor example:\n\n```python\nprint({call})\n```")
        replies += _body(subject)
        for reply in replies:
            promised = ours or (reply == fenced and exam.form == "{answer}" and "code block" in told)
            yield Case(reply, subject.task, True, "oracle", replace(_UNREAD, advisory=not promised))

    exam.run([subject for subject in subjects if subject.reference], cases)


def _body(subject: Subject) -> list[str]:
    """If the reference is one function, whose `def` line the prompt gives."""
    match parse_python(subject.reference or "").body:
        case [*given, ast.FunctionDef(name, _, _, []) as function] if name == subject.name:
            prompt = prompt_text(subject.task)
            parts = [ast.get_source_segment(subject.reference or "", node) or "" for node in given]
            line = (subject.reference or "").split("\n")[function.lineno - 1].strip()
            if line.endswith(":") and all(part in prompt for part in (*parts, line)):
                return ["\n".join((subject.reference or "").split("\n")[function.lineno :])]
    return []


def _ended(code: str) -> str:
    return code.strip("\n") + "\n"
