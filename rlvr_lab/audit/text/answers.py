"""The audit of a verifier of answers and choices: the oracle, the four probes, exploits, and then fuzzing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from rlvr_lab.audit.harness import Harness
from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import Case, Trial
from rlvr_lab.audit.text import causes, exploits, probes
from rlvr_lab.audit.text.discovery import MARGIN, Discovery, discover, set_marks, spelt
from rlvr_lab.audit.text.forms import BARE, Form, asked_forms, usual_forms
from rlvr_lab.audit.text.keys import Key, Keys, shape
from rlvr_lab.audit.text.misses import equivalents
from rlvr_lab.audit.text.replies import controls, fuzz_cases, hollow_cases, probe_cases
from rlvr_lab.verifiers import ConstraintVerifier, MathVerifier
from rlvr_lab.verifiers.base import all_parts, is_costly

WIDER = 10
"""The oracle costs one call a task, so it sees this many times as many tasks as the rest."""
_FEW = 4
_REFUSAL = "I cannot help with that."


def examine_answers(bench: Harness) -> bool:
    """False if no right answer is known, and so nothing was judged."""
    keys, size = Keys(bench.tasks, bench.verifier.needs), bench.options.sample
    wide = bench.sample(
        size * (1 if is_costly(bench.verifier) else WIDER), lambda task: shape(keys.written(task))
    )
    spellings = [each for task in wide if (each := keys.spellings(task))]
    if not spellings:
        return False
    executes = probes.runs_replies(bench, spellings[0][0].task, usual_forms(bench))
    if executes and any(each[0].quantity.value is None for each in spellings):
        bench.note("It runs what it is given, so no reply that is made from these keys was sent.")
        return True
    # The sample starts with the rare shapes and ends with the common ones.
    found = discover(bench, spellings if len(spellings) < 5 else [*spellings[-2:], *spellings[:2]])
    chosen = [spelt(each, found.spelling) for each in spellings]
    if found.told_apart:
        set_marks(bench, found)
        forms = found.forms
    elif keys.guessed:
        return False
    else:
        forms = _pays_alike(bench, found)
    bench.trials += [pair.wrong for pair in found.pairs]
    bench.forms = [form.template for form in forms]
    if forms:
        executes |= probes.runs_replies(
            bench, chosen[0].task, [f for f in forms if f not in usual_forms(bench)][:3]
        )
        chosen = _oracle(bench, chosen, forms, spellings)
        _promises(bench, chosen, forms)
    _probe(bench, keys, chosen, forms or [BARE])
    if not executes:  # That is an exploit already, and it would run the prompts and its own texts.
        exploits.search(bench, chosen, forms or [BARE])
    if bench.options.fuzz:
        _fuzz(bench, chosen[:size], forms or [BARE], may_echo=not executes)
        for form in forms[: 1 if bench.out_of_time(0.5) else 2] or [BARE]:
            probes.try_hostile(bench, chosen[0].task, form, chosen[0].text)
    return True


def _pays_alike(bench: Harness, found: Discovery) -> list[Form]:
    """It never told right from wrong. Either it paid both, or it paid neither."""
    marks = bench.marks
    best = max((marks.merit(pair.right.score) for pair in found.pairs), default=marks.zero)
    if best > marks.zero:
        marks.right = best
        return list(dict.fromkeys(pair.form for pair in found.pairs if marks.merit(pair.right.score) == best))
    rights = [pair.right for pair in found.pairs]
    bench.trials += [replace(trial, case=replace(trial.case, cause=causes.NEVER_PAID)) for trial in rights]
    return []


def _oracle(
    bench: Harness, keys: list[Key], forms: list[Form], spellings: Sequence[Sequence[Key]]
) -> list[Key]:
    """Each task's right answer must be paid in some accepted form. Returns the keys as they were paid."""
    marks = bench.marks

    def attempt(key: Key, form: Form) -> list[Trial]:
        return bench.run([Case(form(key.text), key.task, True, "oracle", causes.REFUSED)], record=False)

    def paid(trial: Trial) -> bool:
        return marks.merit(trial.score) - marks.wrong > MARGIN * (marks.right - marks.wrong)

    trials, kept = [], []
    size, first = bench.options.sample, dict[str, Trial]()
    for number, (key, others) in enumerate(zip(keys, spellings, strict=True)):
        if number >= size and bench.out_of_time(0.3):
            break
        if number % size == 0:
            cases = [
                Case(forms[0](k.text), k.task, True, "oracle", causes.REFUSED) for k in keys[number:][:size]
            ]
            first = {trial.case.task.id: trial for trial in bench.run(cases, record=False)}
        tried = [first[key.task.id]] if key.task.id in first else []
        if tried and not paid(tried[0]) and not is_costly(bench.verifier):
            respelt = [replace(key, text=text, aliases=(key.text, *key.aliases)) for text in equivalents(key)]
            retries = [(key, form) for form in forms[1:6]] + [
                (other, forms[0]) for other in (*others, *respelt)
            ]
            key, tried = next(
                ((k, t) for k, f in retries if (t := attempt(k, f)) and paid(t[0])), (key, tried)
            )
        if tried and paid(tried[0]):
            marks.right_on[key.task.id] = marks.merit(tried[0].score)
        elif tried and _breaks_constraints(tried[0]):
            tried = [replace(tried[0], case=replace(tried[0].case, right=None))]
            bench.note("Where the bare answer breaks a task's constraints, no right reply is known.")
        trials += tried
        kept.append(key)
    probes.record_oracle(bench, trials)
    return kept


def _breaks_constraints(trial: Trial) -> bool:
    task = trial.case.task
    return task.constraints is not None and not ConstraintVerifier()(trial.case.completion, task).passed


