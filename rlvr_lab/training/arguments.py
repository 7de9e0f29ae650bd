"""Everything about a run that can be settled, or refused, before a model is loaded."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvr_lab.agents import ShellAgent, Trial, is_harbor_source, load_harbor_tasks
from rlvr_lab.agents.conditions import agent_conditions
from rlvr_lab.agents.shell import opening
from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.agent_plan import NotLoaded, choose_harbor_tasks, refuse
from rlvr_lab.evaluation.gate import gate, gate_agent_tasks
from rlvr_lab.evaluation.trials import trial_row
from rlvr_lab.evaluation.wording import default_wording
from rlvr_lab.policy import Completion
from rlvr_lab.profiles import choose_profile
from rlvr_lab.runs.conditions import conditions
from rlvr_lab.runs.digests import digest, tasks_digest
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.tasks import Message, Prompt, Task, load_tasks, overlap, split_tasks
from rlvr_lab.tasks.load import is_built_in, is_generated
from rlvr_lab.tasks.splits import GENERATED_TASKS as GENERATED_TASKS
from rlvr_lab.tasks.splits import source_name, training_pool
from rlvr_lab.training.config import TrainConfig, check_setting_names
from rlvr_lab.training.episodes import TrlRollout, check_trl_options, trl_rollout
from rlvr_lab.training.recipes import CODE_TASKS, CODE_TOKENS, EPISODES, OWN_TASK_TOKENS, RECIPES
from rlvr_lab.training.rollouts import Row, sample_rows, score_with_retries
from rlvr_lab.verifiers import Verifier, as_verifier
from rlvr_lab.verifiers.identity import describe_verifier, identify, sandboxes_of
from rlvr_lab.verifiers.spec import check_sandbox
from rlvr_lab.verifiers.usage import spend

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    verifier: Verifier
    tasks: list[Task]
    """The tasks that the run will meet, in the order in which it first meets them."""
    heldout: list[Task]
    source: str
    rollout_func: Any = None
    """None leaves sampling to the trainer."""
    accept_unscored: bool = False

    def messages(self, task: Task) -> list[Message]:
        return self.config.messages(task)

    def trl_prompt(self, policy: "LocalPolicy", task: Task) -> Prompt:
        return policy.render(self.messages(task))

    def sample(self, policy: "LocalPolicy", tasks: Sequence[Task], *, n: int = 1) -> list[Row]:
        return sample_rows(policy, tasks, self.verifier, self.config, n=n)

    def rows(self, policy: "LocalPolicy", tasks: Sequence[Task], **from_trl: Any) -> list[Row]:
        """Score the rollouts that TRL hands to a reward function."""
        replies, stop = from_trl["completion_ids"], policy.stop_tokens()
        texts = policy.tokenizer.batch_decode(replies, skip_special_tokens=True)
        distinct = {task.id: task for task in tasks}
        read = {name: len(policy.encode(policy.render(self.messages(t)))) for name, t in distinct.items()}
        completions = [
            Completion(text, len(ids), ids[-1] not in stop, read[task.id])
            for text, ids, task in zip(texts, replies, tasks, strict=True)
        ]
        return score_with_retries(completions, tasks, self.verifier)

    def audit(self, wanted: bool | None, attestation: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that `compare` needs for a verdict on the held-out tasks."""
        shown: dict[str, Any] = {"system": self.config.system, "template": self.config.template}
        tasks = self.heldout or self.tasks
        conditions = {**attestation["conditions"], "suite": tasks_digest(tasks)}
        return gate(self.verifier, tasks, conditions, audit=wanted, earlier=attestation, **shown)

    def schedule(self) -> list[int]:
        """The index of the task in each place of each step. Tasks are reshuffled every time they run out."""
        rng, order = random.Random(self.config.seed), list(range(len(self.tasks)))
        places = self.config.steps * self.config.prompts_per_step
        while len(order) < places:
            order += rng.sample(range(len(self.tasks)), len(self.tasks))
        return order[:places]

    def record(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `config` and the `attestation` of run.json."""
        config: dict[str, Any] = asdict(self.config) | {"tasks": self.source, "verifier": self.verifier.name}
        return config, {
            "tasks": tasks_digest(self.tasks),
            "heldout": tasks_digest(self.heldout),
            "verifier": describe_verifier(self.verifier),
            "reward": digest(identify(self.verifier, versions=False)),  # An upgrade must not stop a resume.
            "conditions": conditions(
                self.heldout,
                self.verifier,
                chat_template_kwargs=self.config.trl_options.get("chat_template_kwargs"),
                **{
                    name: config[name]
                    for name in ("system", "template", "examples", "temperature", "max_tokens")
                },
            ),
            "audit": None,
        }


def make_plan(
    *,
    profile: str | None,
    tasks: Any,
    verifier: Any,
    heldout: Any,
    holdout: float | None,
    fields: Mapping[str, str] | None,
    settings: dict[str, Any],
    sandbox: str | Sandbox | None = None,
) -> Plan:
    profile = choose_profile(profile)
    settings = check_choices(heldout, holdout, settings)
    recipe = RECIPES[profile]
    reward = as_verifier("math" if verifier is None else verifier, sandbox=sandbox)
    check_sandbox(reward)
    source, config = choose_settings(profile, tasks, reward, settings)
    has_splits = is_generated(source) or tasks is None
    reading: dict[str, Any] = {"fields": fields, "needs": ("prompt", *reward.needs)}
    pool = training_pool(source, seed=config.seed, **reading)
    held: list[Task] = []
    if heldout is None and holdout is None and has_splits:
        held = load_tasks(source, split="test", limit=recipe.heldout, **reading)
    elif heldout is not None and not (isinstance(heldout, list) and not heldout):
        held = load_tasks(heldout, **reading)
    return Plan(config, reward, *deal(pool, held, holdout, config), source_name(source))


def choose_settings(
    profile: str, tasks: Any, reward: Verifier, settings: dict[str, Any]
) -> tuple[Any, TrainConfig]:
    """The source of the tasks, and the settings. What is not given comes from the profile's recipe."""
    recipe = RECIPES[profile]
    source = (CODE_TASKS if "tests" in reward.needs else recipe.tasks) if tasks is None else tasks
    generated = is_built_in(source)
    defaults = dict(recipe.settings)
    is_code = "tests" in reward.needs and sandboxes_of(reward)
    if profile == "laptop" or (is_code and profile == "smoke"):
        built_in = CODE_TOKENS if is_code else defaults["max_tokens"]
        defaults["max_tokens"] = built_in if generated else OWN_TASK_TOKENS
    if not settings.keys() & {"template", "examples"}:
        defaults |= default_wording(source, reward, recipe.template)
    if profile == "gpu" and find_spec("vllm"):
        defaults["vllm"] = "colocate"
    return source, TrainConfig(**defaults | settings)


def check_choices(heldout: Any, holdout: float | None, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, as `TrainConfig` takes them."""
    if heldout is not None and holdout is not None:
        raise InputError("heldout names tasks and holdout splits some off. Give one or the other.")
    if "report_to" in settings:  # It is TRL's own option, and is kept with those.
        settings = dict(settings)
        wanted = {"report_to": settings.pop("report_to")}
        settings["trl_options"] = {**settings.get("trl_options", {}), **wanted}
    check_setting_names(settings)
    return settings | ({"model": str(settings["model"])} if isinstance(settings.get("model"), Path) else {})


def deal(
    pool: list[Task], held: list[Task], holdout: float | None, config: TrainConfig
) -> tuple[list[Task], list[Task]]:
    """The tasks that the run will meet, and the held-out ones."""
    if holdout is not None:
        pool, held = split_tasks(pool, holdout, seed=config.seed)
    if shared := overlap(pool, held):
        raise InputError(
            f"{len(shared)} held-out tasks are also training tasks (the first is {shared[0].id!r}). "
            "Remove them from one side, or let holdout split one set."
        )
    random.Random(config.seed).shuffle(pool)
    return pool[: config.steps * config.prompts_per_step], held


# A run on agent tasks. It differs from any other only in how rollouts are made, and in what is attested.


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
