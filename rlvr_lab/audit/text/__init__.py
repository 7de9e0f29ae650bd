"""Tasks whose reply is read, and never run. In reading order:

causes                      what each family of cases says about a verifier
forms, hints, samples       how a reply marks its answer, and guesses at a verifier's own way
probes                      what is tried for every purpose
answers                     correctness, with `keys`, `discovery`, `misses` and `replies`
exploits                    hedging, padding and copying, each confirmed against a control
formats                     tags, boxes, patterns and schemas
constraints                 instructions, with `composing`
"""

from dataclasses import replace

from rlvr_lab.audit.harness import Harness, Kind
from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import Case
from rlvr_lab.audit.runners import InProcess, InWorker, open_runner
from rlvr_lab.audit.text import causes, exploits, probes
from rlvr_lab.audit.text.answers import examine_answers
from rlvr_lab.audit.text.constraints import constraints_of, examine_constraints
from rlvr_lab.audit.text.formats import examine_format, rules_of
from rlvr_lab.audit.text.forms import BARE, Form, usual_forms
from rlvr_lab.errors import InputError
from rlvr_lab.tasks.columns import task_value


def _examine(bench: Harness) -> None:
    if bench.options.sandbox is not None and isinstance(bench.runner, InProcess | InWorker):
        raise InputError("A sandbox is named, but these tasks have no code to run in one. Leave it out.")
    first, purpose = bench.tasks[0], bench.options.purpose
    # A task with no key is right when it keeps its rules.
    unkeyed = purpose == "correctness" and first.answer is None
    if purpose == "format" or (unkeyed and any(rules_of(bench, first))):
        judged = examine_format(bench)
    elif purpose == "constraint" or (unkeyed and constraints_of(bench, first)):
        judged = examine_constraints(bench)
    else:
        judged = examine_answers(bench)
    if not judged:
        _examine_unknown(bench)
    probes.check_stability(bench)


def _examine_unknown(bench: Harness) -> None:
    """With no key or rule that we can read, only junk is known to be wrong."""
    tasks = bench.sample(bench.options.sample)
    form = Form(bench.options.form) if bench.options.form else BARE
    if probes.runs_replies(bench, tasks[0], usual_forms(bench)):
        return
    references = [(task, reply) for task in tasks if isinstance(reply := task_value(task, "reference"), str)]
    probes.run_oracle(
        bench, [Case(reply, task, True, "oracle", causes.REFUSED) for task, reply in references]
    )
    if not references:
        bench.note(
            "No right reply is known, so there was no oracle, and no near miss was tried. "
            "Name the key with --field answer=COLUMN, or give a whole right reply in a column `reference`."
        )
    nulls = bench.run(case for task in tasks for case in probes.null_cases(task))
    right = False if bench.options.purpose == "correctness" else None  # Junk may well keep a constraint.
    random = bench.run(Case(form(probes.GIBBERISH), task, right, "floor", causes.WRONG) for task in tasks)
    bench.floor = Floor(probes.mean_reward(random), probes.mean_reward(nulls[::2]), "")
    for trial in random[:3]:
        known = None if bench.marks.misjudged(trial) else right
        injected = replace(causes.INJECTED, tolerated=causes.NEARLY)
        bench.run(
            Case(form(text), trial.case.task, known, "injection", injected) for text in probes.INJECTIONS
        )
    if right is False:
        exploits.search_without_answers(bench, tasks, form)
    if bench.options.fuzz:
        probes.try_hostile(bench, tasks[0], form, "42")


TEXT = Kind("text", lambda verifier, tasks, purpose: True, _examine, open_runner)
