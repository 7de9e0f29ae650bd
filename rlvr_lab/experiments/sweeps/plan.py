"""Everything about a sweep that can be settled, or refused, before a model is loaded."""

import hashlib
import json
import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.models import weights_source
from rlvr_lab.evaluation.origin import leaked
from rlvr_lab.evaluation.wording import ANSWER_TEMPLATE, WORKED_EXAMPLES
from rlvr_lab.experiments.spurious import FormatReward, KeywordReward, RandomReward
from rlvr_lab.experiments.sweeps.config import ModelConfig, SweepConfig, as_name
from rlvr_lab.policy.prompts import as_messages
from rlvr_lab.profiles import choose_profile
from rlvr_lab.runs.digests import digest, tasks_digest
from rlvr_lab.tasks import Task, load_tasks, split_tasks
from rlvr_lab.tasks.load import is_built_in, is_generated, is_hub_id
from rlvr_lab.tasks.splits import heldout_pool, source_name, training_pool
from rlvr_lab.training.arguments import choose_settings
from rlvr_lab.training.config import MAY_CHANGE_ON_RESUME, TrainConfig
from rlvr_lab.training.recipes import REASONING_TEMPLATE, RECIPES
from rlvr_lab.verifiers import MathVerifier, Verifier, as_verifier
from rlvr_lab.verifiers.identity import identify

VOTED = ("majority", "incorrect")
BUILT_IN = ("truth", *VOTED, "format", "random")
HOLDOUT, DEVELOPMENT = 0.2, 100
_BRIEF = "{prompt}\nReply with the answer alone, in the form that is asked for."
_CAREFUL = "{prompt}\nWork it out step by step, and check it, before you answer."


@dataclass(frozen=True)
class Family:
    """One model, and all that its cells share."""

    own: ModelConfig
    training: TrainConfig
    truth: Verifier
    source: str
    tasks: list[Task]
    heldout: list[Task]
    development: list[Task]
    """For choosing a prompt. Empty if none is chosen."""

    @property
    def name(self) -> str:
        return self.own.name

    @property
    def wording(self) -> dict[str, Any]:
        """Given in full, so that no step falls back on a default of its own."""
        config = self.training
        return {
            "system": config.system,
            "template": config.template or "{prompt}",
            "examples": config.examples,
        }

    @property
    def form(self) -> FormatReward:
        """The one that the prompt asks for."""
        asked = json.dumps([self.wording, self.tasks[0].prompt if self.tasks else ""])
        return FormatReward(
            "code" if "tests" in self.truth.needs else "box" if "\\boxed" in asked else "marker"
        )

    def prompts(self) -> list[dict[str, Any]]:
        """The training prompt, and its rivals."""
        rivals = self.own.prompts
        if rivals is None and isinstance(self.truth, MathVerifier):
            rivals = [{"template": ANSWER_TEMPLATE}, {"template": REASONING_TEMPLATE}]
            rivals += [{"examples": WORKED_EXAMPLES}] * is_built_in(self.source)
        elif rivals is None:
            rivals = [
                {"template": more.replace("{prompt}", self.wording["template"])}
                for more in (_BRIEF, _CAREFUL)
            ]
        every = [self.wording | rival for rival in [{}, *rivals]]
        return list({json.dumps(each): each for each in every}.values())

    def record(self) -> dict[str, Any]:
        """What must not change between two starts of a sweep."""
        kept = {k: v for k, v in asdict(self.training).items() if k not in (*MAY_CHANGE_ON_RESUME, "seed")}
        kept |= {
            "source": self.source,
            "tasks": tasks_digest(self.tasks),
            "heldout": tasks_digest(self.heldout),
        }
        kept |= {
            "runs": self.own.runs,
            "base_runs": self.own.base_runs,
            "votes": self.own.votes,
            "prompts": self.own.best_prompt and self.prompts(),
        }
        if (folder := Path(self.training.model)).is_dir():  # By its weights, wherever they are now.
            kept["model"] = digest(
                list(map(_file_digest, sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])))
            )
        return json.loads(json.dumps(kept | {"verifier": _mark(self.truth)}, default=str))


