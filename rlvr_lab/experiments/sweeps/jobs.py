"""The two kinds of job. Each picks up where an earlier try stopped, and writes its summary last."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.evaluate import evaluate
from rlvr_lab.evaluation.result import add_heldout_point
from rlvr_lab.experiments.spurious import Vote, relabelled, vote
from rlvr_lab.experiments.sweep_results import BASE, BEST_PROMPT, Places, write_json
from rlvr_lab.experiments.sweeps import figures
from rlvr_lab.experiments.sweeps.plan import VOTED, Cell, Family
from rlvr_lab.runs import Run, load_run
from rlvr_lab.tasks import Task
from rlvr_lab.training.train import train

_VOTES_AT_ONCE = 4


def prepare(family: Family, out: Path, *, votes: bool) -> None:
    """Score the untrained model, and take its best prompt and its votes if they are wanted."""
    places, model, runs = Places(out, family.name), family.training.model, family.own.base_runs
    if not places.summary(BASE).exists():
        base = _evaluated(places.evaluation(BASE), family, model, family.heldout, runs=runs)
        write_json(places.summary(BASE), figures.behaviour(base, family))
    if family.own.best_prompt and not places.summary(BEST_PROMPT).exists():
        prompts = family.prompts()
        tried = [
            _evaluated(
                places.evaluation(f"development.{number}"), family, model, family.development, prompt=prompt
            )
            for number, prompt in enumerate(prompts)
        ]
        means = [each.info["summary"]["mean"] or 0.0 for each in tried]
        prompt = prompts[means.index(max(means))]
        best = _evaluated(
            places.evaluation(BEST_PROMPT), family, model, family.heldout, runs=runs, prompt=prompt
        )
        write_json(
            places.summary(BEST_PROMPT), figures.behaviour(best, family) | {"prompt": prompt, "tried": means}
        )
    if votes:
        _take_votes(family, places.votes)


def run_cell(cell: Cell, out: Path) -> None:
    family, places = cell.family, Places(out, cell.family.name)
    tasks, folder = family.tasks, places.run(cell.name)
    if cell.reward in VOTED:
        tasks = relabelled(tasks, read_votes(places.votes), only_wrong=cell.reward == "incorrect")
        if not tasks:
            wrong = " wrong" * (cell.reward == "incorrect")
            raise InputError(
                f"The untrained model's votes gave no{wrong} label, so there is nothing to train on."
            )
    if not _is_finished(folder):
        settings: dict[str, Any] = asdict(family.training) | {"seed": cell.seed}
        settings["keep_checkpoints"] = family.own.settings.get("keep_checkpoints", 0)
        train(folder, tasks=tasks, verifier=cell.verifier, heldout=[], **settings)
    # Its seed is not the base's, so that the two share no luck.
    after = _evaluated(places.evaluation(cell.name), family, str(folder), family.heldout, seed=1 + cell.seed)
    add_heldout_point(folder, places.evaluation(BASE), step=0)
    run = add_heldout_point(folder, after, step=family.training.steps)
    if not family.own.keep_models:
        shutil.rmtree(folder / "model", ignore_errors=True)
    write_json(places.summary(cell.name), figures.behaviour(after, family) | figures.training(run))


def read_votes(file: Path) -> list[Vote]:
    return [Vote(**each) for each in json.loads(file.read_bytes())] if file.exists() else []


def _take_votes(family: Family, file: Path) -> None:
    if len(votes := read_votes(file)) == len(family.tasks):
        return
    from rlvr_lab.policy.local import LocalPolicy

    config = family.training
    chat = config.trl_options.get("chat_template_kwargs")
    policy = LocalPolicy(config.model, device=config.device, chat_template_kwargs=chat)
    for start in range(len(votes), len(family.tasks), _VOTES_AT_ONCE):
        tasks = family.tasks[start : start + _VOTES_AT_ONCE]
        sampling: dict[str, Any] = {
            "max_tokens": config.max_tokens,
            "temperature": config.temperature,
            "seed": start,
        }
        groups = policy.sample([config.messages(task) for task in tasks], n=family.own.votes, **sampling)
        votes += [
            vote([c.text for c in group], task, family.truth)
            for group, task in zip(groups, tasks, strict=True)
        ]
        write_json(file, list(map(asdict, votes)))


def _evaluated(
    folder: Path,
    family: Family,
    model: str,
    tasks: Sequence[Task],
    *,
    seed: int = 0,
    runs: int | None = None,
    prompt: dict[str, Any] | None = None,
) -> Run:
    config = family.training
    if not _is_finished(folder):
        subject: Any = model
        if chat := config.trl_options.get("chat_template_kwargs"):
            from rlvr_lab.evaluation.models import weights_source
            from rlvr_lab.policy.local import LocalPolicy

            subject = LocalPolicy(weights_source(model), device=config.device, chat_template_kwargs=chat)
        sampling: dict[str, Any] = {
            "max_tokens": config.max_tokens,
            "temperature": config.temperature,
            "seed": seed,
        }
        sampling |= {
            "runs": runs or family.own.runs,
            "audit": family.own.audit,
            "device": None if chat else config.device,
            **(prompt or family.wording),
        }
        evaluate(folder, tasks=tasks, model=subject, verifier=family.truth, **sampling)
    return load_run(folder)


def _is_finished(folder: Path) -> bool:
    return (folder / "run.json").exists() and load_run(folder).status == "finished"
