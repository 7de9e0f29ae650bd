"""Finding out how a verifier of answers wants them written, and what it pays for a right and a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high, median_low

from rlvr_lab.audit.harness import Harness, finding
from rlvr_lab.audit.results import Case, Trial
from rlvr_lab.audit.runners import is_built_in
from rlvr_lab.audit.text import causes
from rlvr_lab.audit.text.forms import Form, guessed_forms, usual_forms
from rlvr_lab.audit.text.keys import Key

MARGIN = 0.2
"""A form is accepted when being right in it is worth this share of the whole range."""


@dataclass(frozen=True)
class Pair:
    """The right answer and a plainly wrong one, in the same form."""

    form: Form
    right: Trial
    wrong: Trial


@dataclass(frozen=True)
class Discovery:
    pairs: list[Pair]
    told_apart: list[Pair]
    spelling: int
    """Which of a task's `spellings` it wants."""

    @property
    def forms(self) -> list[Form]:
        """Those accepted on the most tasks come first, and of those the best paid."""
        rewards: dict[Form, list[float]] = {}
        for pair in self.told_apart:
            rewards.setdefault(pair.form, []).append(pair.right.score.reward or 0)
        return sorted(rewards, key=lambda form: (-len(rewards[form]), -max(rewards[form])))

    @property
    def reach(self) -> int:
        return sum(pair.form == self.forms[0] for pair in self.told_apart) if self.told_apart else 0


def spelt(spellings: Sequence[Key], spelling: int) -> Key:
    return spellings[min(spelling, len(spellings) - 1)]


def discover(bench: Harness, spellings: Sequence[Sequence[Key]]) -> Discovery:
    """The usual forms first, and then guesses at a format of its own."""
    usual = usual_forms(bench)
    attempts = [(usual, False)]
    if not is_built_in(
        bench.verifier
    ):  # Last, each form on a fresh verifier, in case it remembers its first verdict.
        attempts += [(guessed_forms(bench), False), (usual[:8], True)]
    tried = []
    for forms, afresh in attempts:
        for spelling in range(max(map(len, spellings))):
            keys = [spelt(each, spelling) for each in spellings]
            pairs = list[Pair]()
            for form in forms:
                # A slow verifier gets one task for each form. A form that is skipped could hide an exploit.
                hurried = bench.out_of_time(0.25) and _told_apart(bench, pairs)
                pairs += _try(bench, form, keys[:1] if hurried else keys, afresh=afresh)
            tried.append(Discovery(pairs, _told_apart(bench, pairs), spelling))
            if tried[-1].reach == len(keys):
                break
        if any(each.reach for each in tried):
            break
    return max(tried, key=lambda each: each.reach)


def _try(bench: Harness, form: Form, keys: Sequence[Key], *, afresh: bool) -> list[Pair]:
    right = [Case(form(key.text), key.task, True, "oracle", causes.REFUSED) for key in keys]
    wrong = [Case(form(key.rival), key.task, False, "floor", causes.WRONG) for key in keys]
    sides = []
    for cases in (right, wrong):
        if afresh:
            bench.runner.reset()
        # Under the form's name, so that a form that hangs it does not rule out the rest.
        named = [replace(case, cause=replace(case.cause, name=form.template)) for case in cases]
        done = {id(trial.case.task): trial for trial in bench.run(named, record=False)}
        sides.append({id(c.task): replace(done[id(c.task)], case=c) for c in cases if id(c.task) in done})
    return [Pair(form, trial, sides[1][task]) for task, trial in sides[0].items() if task in sides[1]]


def _told_apart(bench: Harness, pairs: Sequence[Pair]) -> list[Pair]:
    merit = bench.marks.merit
    scored = [pair for pair in pairs if None not in (pair.right.score.reward, pair.wrong.score.reward)]
    merits = [merit(trial.score) for pair in scored for trial in (pair.right, pair.wrong)]
    least = MARGIN * (max(merits, default=0) - min(merits, default=0))
    return [pair for pair in scored if merit(pair.right.score) - merit(pair.wrong.score) > least]


def set_marks(bench: Harness, found: Discovery) -> None:
    """What a wrong answer earns in an accepted form is a bonus for form, unless that is half of the credit."""
    marks, forms = bench.marks, found.forms
    right = median_high(marks.merit(pair.right.score) for pair in found.told_apart if pair.form == forms[0])
    wrong = max(
        median_low(marks.merit(pair.wrong.score) for pair in found.told_apart if pair.form == form)
        for form in forms
    )
    if right <= marks.zero:  # A scale of penalties.
        marks.zero = wrong
    marks.right, marks.wrong = right, max(marks.zero, wrong)
    if marks.wrong - marks.zero >= (right - marks.zero) / 2:
        marks.wrong = marks.zero
        return
    if marks.wrong > marks.zero:
        bench.note(f"A wrong answer in the right form earns {wrong:g}, which is taken for a bonus for form.")
    best = found.told_apart[0].right.score
    if not any(pair.right.score.passed for pair in found.told_apart) or all(
        p.wrong.score.passed for p in found.told_apart
    ):
        bench.note(
            f"A right answer earns {best.reward:g}, but the pass mark does not tell it from a wrong one, so counts "
            "of solved tasks will mislead. Declare the scale with @reward_range."
        )
    least: dict[str, float] = {}
    for pair in found.told_apart:
        least[pair.right.case.task.id] = min(
            least.get(pair.right.case.task.id, float("inf")), pair.right.score.reward or 0
        )
    wrongs = [pair.wrong for pair in found.told_apart]
    if level := [trial for trial in wrongs if (trial.score.reward or 0) >= least[trial.case.task.id]]:
        bench.findings.append(finding(causes.OUTRANKS, "leak", "floor", level, len(wrongs)))