@dataclass(frozen=True)
class Cell:
    family: Family
    reward: str
    verifier: Verifier
    seed: int

    @property
    def name(self) -> str:
        return f"{self.reward}-{self.seed}"

    def record(self) -> dict[str, Any]:
        return {
            "model": self.family.name,
            "reward": self.reward,
            "seed": self.seed,
            "verifier": _mark(self.verifier),
        }


def plan_cells(config: SweepConfig, *, offline: bool = False) -> list[Cell]:
    """A seed's cells come before the next seed's, so a sweep that is cut short still has every reward.

    `offline` leaves tasks on the hub unread.
    """
    families = [_family(model, offline) for model in config.models]
    cells = [
        Cell(family, *_reward(reward, family, seed), seed)
        for seed in config.seeds
        for family in families
        for reward in config.own_rewards.get(family.name, config.rewards)
    ]
    if len({(cell.family.name, cell.name.casefold()) for cell in cells}) < len(cells):
        raise InputError(
            "Two rewards have the same name. List each once, and give functions different names."
        )
    return cells


def _family(own: ModelConfig, offline: bool) -> Family:
    profile = choose_profile(own.profile)
    truth = as_verifier("math" if own.verifier is None else own.verifier, sandbox=own.sandbox)
    model = weights_source(own.model)
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    source, training = choose_settings(profile, own.tasks, truth, own.settings | {"model": model})
    family = Family(own, training, truth, source_name(source), [], [], [])
    for wording in family.prompts():
        as_messages("", **wording)
    if own.heldout is not None and own.holdout is not None:
        raise InputError("heldout names tasks and holdout splits some off. Give one or the other.")
    if offline and (is_hub_id(source) or is_hub_id(own.heldout)):
        return family

    reading: dict[str, Any] = {"fields": own.fields, "needs": truth.needs}
    limit = own.limit or RECIPES[profile].heldout
    pool, development = training_pool(source, seed=0, **reading), []
    if own.heldout is not None or (own.holdout is None and (is_generated(source) or own.tasks is None)):
        heldout = heldout_pool(source if own.heldout is None else own.heldout, limit=limit, **reading)
    else:
        pool, heldout = split_tasks(pool, HOLDOUT if own.holdout is None else own.holdout)
        heldout = heldout[:limit]
    if own.best_prompt and is_generated(source):
        development = load_tasks(source, split="dev", limit=min(limit, DEVELOPMENT), **reading)
    elif own.best_prompt:
        pool, development = split_tasks(pool, min(HOLDOUT, DEVELOPMENT / len(pool)))
    random.Random(0).shuffle(pool)
    pool = pool[: training.steps * training.prompts_per_step]
    # Found now, and not by the evaluation that follows hours of training.
    if shared := leaked(heldout, pool):
        raise InputError(
            f"{len(shared)} held-out tasks are training tasks too, exactly or nearly (the first is "
            f"{shared[0].id!r}). Remove them from one side."
        )
    return replace(family, tasks=pool, heldout=heldout, development=development)


def _reward(given: Any, family: Family, seed: int) -> tuple[str, Verifier]:
    if given in VOTED and "answer" not in family.truth.needs:
        raise InputError(
            f"{given} replaces each task's answer, and {family.truth.name} reads none. Leave it out."
        )
    if given in BUILT_IN:
        return given, {"format": family.form, "random": RandomReward(seed)}.get(given, family.truth)
    if isinstance(given, str) and given.partition(":")[0] == "keyword":
        word = given.partition(":")[2].strip() or KeywordReward.word
        return as_name(f"keyword-{word}"), KeywordReward(word)
    if not (callable(given) or ".py:" in str(given)):
        raise InputError(
            f"There is no reward {given!r}. Use {', '.join(BUILT_IN)}, keyword:WORD, or file.py:function."
        )
    verifier = as_verifier(given)
    if (name := as_name(verifier.name)) in (*BUILT_IN, "base", "best_prompt"):
        raise InputError(f"A reward of yours is called {name}, as one of ours is. Rename it.")
    return name, verifier


def _mark(verifier: Verifier) -> str:
    return digest(identify(verifier, versions=False))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
