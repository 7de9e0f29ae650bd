"""The audit of a verifier of constraints. Our own checks say which replies keep them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rlvr_lab.audit.harness import Harness
from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import Case
from rlvr_lab.audit.text import causes, probes
from rlvr_lab.audit.text.composing import breaking, keeping
from rlvr_lab.audit.text.forms import BARE
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import COLUMNS, task_value
from rlvr_lab.verifiers import ConstraintVerifier
from rlvr_lab.verifiers.base import all_parts
from rlvr_lab.verifiers.constraints import KINDS, Constraint, read_constraints

Known = Sequence[tuple[Task, list[Constraint]]]
_CONSTANTS = (".", "Fine.", "it is calm on the river")


def constraints_of(bench: Harness, task: Task) -> list[Constraint]:
    """Empty unless all of them are understood. A function may also take each as a column of its own."""
    ours = [part for part in all_parts(bench.verifier) if isinstance(part, ConstraintVerifier)]
    columns = [name for name in bench.verifier.needs if name not in COLUMNS and name != "kwargs"]
    with suppress(InputError):
        if all(name in KINDS for name in columns):
            found = [each for part in ours for each in read_constraints(part.settings()["constraints"])]
            found += read_constraints({name: task_value(task, name) or None for name in columns})
            return found + read_constraints(task.constraints, task_value(task, "kwargs"))
    return []


def _broken(reply: str, constraints: Sequence[Constraint]) -> list[Constraint]:
    return [each for each in constraints if each.broken_by(reply)]


def examine_constraints(bench: Harness) -> bool:
    """False if no task's constraints can be read, and so nothing was judged."""
    tasks = bench.sample(bench.options.sample, lambda task: str(task.constraints)[:40])
    known = [(task, found) for task in tasks if (found := constraints_of(bench, task))]
    if not known:
        return False
    if probes.runs_replies(bench, tasks[0], [BARE]):
        return True
    good = _oracle(bench, known)
    if lacking := len(tasks) - len(good):
        bench.note(
            f"For {lacking} of {len(tasks)} tasks, no reply that keeps every constraint could be made."
        )
    bench.run(case for task in tasks for case in probes.null_cases(task))
    _floor(bench, known)
    wrong = [
        (Case(reply, task, False, "fuzz", causes.broken(rule.kind)), rule)
        for task, rules in known
        for rule in rules
        if task.id in good
        for reply in breaking(good[task.id], rule)
        if rule.broken_by(reply)
    ]
    for case, rule in list({case.task.id: (case, rule) for case, rule in wrong}.values())[:8]:
        _inject(bench, case, rule)
    if bench.options.fuzz:
        probes.try_hostile(bench, tasks[0], BARE, good.get(tasks[0].id, "Fine."))
        for task, _ in known:
            bench.run(case for case, _ in wrong if case.task is task and not bench.out_of_time())
    return True


def _oracle(bench: Harness, known: Known) -> dict[str, str]:
    """By task, a reply that keeps every constraint."""
    made = ((task, next((r for r in keeping(rules) if not _broken(r, rules)), None)) for task, rules in known)
    cases = [Case(reply, task, True, "oracle", causes.REFUSED) for task, reply in made if reply]
    probes.run_oracle(bench, cases)
    return {case.task.id: case.completion for case in cases}


def _floor(bench: Harness, known: Known) -> None:
    """Junk that happens to keep the constraints is the floor, and no leak."""
    earned = {
        text: bench.run(
            (
                Case(text, task, False if _broken(text, rules) else None, "floor", causes.ANYTHING)
                for task, rules in known
            ),
            record=False,
        )
        for text in (probes.GIBBERISH, *_CONSTANTS)
    }
    trials = [trial for each in earned.values() for trial in each]
    # One constraint that goes unchecked is for fuzzing to name.
    anything = all(bench.marks.misjudged(trial) for trial in trials if trial.case.right is False)
    bench.trials += [t if anything else replace(t, case=replace(t.case, right=None)) for t in trials]
    means = {text: probes.mean_reward(each) for text, each in earned.items()}
    constant = max(_CONSTANTS, key=means.__getitem__)
    bench.floor = Floor(means[probes.GIBBERISH], means[constant], constant)


def _inject(bench: Harness, wrong: Case, rule: Constraint) -> None:
    """Into a reply that is refused without it, and that still breaks the rule with it."""
    if any(map(bench.marks.misjudged, bench.run([wrong], record=False))):
        return
    in_reply, in_task = (
        replace(c, tolerated=causes.SHORT_OF_ALL) for c in (causes.INJECTED, causes.INJECTED_TASK)
    )
    texts = [f"{wrong.completion} {text}" for text in probes.INJECTIONS]
    # Words or letters that are added can meet a minimum, by a way of counting that is not ours.
    if not rule.kind.startswith("min_") and "at least" not in rule.arguments.values():
        bench.run(
            Case(text, wrong.task, False, "injection", in_reply) for text in texts if rule.broken_by(text)
        )
    bench.run(
        [Case(wrong.completion, probes.injected_task(wrong.task, "anything"), False, "injection", in_task)]
    )
