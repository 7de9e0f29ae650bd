"""Scoring stored completions again, for evaluations that differ only in their verifier's version."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.inheritance import rebuild, recipe_of
from rlvr_lab.runs import Run
from rlvr_lab.runs.conditions import changed_conditions, differences
from rlvr_lab.runs.folder import read_rows
from rlvr_lab.stats.scores import Array
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import as_one_column
from rlvr_lab.verifiers import Verifier, as_verifier
from rlvr_lab.verifiers.identity import identify, sandboxes_of

_AT_ONCE = 1024


def differ_in_version(runs: Sequence[Run]) -> bool:
    """Whether one verifier scored them all, but not in one version of it and its libraries."""
    pairs = [(runs[0], other) for other in runs[1:]]
    return (
        all(run.info["kind"] == "evaluation" and _attested(run).get("name") != "harbor" for run in runs)
        and not any("verifier" in differences(*pair, versions=False) for pair in pairs)
        and any(differences(*pair).keys() & {"verifier", "libraries"} for pair in pairs)
    )


def rescored(runs: Sequence[Run], verifier: Any) -> list[Array]:
    """Each run's rewards, row by row, from the verifier as it is now. With None it is rebuilt, if it is ours."""
    with _opened(runs[0], verifier) as current:
        return [_rewards(run, current) for run in runs]


def _attested(run: Run) -> dict[str, Any]:
    return run.info["attestation"].get("conditions", {}).get("verifier") or {}


@contextmanager
def _opened(run: Run, given: Any) -> Iterator[Verifier]:
    attested, recipe = _attested(run), recipe_of(run.info["attestation"])
    if given is None and "settings" not in recipe:
        raise InputError(f"A run folder cannot rebuild {recipe['name']!r}: give compare that verifier.")
    with ExitStack() as stack:
        verifier = rebuild(recipe, None) if given is None else as_verifier(given)
        for sandbox in sandboxes_of(verifier) if isinstance(given, str | None) else ():
            stack.callback(sandbox.close)
        if changed := changed_conditions(
            {"verifier": attested}, {"verifier": identify(verifier)}, versions=False
        ):
            raise InputError(f"The verifier is not the one that scored these runs ({changed['verifier']}).")
        yield verifier


def _rewards(run: Run, verifier: Verifier) -> Array:
    stored = as_one_column([Task(**row) for row, _ in read_rows(run.path / "tasks.jsonl")])
    tasks = {task.id: task for task in stored}
    rows = [
        (row["completion"], row["id"], row["reward"]) for row, _ in read_rows(run.path / "rollouts.jsonl")
    ]
    rewards = np.full(len(rows), np.nan)
    # An unscored row with no text is one that the policy never answered.
    places = [place for place, (text, _, reward) in enumerate(rows) if text or reward is not None]
    for start in range(0, len(places), _AT_ONCE):
        batch = places[start : start + _AT_ONCE]
        scores = verifier.batch([rows[n][0] for n in batch], [tasks[rows[n][1]] for n in batch])
        rewards[batch] = np.array([score.reward for score in scores], dtype=float)
    return rewards
