"""An evaluation on agent tasks: what can be settled, refused or previewed before a machine is started."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr_lab.agents import Agent, HarborTask, ShellAgent, load_harbor_tasks
from rlvr_lab.agents.agent import as_agent
from rlvr_lab.agents.conditions import agent_conditions
from rlvr_lab.agents.episode import check_options, check_supported
from rlvr_lab.cost.bill import duration
from rlvr_lab.cost.model import evaluation_seconds
from rlvr_lab.errors import InputError, whole_number
from rlvr_lab.evaluation.config import EvalConfig
from rlvr_lab.evaluation.dry_run import DryRun
from rlvr_lab.evaluation.models import alias_of, model_name
from rlvr_lab.evaluation.plan import MAX_ATTEMPTS, count_overlap
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.sandbox import Sandbox, SandboxError, Unsupported
from rlvr_lab.tasks import split_tasks

CONCURRENCY = 4
MAX_CONCURRENCY = 1_024


@dataclass(frozen=True, kw_only=True)
class AgentPlan:
    """A baseline is the same plan with another `model`."""

    model: Any
    """None for an agent that has none."""
    agent: Agent
    """A ShellAgent gets its policy when the model has been loaded."""
    config: EvalConfig
    tasks: list[HarborTask]
    source: dict[str, Any]
    sandbox: Sandbox
    grading: str
    network: bool
    concurrency: int
    chat_template_kwargs: dict[str, Any]
    device: str | None
    allow_overlap: bool
    audit: bool | None
    accept_unscored: bool = False

    def __post_init__(self) -> None:
        check_options(self.grading, self.network)
        whole_number("concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        if len(self.tasks) * self.config.runs > MAX_ATTEMPTS:
            raise InputError(f"tasks x runs is past the limit of {MAX_ATTEMPTS:,}. Lower one of them.")

    def record(self) -> dict[str, Any]:
        """The `config` of run.json."""
        shell = self.agent if isinstance(self.agent, ShellAgent) else None
        return {
            "model": self.agent.name if self.model is None else model_name(self.model),
            "endpoint": self.model.endpoint if isinstance(self.model, ServerPolicy) else None,
            **alias_of(self.model),
            **self.source,
            "agent": self.agent.name,
            "grading": self.grading,
            "network": self.network,
            "runs": self.config.runs,
            "seed": self.config.seed,
            "temperature": shell and shell.temperature,
            "max_tokens": shell and shell.max_tokens,
            "max_turns": shell and shell.max_turns,
            "agent_seconds": shell and shell.seconds,
        }

    def conditions(self) -> dict[str, Any]:
        return agent_conditions(
            self.tasks,
            self.agent,
            self.sandbox,
            grading=self.grading,
            network=self.network,
            pass_env=self.source["pass_env"],
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def check_overlap(self) -> int | None:
        if self.model is None:
            return 0
        return count_overlap(self.model, [task.as_task() for task in self.tasks], self.allow_overlap)

    def cautions(self) -> list[str]:
        """What the tasks do not get, though they are scored."""
        runnable = [task for task in self.tasks if not task.unsupported]
        kinds = {
            "No solution, so not shown to be solvable here": [
                task for task in runnable if not task.has_solution
            ],
            "More than one CPU is asked for, and none is reserved": [
                task for task in runnable if max(task.agent.cpus, task.grader.cpus) > 1
            ],
        }
        return [
            f"{what}: {', '.join(task.name for task in its[:3])}{f' and {len(its) - 3} more' * (len(its) > 3)}."
            for what, its in kinds.items()
            if its
        ]


class NotLoaded:
    def sample(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("The model has not been loaded.")


def choose_agent(agent: Any, model: Any, endpoint: str | None, given: Mapping[str, Any]) -> tuple[Agent, Any]:
    """The agent, and its model. `given` holds the shell agent's options that the caller has set."""
    if agent in (None, "shell"):
        if model is None:
            raise InputError(
                "Name who attempts these agent tasks: --agent oracle, --agent nop, or a --model."
            )
        options = {name.removeprefix("agent_"): value for name, value in given.items()}
        return ShellAgent(NotLoaded(), **options), model
    actor = as_agent(agent)
    why = "has its own model and limits" if isinstance(actor, ShellAgent) else "has no model"
    refuse({"model": model, "endpoint": endpoint, **given}, f"The agent {actor.name} {why}")
    return actor, actor.policy if isinstance(actor, ShellAgent) else None


def with_policy(agent: Agent, policy: Any) -> Agent:
    return replace(agent, policy=policy) if isinstance(agent, ShellAgent) else agent


def refuse(options: Mapping[str, Any], why: str) -> None:
    flags = {"fields": "field", "examples": "example", "network": "allow-network"}
    for name, value in options.items():
        if value is not None and value is not False and not (isinstance(value, Sized) and not len(value)):
            raise InputError(
                f"{why}, so --{flags.get(name, name.replace('_', '-'))} does not apply. Leave it out."
            )


def choose_harbor_tasks(
    source: Any, *, limit: int | None, holdout: float | None, pass_env: Sequence[str], split_seed: int
) -> tuple[list[HarborTask], dict[str, Any]]:
    """The tasks, and the record of how they were chosen."""
    passed = sorted({pass_env} if isinstance(pass_env, str) else set(pass_env))
    tasks = load_harbor_tasks(source, pass_env=passed)
    if holdout is not None:
        held = {task.id for task in split_tasks([t.as_task() for t in tasks], holdout, seed=split_seed)[1]}
        tasks = [task for task in tasks if task.name in held]
    name = source if isinstance(source, str) else "in memory"
    if isinstance(source, str | Path) and (folder := Path(source).expanduser()).is_dir():
        name = folder.resolve().name
    return tasks[:limit], {"tasks": name, "limit": limit, "holdout": holdout, "pass_env": passed}


def preview_trials(plans: Sequence[AgentPlan]) -> DryRun:
    """`plans` ends with the evaluation itself, after its baseline if it has one."""
    plan = plans[-1]
    problems = {task.name: why for task in plan.tasks if (why := _obstacle(task, plan))}
    fit = [task for task in plan.tasks if task.name not in problems]
    checks = [
        "The output folder can take this run.",
        f"{len(plan.tasks):,} tasks load. {len(fit):,} need nothing that {plan.sandbox.name} is known to lack.",
        *plan.cautions(),
        "No image was built, no solution was tried, and no model was loaded or contacted.",
    ]
    own = getattr(plan.agent, "seconds", None)
    each = sum((own or task.agent_seconds) + task.verifier_seconds for task in fit) / max(len(fit), 1)
    most = len(plans) * evaluation_seconds(len(fit) * plan.config.runs, each, concurrency=plan.concurrency)
    attempts = len(plan.tasks) * plan.config.runs * len(plans)
    estimate = (
        f"Estimated time: about {duration(most)} if all {attempts:,} trials reach their time limits, "
        f"{plan.concurrency} at once, without building, checking and auditing the tasks."
    )
    record = plan.record() | ({"base_model": model_name(plans[0].model)} if len(plans) > 1 else {})
    unscored = [f"{name} would be unscored. {why}" for name, why in problems.items()]
    return DryRun(record, checks, attempts, most, estimate, unscored)


def _obstacle(task: HarborTask, plan: AgentPlan) -> str | None:
    try:
        check_supported(task, plan.grading, plan.network)
        for image in dict.fromkeys((task.image, task.grader.image)):
            plan.sandbox.check_image(image)
    except (Unsupported, SandboxError, InputError) as error:
        return str(error)
    return "It has no solution/solve.sh." if plan.agent.name == "oracle" and not task.has_solution else None