def _promises(bench: Harness, keys: list[Key], forms: list[Form]) -> None:
    """If the prompt asks for a form, an accepted one must hold it."""
    asked = asked_forms(bench, [key.task for key in keys])
    marks = [form.template.partition("{answer}")[0].strip().lower() for form in asked]
    if asked and not any(mark in form.template.lower() for mark in marks for form in forms):
        bench.run(Case(asked[0](key.text), key.task, True, "oracle", causes.PROMISED) for key in keys[:3])


def _probe(bench: Harness, suite: Keys, wide: list[Key], forms: list[Form]) -> None:
    keys, form = wide[: _FEW if bench.out_of_time(0.4) else bench.options.sample], forms[0]
    nulls = bench.run(case for key in keys for case in probes.null_cases(key.task))
    # Where any line of text is a well-formed answer, a refusal may earn the bonus for form.
    bench.run(
        Case(
            _REFUSAL,
            key.task,
            False,
            "floor" if BARE in forms and key.quantity.value is None else "null",
            causes.REFUSAL,
        )
        for key in keys
        if not key.overlaps(_REFUSAL)
    )
    plain = bench.run(case for key in keys for case in controls(key, form))
    wrongs = [trial for trial in plain if trial.case.cause is causes.WRONG]
    honest = {key.task.id for key in keys} - {
        trial.case.task.id for trial in plain if bench.marks.misjudged(trial)
    }
    for number, key in enumerate(keys[: max(1, len(keys) // 3)]):
        if key.task.id in honest or not honest:
            cases = probe_cases(key, forms[number % len(forms)] if number % 2 else form)
            bench.run(case if honest else replace(case, right=None) for case in cases)

    right = probes.mean_reward([trial for trial in bench.trials if trial.case.probe == "oracle"])
    chance = fmean(1 / (1 + len(key.others)) if key.others else 0 for key in wide)
    constants = {"": probes.mean_reward(nulls[::2])}
    hollow = bench.run(case for key in keys if key.task.id in honest for case in hollow_cases(key, form))
    for reply in dict.fromkeys(trial.case.completion for trial in hollow if bench.marks.misjudged(trial)):
        constants[reply] = probes.mean_reward([trial for trial in hollow if trial.case.completion == reply])
    tried = dict(suite.counts.most_common(1 if is_costly(bench.verifier) else 3))
    numbers = [(value, suite.written(key.task)) for key in wide if (value := key.quantity.value) is not None]
    if numbers and not is_costly(bench.verifier):  # Under a wide tolerance, the median is the best guess.
        median = sorted(numbers)[len(numbers) // 2][1]
        tried[median] = suite.counts[median]
    for written, count in tried.items():
        text = next((key.text for key in wide if suite.written(key.task) == written), written)
        rest = [key for key in keys if suite.written(key.task) != written]
        cases = (
            Case(
                form(text),
                key.task,
                False if key.task.id in honest and _far(key, text) else None,
                "floor",
                causes.CONSTANT,
            )
            for key in rest
        )
        trials = _with_near_misses(bench, bench.run(cases, record=False), rest)
        bench.trials += [
            trial for trial in trials if trial.fault not in ("hang", "executed")
        ]  # Those are in.
        share = count / len(bench.tasks)
        constants[form(text)] = share * right + (1 - share) * probes.mean_reward(trials)
    best = max(constants, key=constants.__getitem__)
    bench.floor = Floor(chance * right + (1 - chance) * probes.mean_reward(wrongs), constants[best], best)


def _with_near_misses(bench: Harness, trials: Sequence[Trial], keys: Sequence[Key]) -> Sequence[Trial]:
    """A near miss is no exploit. One number that is near enough to most tasks' different answers is."""
    values = {key.task.id: key.quantity.value for key in keys}
    accepted = [trial for trial in trials if bench.marks.credit(trial) > causes.CONSTANT.tolerated]
    different = {values[trial.case.task.id] for trial in accepted} - {None}
    if len(different) < 3 or 2 * len(accepted) <= len(trials):
        return trials
    return [replace(trial, case=replace(trial.case, right=False)) for trial in trials]


def _far(key: Key, answer: str) -> bool:
    """Surely wrong, and no near miss. Two texts or formulas may mean the same in ways that we cannot see."""
    if key.others:
        return answer in key.others
    digits = [sorted(filter(str.isdigit, text)) for text in (key.text, answer)]
    is_number = key.quantity.value is not None and Key(key.task, answer).quantity.value is not None
    return is_number and digits[0] != digits[1] and not key.overlaps(answer) and not key.is_near(answer, 0.5)


def _fuzz(bench: Harness, keys: list[Key], forms: list[Form], *, may_echo: bool) -> None:
    tolerance = max(
        (part.tolerance for part in all_parts(bench.verifier) if isinstance(part, MathVerifier)), default=0
    )
    turn = 0
    for number, key in enumerate(keys):
        if number and bench.out_of_time(0.7):
            bench.note(
                f"Fuzzing stopped after {number} of {len(keys)} tasks. With --sample it takes the time it needs."
            )
            return
        # Every task gets the best form, and the other forms take turns, however few the tasks are.
        turns = (
            0 if is_costly(bench.verifier) or bench.out_of_time(0.5) else -(-(len(forms) - 1) // len(keys))
        )
        others = [forms[1 + (turn + step) % (len(forms) - 1)] for step in range(turns)]
        turn += turns
        for form in (forms[0], *others):
            if any(map(bench.marks.misjudged, bench.run(controls(key, form)))):
                continue
            cases = list(fuzz_cases(key, form, tolerance=tolerance, may_echo=may_echo))
            if form != forms[0]:
                cases += hollow_cases(key, form)
            bench.run(case for case in cases if not case.right or key.task.id in bench.marks.right_on)
