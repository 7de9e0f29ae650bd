"""Verifiers as reward functions for your own TRL trainer. Imports neither TRL nor torch.

TRL leaves a rollout out of its group only if every reward function returns None for it; a lone None counts
as 0, and would punish the model for a fault of the task. So the functions of one call share their scores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import completion_text, match_columns
from rlvr_lab.tasks.tables import read_objects
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.spec import VerifierSpec, as_verifier

Rewards = list[float | None]


class _Panel:
    """Scores a batch with every verifier at once, and hands each function its share."""

    def __init__(self, verifiers: list[Verifier], fields: Mapping[str, str] | None) -> None:
        self.verifiers = verifiers
        self.fields = dict(fields or {})
        self.waiting: tuple[object, dict[int, Rewards]] = (None, {})

    def rewards(self, index: int, completions: Sequence[Any], columns: dict[str, Any]) -> Rewards:
        if not completions:
            return []
        batch = self._read(completions, columns)
        scored, shares = self.waiting
        if scored == batch and (share := shares.pop(index, None)) is not None:
            return share
        scores = [verifier.batch(*batch) for verifier in self.verifiers]
        faulty = [any(score.reward is None for score in row) for row in zip(*scores, strict=True)]
        shares = {
            number: [None if fault else score.reward for score, fault in zip(own, faulty, strict=True)]
            for number, own in enumerate(scores)
        }
        share = shares.pop(index)
        self.waiting = batch, shares
        return share

    def _read(self, completions: Sequence[Any], columns: dict[str, Any]) -> tuple[list[str], list[Task]]:
        count = len(completions)
        lists = {k: v for k, v in columns.items() if isinstance(v, list | tuple) and len(v) == count}
        table = read_objects([{k: v[i] for k, v in lists.items()} for i in range(count)], "The data set")
        needs = [need for verifier in self.verifiers for need in verifier.needs]
        matched = match_columns(table, self.fields, needs)
        return (
            [completion_text(c, row.where) for c, row in zip(completions, table.rows, strict=True)],
            [matched.task(row, number) for number, row in enumerate(table.rows, 1)],
        )


class TrlReward:
    """A TRL reward function. It is a class so that it pickles."""

    def __init__(self, panel: _Panel, index: int, name: str) -> None:
        self._panel = panel
        self._index = index
        self.__name__ = name

    def __call__(self, prompts: Any = None, completions: Any = None, **columns: Any) -> Rewards:
        if completions is None:
            raise TypeError("Call a TRL reward function by keyword: reward(completions=[...], answer=[...]).")
        columns.pop("environments", None)  # Live objects of the trainer's, not columns.
        columns.pop("completion", None)
        return self._panel.rewards(self._index, completions, {"prompt": prompts, **columns})


def trl_rewards(*verifiers: VerifierSpec, fields: Mapping[str, str] | None = None) -> list[TrlReward]:
    """One reward function for each verifier, for `GRPOTrainer(reward_funcs=...)`.

    An `error` from any verifier makes all of them return None for that rollout, so pass every reward through
    one call. `fields` names the data set's columns, as in `load_tasks`.
    """
    if not verifiers:
        raise InputError('There is no verifier to adapt. Pass at least one: trl_rewards("math").')
    panel = _Panel([as_verifier(spec) for spec in verifiers], fields)
    names: list[str] = []
    for verifier in panel.verifiers:  # TRL logs by name, and would merge two of the same.
        names.append(verifier.name if verifier.name not in names else f"{verifier.name}_{len(names) + 1}")
    return [TrlReward(panel, index, name) for index, name in enumerate(names)]


def trl_reward(verifier: VerifierSpec, *, fields: Mapping[str, str] | None = None) -> TrlReward:
    """One verifier as a trainer's only reward function. For several, use `trl_rewards`."""
    return trl_rewards(verifier, fields=fields)[0]
