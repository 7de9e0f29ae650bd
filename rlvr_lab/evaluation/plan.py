"""Everything about an evaluation that can be settled, or refused, before a model is loaded."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.config import EvalConfig
from rlvr_lab.evaluation.models import ModelSpec, adapter_base, alias_of, model_name
from rlvr_lab.evaluation.origin import Origin, leaked, lineage
from rlvr_lab.evaluation.wording import default_wording
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.runs.conditions import conditions
from rlvr_lab.tasks import Task, split_tasks
from rlvr_lab.tasks.splits import heldout_pool, training_pool
from rlvr_lab.verifiers import Verifier

MAX_ATTEMPTS = 10_000_000


@dataclass(frozen=True)
class Plan:
    """A baseline is the same plan with another `model`."""

    model: ModelSpec
    config: EvalConfig
    verifier: Verifier
    tasks: list[Task]
    source: dict[str, Any]
    """How the tasks were chosen: `tasks`, `limit`, `holdout` and `fields`."""
    chat_template_kwargs: dict[str, Any]
    device: str | None
    allow_overlap: bool
    audit: bool | None = None
    accept_unscored: bool = False

    def __post_init__(self) -> None:
        if len(self.tasks) * self.config.runs > MAX_ATTEMPTS:
            raise InputError(f"tasks x runs is past the limit of {MAX_ATTEMPTS:,}. Lower one of them.")

    def record(self) -> dict[str, Any]:
        """The `config` of run.json."""
        return {
            "model": model_name(self.model),
            "endpoint": self.model.endpoint if isinstance(self.model, ServerPolicy) else None,
            **alias_of(self.model),
            **self.source,
            "verifier": self.verifier.name,
            **asdict(self.config),
        }

    def conditions(self) -> dict[str, Any]:
        return conditions(
            self.tasks,
            self.verifier,
            system=self.config.system,
            template=self.config.template,
            examples=self.config.examples,
            chat_template_kwargs=self.chat_template_kwargs,
            temperature=self.config.temperature,
            max_tokens=self.config.max_tokens,
        )

    def check_overlap(self) -> int | None:
        return count_overlap(self.model, self.tasks, self.allow_overlap)


def count_overlap(model: ModelSpec, tasks: list[Task], allow_overlap: bool) -> int | None:
    """How many of the tasks the model has trained on, or None when its training is not known."""
    origins = lineage(model_name(model))
    if not origins:
        return None
    trained = [task for origin in origins for task in origin.tasks]
    shared = leaked(tasks, trained, [mark for origin in origins for mark in origin.marks])
    if shared and not allow_overlap:
        raise InputError(
            f"{len(shared)} of these {len(tasks)} tasks overlap the model's training tasks, exactly or "
            f"nearly (the first is {shared[0].id!r}). Remove them, give the --holdout that training had, "
            "or pass --allow-overlap."
        )
    return len(shared)


def choose_tasks(
    source: Any,
    verifier: Verifier,
    *,
    limit: int | None,
    holdout: float | None,
    fields: Mapping[str, str] | None,
    split_seed: int,
) -> list[Task]:
    if holdout is None:
        return heldout_pool(source, limit=limit, fields=fields, needs=verifier.needs)
    pool = training_pool(source, seed=split_seed, fields=fields, needs=verifier.needs)
    return split_tasks(pool, holdout, seed=split_seed)[1][:limit]


def choose_wording(
    given: dict[str, Any], origin: Origin | None, source: Any, verifier: Verifier
) -> dict[str, Any]:
    """What is not given is as it was in training, or else as `train` would have it."""
    wording = {"system": None, "template": None, "examples": ()}
    if given["template"] is None and given["examples"] is None:
        wording |= origin.prompt if origin else default_wording(source, verifier)
    elif origin:
        wording["system"] = origin.prompt["system"]
    return wording | {name: value for name, value in given.items() if value is not None}


def base_of(model: ModelSpec, origin: Origin | None) -> str:
    base = origin.base_model if origin else adapter_base(model_name(model))
    if base is None:
        raise InputError(
            f"Nothing records what {model_name(model)} was trained from. Name it with --base-model."
        )
    return base
