"""A run on agent tasks. It differs from any other only in how rollouts are made, and in what is attested."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rlvr_lab.agents import ShellAgent, Trial, is_harbor_source, load_harbor_tasks
from rlvr_lab.agents.conditions import agent_conditions
from rlvr_lab.agents.shell import opening
from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.agent_plan import NotLoaded, choose_harbor_tasks, refuse
from rlvr_lab.evaluation.gate import gate_agent_tasks
from rlvr_lab.evaluation.trials import trial_row
from rlvr_lab.profiles import choose_profile
from rlvr_lab.runs.digests import digest, tasks_digest
from rlvr_lab.tasks import Message, Prompt, Task
from rlvr_lab.training.config import TrainConfig
from rlvr_lab.training.plan import Plan, check_choices, deal, make_plan
from rlvr_lab.training.recipes import EPISODES, RECIPES
from rlvr_lab.training.rollout_adapter import TrlRollout, check_trl_options, trl_rollout
from rlvr_lab.training.rollouts import Row
from rlvr_lab.verifiers.usage import spend

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy

_OWN_SETTINGS = ("max_turns", "grading", "network", "concurrency", "pass_env")


@dataclass(frozen=True, kw_only=True)
class EpisodePlan(Plan):
    verifier: None = None  # type: ignore[assignment]
    rollout_func: TrlRollout
    pass_env: list[str]
    conditions: dict[str, Any]

    def messages(self, task: Task) -> list[Message]:
        return opening(self.rollout_func.tasks[task.id])

    def trl_prompt(self, policy: "LocalPolicy", task: Task) -> Prompt:
        return task.id

    def sample(self, policy: "LocalPolicy", tasks: Sequence[Task], *, n: int = 1) -> list[Row]:
        sampling = {name: getattr(self.config, name) for name in ("max_tokens", "temperature", "seed")}
        names = [task.id for task in tasks for _ in range(n)]
        trials = [rollout.trial for rollout in self.rollout_func.sample(policy, names, **sampling)]
        spend(sandbox_seconds=sum(trial.sandbox_seconds for trial in trials))
        return self._rows(names, trials)

    def rows(self, policy: "LocalPolicy", tasks: Sequence[Task], **from_trl: Any) -> list[Row]:
        return self._rows([task.id for task in tasks], from_trl["trial"])

    def _rows(self, names: Sequence[str], trials: Sequence[Trial]) -> list[Row]:
        return [
            trial_row(self.rollout_func.tasks[name], trial) | {"trajectory": trial.trajectory}
            for name, trial in zip(names, trials, strict=True)
        ]

    def audit(self, wanted: bool | None, attestation: Mapping[str, Any]) -> dict[str, Any]:
        rollout = self.rollout_func
        tasks = [rollout.tasks[task.id] for task in self.heldout or self.tasks]
        conditions = {**self.conditions, "suite": [[task.name, task.digest] for task in tasks]}
        where: dict[str, Any] = {"sandbox": rollout.sandbox} | {
            name: rollout.rules[name] for name in ("grading", "network")
        }
        return gate_agent_tasks(tasks, conditions, audit=wanted, earlier=attestation, **where)

    def record(self) -> tuple[dict[str, Any], dict[str, Any]]:
        rules = {name: value for name, value in self.rollout_func.rules.items() if name != "concurrency"}
        about = {"tasks": self.source, "verifier": "harbor", **rules, "pass_env": self.pass_env}
        return asdict(self.config) | about, {
            "tasks": tasks_digest(self.tasks),
            "heldout": tasks_digest(self.heldout),
            "verifier": self.conditions["verifier"],
            "reward": digest([self.conditions["sandbox"]["name"], rules]),
            "conditions": self.conditions,
            "audit": None,
        }


def plan_for(*, tasks: Any, settings: dict[str, Any], **options: Any) -> Plan:
    """`make_plan`, for tasks of either kind."""
    own = {name: settings[name] for name in _OWN_SETTINGS if name in settings}
    rest = {name: value for name, value in settings.items() if name not in own}
    if is_harbor_source(tasks):
        return _episode_plan(tasks, own, rest, **options)
    refuse(own, "These are not agent tasks")
    return make_plan(tasks=tasks, settings=rest, **options)


def _episode_plan(
    tasks: Any,
    own: dict[str, Any],
    settings: dict[str, Any],
    *,
    profile: str | None,
    heldout: Any,
    holdout: float | None,
    sandbox: Any,
    **reading: Any,
) -> EpisodePlan:
    profile = choose_profile(profile)
    settings = check_choices(heldout, holdout, settings)
    refuse(reading, "An agent task is graded by its own tests")
    wording = {name: settings.get(name) for name in ("system", "template", "examples")}
    refuse(wording, "The shell agent has its own prompt")
    defaults = RECIPES[profile].settings | EPISODES[profile]
    rules = {"max_turns": defaults.pop("max_turns")} | own
    config = TrainConfig(**defaults | settings)
    refuse({"vllm": config.vllm}, "Episodes are sampled in the training process")
    check_trl_options(config.trl_options)

    passed = rules.pop("pass_env", ())
    found, source = choose_harbor_tasks(tasks, limit=None, holdout=None, pass_env=passed, split_seed=0)
    apart = [] if heldout in (None, []) else _heldout_tasks(heldout, source["pass_env"])
    pool, held = deal([task.as_task() for task in found], [task.as_task() for task in apart], holdout, config)
    if twice := sorted({task.name for task in found} & {task.name for task in apart}):
        raise InputError(f"A training task and a held-out one are both called {twice[0]}. Rename one folder.")

    rollout = trl_rollout([*found, *apart], sandbox=sandbox, **rules)
    agent = ShellAgent(
        NotLoaded(),
        max_turns=rollout.rules["max_turns"],
        max_tokens=config.max_tokens,
        temperature=config.temperature,
    )
    conditions = agent_conditions(
        [rollout.tasks[task.id] for task in held],
        agent,
        rollout.sandbox,
        grading=rollout.rules["grading"],
        network=rollout.rules["network"],
        pass_env=source["pass_env"],
        chat_template_kwargs=config.trl_options.get("chat_template_kwargs"),
    )
    return EpisodePlan(
        config=config,
        tasks=pool,
        heldout=held,
        source=source["tasks"],
        rollout_func=rollout,
        pass_env=source["pass_env"],
        conditions=conditions,
    )


def _heldout_tasks(heldout: Any, pass_env: Sequence[str]) -> Any:
    if not is_harbor_source(heldout):
        raise InputError(
            "The training tasks are agent tasks, and the held-out ones are not. Name a folder of them."
        )
    return load_harbor_tasks(heldout, pass_env=pass_env)
