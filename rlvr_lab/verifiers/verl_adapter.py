"""A verifier as veRL's `compute_score`. Imports nothing of veRL's."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import match_columns
from rlvr_lab.tasks.tables import column_key, read_objects
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.score import Score
from rlvr_lab.verifiers.spec import VerifierSpec, as_verifier

_KEYS = ("answer", "tests", "constraints", "schema")
_VERLS_OWN = ("rollout_reward_scores", "num_turns")


class VerlReward:
    """It is a class so that it pickles."""

    def __init__(self, verifier: Verifier, fields: Mapping[str, str] | None, unscored: float) -> None:
        self.verifier, self.fields, self.unscored = verifier, dict(fields or {}), float(unscored)
        self.__name__ = verifier.name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """A dict for one rollout, or a list of them when veRL's batch manager calls with plural keywords."""
        return (self._many if "solution_strs" in keywords else self._one)(*arguments, **keywords)

    def _one(
        self,
        data_source: Any,
        solution_str: str,
        ground_truth: Any,
        extra_info: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> dict[str, float]:
        return self._result(self.verifier(solution_str, self._task(data_source, ground_truth, extra_info)))

    def _many(
        self,
        data_sources: Iterable[Any],
        solution_strs: Iterable[str],
        ground_truths: Iterable[Any],
        extra_infos: Iterable[Mapping[str, Any] | None] | None = None,
        **others: Any,
    ) -> list[dict[str, float]]:
        completions = list(solution_strs)
        extras = [None] * len(completions) if extra_infos is None else extra_infos
        rows = zip(completions, data_sources, ground_truths, extras, strict=True)
        tasks = [self._task(source, truth, extra) for _, source, truth, extra in rows]
        return [self._result(score) for score in self.verifier.batch(completions, tasks)]

    def _task(self, data_source: Any, ground_truth: Any, extra_info: Mapping[str, Any] | None) -> Task:
        needs = self.verifier.needs
        key = next((name for name in _KEYS if name in needs and name not in self.fields), "answer")
        # In veRL's own GSM8K files, extra_info["answer"] is the working and not the reference answer.
        given = {key: ground_truth, "data_source": data_source}
        dropped = (*given, *_VERLS_OWN)
        row = {
            k: v
            for k, v in (extra_info or {}).items()
            if k in self.fields.values() or column_key(k) not in dropped
        }
        table = read_objects([given | row], "veRL's row")
        return match_columns(table, self.fields, needs).task(table.rows[0], 1)

    def _result(self, score: Score) -> dict[str, float]:
        """veRL makes an array of each key over a batch, so every result has the same keys, all numbers."""
        return {
            "score": self.unscored if score.reward is None else score.reward,
            "acc": float(score.passed),
            "unscored": float(score.reward is None),
        }


def verl_reward(
    verifier: VerifierSpec, *, fields: Mapping[str, str] | None = None, unscored: float = 0.0
) -> VerlReward:
    """A verifier as `compute_score(data_source, solution_str, ground_truth, extra_info)`.

    `ground_truth` is the answer, or the tests, constraints or schema if the verifier needs those. `extra_info` holds
    the other columns, which `fields` may name. veRL cannot leave a rollout out, so an `error` earns `unscored`.
    """
    return VerlReward(as_verifier(verifier), fields, unscored)
