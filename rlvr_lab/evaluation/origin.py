"""Where a model came from: the training run that made it, if that can be found."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.inheritance import Recipe, recipe_of
from rlvr_lab.evaluation.leaks import mark
from rlvr_lab.runs import Run, load_run
from rlvr_lab.runs.digests import digest
from rlvr_lab.runs.folder import read_rows
from rlvr_lab.tasks import Task

CARD = "rlvr_lab.json"


@dataclass(frozen=True)
class Origin:
    run: str
    """Tells this training run from others, wherever its folder is moved."""
    step: int
    seed: int
    base_model: str
    prompt: dict[str, Any]
    chat_template_kwargs: dict[str, Any]
    marks: list[str]
    """Digests of the training questions, which can be published with the weights when the questions cannot."""
    tasks: tuple[Task, ...] = ()
    verifier: Recipe | None = None
    max_tokens: int | None = None
    """This and `verifier` are None in the cards of the first release."""

    def __post_init__(self) -> None:
        if self.verifier is not None and not isinstance(self.verifier["name"], str):
            raise TypeError("The verifier has no name.")

    @property
    def is_agent(self) -> bool:
        """Whether it was trained on agent tasks."""
        return self.verifier is not None and self.verifier["name"] == "harbor"


def run_id(run: Run) -> str:
    attestation, config = run.info["attestation"], run.config
    made = [run.info["created"], attestation["tasks"], attestation["verifier"]]
    return digest([*made, config["model"], config["seed"], config["learning_rate"]])[:16]


def card(run: Run, tasks: Iterable[Task]) -> dict[str, Any]:
    """What a trained model's folder holds, as CARD, so that it can be evaluated after being copied elsewhere."""
    config = run.config
    return {
        "run": run_id(run),
        "step": config["steps"],
        "seed": config["seed"],
        "base_model": config["model"],
        "prompt": {name: config[name] for name in ("system", "template", "examples")},
        "chat_template_kwargs": config["trl_options"].get("chat_template_kwargs") or {},
        "verifier": recipe_of(run.info["attestation"]),
        "max_tokens": config["max_tokens"],
        "marks": sorted({mark(task) for task in tasks}),
    }


def find_origin(model: str) -> Origin | None:
    """`model` is a training run's folder, its model/ or one of its checkpoints, or a copy of model/."""
    folder = Path(model).expanduser().resolve()
    if not model or not folder.is_dir():
        return None
    is_checkpoint = folder.parent.name == "checkpoints" and folder.name.removeprefix("checkpoint-").isdigit()
    home = folder.parent.parent if is_checkpoint else folder.parent if folder.name == "model" else folder
    if (home / "run.json").is_file() and (home / "tasks.jsonl").is_file():
        run = load_run(home)
        if run.info["kind"] == "train":
            tasks = tuple(Task(row["id"], row["prompt"]) for row, _ in read_rows(home / "tasks.jsonl"))
            found = card(run, ())
            if is_checkpoint:
                updates = int(folder.name.removeprefix("checkpoint-"))
                found["step"] = updates // (run.config["updates_per_batch"] * run.config["passes"])
            return Origin(**found, tasks=tasks)
    file = next((f for f in (folder / CARD, folder / "model" / CARD) if f.is_file()), None)
    if file is None:
        return None
    try:
        found = json.loads(file.read_bytes())
        return Origin(
            **{name: found[name] for name in Origin.__annotations__.keys() - {"tasks"} if name in found}
        )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged. Restore it, or delete it to go without its record.") from None


def lineage(model: str) -> list[Origin]:
    """The run that made a model, then the run that made its base, and so on."""
    found: dict[str, Origin] = {}
    while (origin := find_origin(model)) and origin.run not in found:
        found[origin.run], model = origin, origin.base_model
    return list(found.values())
