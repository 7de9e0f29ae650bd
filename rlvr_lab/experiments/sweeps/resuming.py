"""What a sweep's folder already holds, and whether this config may go on in it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.origin import recipe_of
from rlvr_lab.experiments.sweeps.plan import Cell, Family
from rlvr_lab.experiments.sweeps.results import BASE, FILE, FORMAT, Places, load_sweep
from rlvr_lab.runs import load_run
from rlvr_lab.runs.conditions import changed_conditions, conditions

_ELSEWHERE = "name another output folder."


def is_finished(out: Path, cell: Cell) -> bool:
    return Places(out, cell.family.name).summary(cell.name).exists()


def key(record: dict[str, Any]) -> tuple[Any, ...]:
    return record["model"], record["reward"], record["seed"]


def merged(out: Path, cells: Sequence[Cell]) -> dict[str, Any]:
    """sweep.json with these cells in it. Earlier ones stay, no longer `listed`."""
    if (out / FILE).exists():
        info = load_sweep(out).info
    elif out.is_file() or any(not file.name.startswith(".") for file in out.glob("*")):
        raise InputError(f"{out} is not empty, and holds no sweep. Empty it, or {_ELSEWHERE}")
    else:
        info = {"format": FORMAT, "models": {}, "cells": []}
    for family in {cell.family.name: cell.family for cell in cells}.values():
        new = family.record()
        if family.tasks and (Places(out, family.name).evaluation(BASE) / "run.json").exists():
            _check_model(out, family, info["models"].get(family.name, {}), new)
            if not all(is_finished(out, cell) for cell in cells if cell.family is family):
                _check_grading(out, family)
        info["models"][family.name] = new

    marks = {}
    for old in info["cells"]:
        places, name = Places(out, old["model"]), f"{old['reward']}-{old['seed']}"
        if (places.run(name) / "run.json").exists() or places.summary(name).exists():
            marks[old["model"], old["reward"]] = old["verifier"]
    kept = {key(old): old | {"listed": False} for old in info["cells"]}
    for new in map(Cell.record, cells):
        # Each seed has its own coin.
        if new["reward"] != "random" and marks.get(key(new)[:2], new["verifier"]) != new["verifier"]:
            raise InputError(
                f"The reward {new['reward']} has changed since {out} began. Rename it, or {_ELSEWHERE}"
            )
        kept[key(new)] = new
    return info | {"cells": list(kept.values())}


def _check_model(out: Path, family: Family, old: dict[str, Any], new: dict[str, Any]) -> None:
    if changed := [name for name in old if old[name] != new.get(name)]:
        raise InputError(
            f"{out} holds {family.name} with other settings ({', '.join(changed)}). Repeat those, give this one "
            f"another name, or {_ELSEWHERE}"
        )


def _check_grading(out: Path, family: Family) -> None:
    """After an upgrade, new cells could be trained for hours, and then not be compared with the base."""
    config, base = family.training, load_run(Places(out, family.name).evaluation(BASE))
    sampling: dict[str, Any] = {"temperature": config.temperature, "max_tokens": config.max_tokens}
    now = conditions(family.heldout, family.truth, chat_template_kwargs=None, **sampling, **family.wording)
    is_rescorable = "settings" in recipe_of(attested := base.info["attestation"])
    changed = changed_conditions(
        attested["conditions"], json.loads(json.dumps(now)), versions=not is_rescorable
    )
    if bearing := [changed[name] for name in ("verifier", "sandbox", "libraries") if name in changed]:
        raise InputError(
            f"Grading has changed since {out} began ({'; '.join(bearing)}), so new cells could not be compared "
            f"with the old. Go back to that, or {_ELSEWHERE}"
        )
