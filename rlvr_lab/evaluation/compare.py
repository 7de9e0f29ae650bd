"""`compare`: first whether two results may be set against each other, then the verdict.

The test is on the mean of the per-task differences in reward. If its 95% confidence interval leaves out 0, the verdict
is `better` or `worse`, and otherwise `inconclusive`. `stats/verdict.py` has the arithmetic.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.gate import audit_notes, why_not_countable
from rlvr_lab.evaluation.result import CUT_OFF
from rlvr_lab.evaluation.samples import (
    IndependentRows,
    Sample,
    before_and_after,
    clusters_of,
    differ_in_version,
    evaluated,
    independent_rows,
    scored_again,
)
from rlvr_lab.evaluation.verification import verify
from rlvr_lab.runs import Run, as_run
from rlvr_lab.runs.conditions import AGENT_CONDITIONS, CONDITIONS, differences
from rlvr_lab.runs.harbor import HarborJob
from rlvr_lab.stats import Comparison
from rlvr_lab.stats.verdict import SampleSummary, check_options, compare_tables
from rlvr_lab.verifiers.spec import VerifierSpec

Folder = Run | str | os.PathLike[str]


def compare(
    base: Folder | Iterable[Folder],
    new: Folder | Iterable[Folder] | None = None,
    *,
    vary: str | Iterable[str] = (),
    gain: float | None = None,
    comparisons: int = 1,
    allow_uncountable: bool = False,
    allow_unscored: bool = False,
    verifier: VerifierSpec | None = None,
) -> Comparison:
    """The verdict on two evaluations. For a claim about a method, give a side one for each training seed.

    Args:
        base: An evaluation's folder, or a list of them. With no `new`, a training run, or one for each seed:
            its last held-out point is compared with its first.
        new: The same, for the model that may be better.
        vary: The conditions that are under test. Any other that differs gives `not_comparable`.
        gain: Also say how many tasks and runs would find a true gain of this size. 0.03 is three points.
        comparisons: How many comparisons you are making in all. The interval widens to allow for them.
        allow_uncountable: Give a verdict even if the reward failed its audit.
        allow_unscored: Give a verdict even if unscored attempts could change it.
        verifier: Evaluations that differ in their verifier's version are scored again from their stored
            completions. Give that verifier here if it is not all built in.
    """
    check_options(gain, comparisons)
    declared = _declared(vary)
    sides = {"base": _open(base, "train" if new is None else "evaluation")}
    if new is not None:
        sides["new"] = _open(new, "evaluation")
    runs = [run for side in sides.values() for run in side]
    options: dict[str, Any] = {"gain": gain and float(gain), "comparisons": int(comparisons)}

    # The folders must be intact, and agree in every condition but those under test.
    if faults := dict(_broken(runs)):
        return Comparison(verdict="not_comparable", differences=faults, **options)
    rescore = not {"verifier", "libraries"} & set(declared) and differ_in_version(runs)
    between = differences(runs[0], runs[-1], versions=not rescore) if new is not None else {}
    varied = {name: between.pop(name, f"{name}: declared, but it does not differ") for name in declared}
    if faults := between | dict(_inconsistent(sides, versions=not rescore)):
        flags = " ".join(f"--vary {name}" for name in between)
        hint = f"If that is what you are testing, declare it with vary={list(between)} ({flags})."
        notes = (hint,) if between else ()
        return Comparison(verdict="not_comparable", differences=faults, varied=varied, notes=notes, **options)

    # A reward that can be cheated measures nothing.
    failed = why_not_countable(runs)
    if failed and not allow_uncountable:
        hint = "`rlvr-lab audit` shows more. For a verdict anyway, give --allow-uncountable (allow_uncountable=True)."
        return Comparison(verdict="not_countable", varied=varied, notes=(*failed, hint), **options)

    # Each folder gives a sample of one model's rewards.
    if new is None:
        before, after = map(list, zip(*map(before_and_after, runs), strict=True))
    else:
        before, after = ([evaluated(run) for run in side] for side in sides.values())
    if faults := dict(_not_independent(before, after)):
        return Comparison(verdict="not_comparable", differences=faults, varied=varied, **options)

    if rescore:
        try:
            samples = scored_again([*before, *after], verifier)
            before, after = samples[: len(before)], samples[len(before) :]
        except InputError as error:
            faults = {"verifier": f"These runs differ in the verifier's version or libraries. {error}"}
            return Comparison(verdict="not_comparable", differences=faults, varied=varied, **options)

    # The test itself, paired by task, over what is truly independent: runs, or training seeds.
    ids = dict.fromkeys(task for sample in (*before, *after) for task in sample.attempts.ids)
    tasks = {task: column for column, task in enumerate(ids)}
    base_rows, new_rows = independent_rows("base", before, tasks), independent_rows("new", after, tasks)
    found = compare_tables(
        base_rows.table,
        new_rows.table,
        clusters=clusters_of(runs, ids),
        independent=True,
        allow_unscored=allow_unscored,
        **options,
    )
    cautions = [*base_rows.notes, *new_rows.notes, *found.notes, *_cautions(before, after, rescored=rescore)]
    anyway = ["This verdict was asked for anyway, and may not count.", *failed]
    cautions += anyway if failed else audit_notes(runs)
    return replace(
        found,
        base=_with_counts(found.base, base_rows),
        new=_with_counts(found.new, new_rows),
        varied=varied,
        notes=tuple(cautions),
    )


def _declared(vary: str | Iterable[str] | None) -> list[str]:
    given = [vary] if isinstance(vary, str) else vary or ()
    names = [name for each in given for name in str(each).lower().replace(",", " ").split()]
    if unknown := [name for name in names if name not in (*CONDITIONS, *AGENT_CONDITIONS)]:
        raise InputError(
            f"{unknown[0]!r} is not a condition. Vary one of: {', '.join(CONDITIONS)}. The model may always differ. "
            f"Agent tasks also have: {', '.join(AGENT_CONDITIONS)}."
        )
    return names


def _open(given: Any, kind: str) -> list[Run]:
    folders = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not folders or not all(isinstance(folder, Run | str | os.PathLike) for folder in folders):
        raise InputError("Give each side a run folder, or a list of them. Arrays go to compare_scores.")
    runs = [as_run(folder) for folder in folders]
    for run in runs:
        if run.info.get("kind") != kind and kind == "train":
            raise InputError(
                f"{run.path} is not a training run. Name a second evaluation to compare it with."
            )
        if run.info.get("kind") != kind:
            raise InputError(
                f"{run.path} is not an evaluation. Score its model with `rlvr-lab eval`, or name a training run "
                "alone to compare its last held-out point with its first."
            )
    return runs


def _broken(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    found = [
        run.unfit if isinstance(run, HarborJob) else next(iter(verify(run).problems), None) for run in runs
    ]
    if problems := [f"{run.path.name}: {why}" for run, why in zip(runs, found, strict=True) if why]:
        yield "integrity", " ".join(problems)


def _inconsistent(sides: dict[str, list[Run]], *, versions: bool) -> Iterator[tuple[str, str]]:
    """Only the two sides may differ in what is under test. The folders of one side must agree in everything."""
    for side, (first, *others) in sides.items():
        for other in others:
            for name, text in differences(first, other, versions=versions).items():
                yield (
                    f"{side} {name}",
                    f"Within one side, from {first.path.name} to {other.path.name}, {text}",
                )
    for old, new in product(sides["base"], sides.get("new", ())):
        if old.info == new.info and old.metrics.equals(new.metrics):  # Only a copy has the same timings.
            yield (
                "identity",
                f"{new.path.name} is on both sides, itself or as a copy. Evaluate with another seed.",
            )


def _training(sample: Sample) -> dict[str, Any]:
    return sample.run.info.get("training") or {}


def _not_independent(before: Sequence[Sample], after: Sequence[Sample]) -> Iterator[tuple[str, str]]:
    trained_here = before[0].run.info["kind"] == "train"
    if trained_here and len({sample.model for sample in before}) > 1:
        yield "model", "These training runs start from different models. Compare each by itself."
    for side in (before, after):
        for one, other in combinations(side, 2):
            seeds = [s.run.config["seed"] if trained_here else _training(s).get("seed") for s in (one, other)]
            if one.model != other.model and seeds[0] is not None and seeds[0] == seeds[1]:
                names = f"{one.run.path.name} and {other.run.path.name}"
                yield (
                    "seeds",
                    f"{names} both come from training seed {seeds[0]}. Give one model for each seed.",
                )


def _cautions(before: Sequence[Sample], after: Sequence[Sample], *, rescored: bool) -> Iterator[str]:
    """What the reader of the verdict should know about these runs."""
    old, new = before[0], after[0]
    changed = differences(old.run, new.run, versions=not rescored)
    if changed and old.model != new.model:
        yield f"The model differs too, so the verdict is on it and the {' and '.join(changed)} together."
    if not changed and any(
        (one.model, one.run.config["seed"]) == (other.model, other.run.config["seed"])
        for one, other in product(before, after)
    ):
        yield "Both sides name the same model and seed, so one may only repeat the other."
    for name, side in (("base", before), ("new", after)):
        trained = _training(side[0]) or (name == "new" and side[0].run.info["kind"] == "train")
        if trained and len({sample.model for sample in side}) == 1:
            yield f"The {name} side is one trained model. A claim about its method takes several training seeds."
        summaries = [summary for sample in side if (summary := sample.run.info.get("summary"))]
        if any(each.get("overlap") for each in (*summaries, *(sample.run.info for sample in side))):
            yield f"The {name} model was trained on some of these tasks, so its score is not held out."
        if raised := sum(summary.get("exceptions", {}).get("scored", 0) for summary in summaries):
            yield f"The reward raised an exception on {raised:,} of the {name} attempts, which count as wrong."
        if any(sample.run.info.get("resumed_unchecked") for sample in side):
            yield f"A {name} run resumed with no record of what it had written, so an edit before that would not show."
        cut = sum(max(summary["truncated"], summary["timeouts"]) for summary in summaries)
        if cut > CUT_OFF * (total := sum(summary["total"] for summary in summaries)):
            yield f"A limit cut off {cut / total:.0%} of the {name} attempts, so the verdict partly measures the limit."
    if jobs := dict.fromkeys(s.run.path.name for s in (*before, *after) if isinstance(s.run, HarborJob)):
        yield (
            f"Harbor wrote {' and '.join(jobs)}, with no attestation of ours: the conditions are Harbor's record, "
            "and an edit would not show."
        )
    if rescored:
        yield (
            "The verifier's version or libraries differed, so both sides' completions were scored again, as it is now."
        )


def _with_counts(side: SampleSummary | None, rows: IndependentRows) -> SampleSummary | None:
    return side and replace(side, unit=rows.unit, scored=rows.scored, total=rows.total)
