"""From a folder to Harbor tasks."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvr_lab.agents.config import Table
from rlvr_lab.agents.files import read_text, stray_links, task_digest
from rlvr_lab.agents.registry import fetch_tasks
from rlvr_lab.agents.task import HarborTask, Setting
from rlvr_lab.errors import InputError
from rlvr_lab.installation import shipped
from rlvr_lab.runs.digests import digest
from rlvr_lab.sandbox import Image, Limits
from rlvr_lab.tasks.load import BUILT_IN, holds_harbor_tasks, is_hub_id, is_registry_name

AGENT_SECONDS, VERIFIER_SECONDS, BUILD_SECONDS = 900, 600, 600
MEMORY_MB, STORAGE_MB, PROCESSES = 2048, 1024, 512
_OFFLINE = "no network"
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--[^\n]*canary[^\n]*-->|#[^\n]*canary[^\n]*)[ \t]*(?:\n|\Z))+", re.I)


def is_harbor_source(source: Any) -> bool:
    """Whether a `tasks` argument names Harbor tasks, or is some."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(each, HarborTask) for each in source)
    return isinstance(source, HarborTask) or holds_harbor_tasks(source)


def load_harbor_tasks(
    path: Any, *, pass_env: Collection[str] = (), reward_key: str | None = None
) -> list[HarborTask]:
    """Read one task's folder, a folder of them, the built-in `terminal`, or a name in Harbor's registry.

    Tasks in memory are passed through. `pass_env` names the variables of yours that a task may read as `${NAME}`.
    `reward_key` names the entry of reward.json that counts, in every task.
    """
    if reward_key is not None:
        if not isinstance(reward_key, str) or not reward_key:
            raise InputError(f"reward_key is {reward_key!r:.40}. Give the name of an entry in reward.json.")
        return [
            replace(task, reward_key=reward_key, digest=digest([task.digest, reward_key]))
            for task in load_harbor_tasks(path, pass_env=pass_env)
        ]
    passed = [pass_env] if isinstance(pass_env, str) else list(pass_env)
    if unset := [name for name in passed if name not in os.environ]:
        raise InputError(f"The variable {unset[0]} is not set. Export it, or leave out --pass-env.")
    if not isinstance(path, str | os.PathLike):
        return _in_memory(path)
    if not os.path.isdir(root := find_folder(path)):  # noqa: PTH112 - Path.is_dir raises on a long name.
        raise InputError(
            f"{path} is not a folder. Name a folder of Harbor tasks, or the built-in {BUILT_IN}."
        )
    try:
        folders = [root] if _is_task(root) else [each for each in sorted(root.iterdir()) if _is_task(each)]
        if not folders:
            raise InputError(f"{path} holds no task.toml, nor do the folders in it. Name a folder of tasks.")
        return [_read_task(folder, passed) for folder in folders]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None


def find_folder(source: str | os.PathLike[str]) -> Path:
    if source == BUILT_IN:
        return shipped("sandboxes") / "tasks"
    # Here the tasks are known to be Harbor's, so `org/name` is no hub id.
    if is_registry_name(source) or (is_hub_id(source) and ":" not in str(source)):
        return fetch_tasks(str(source))
    return Path(source).expanduser().resolve()


def _in_memory(given: Any) -> list[HarborTask]:
    if not is_harbor_source(given):
        raise InputError(f"The tasks are a {type(given).__name__}. Give a folder, or a list of HarborTasks.")
    tasks = [given] if isinstance(given, HarborTask) else list(given)
    if len({task.name for task in tasks}) < len(tasks):
        raise InputError(
            "Two of the tasks have the same name. Give each once, from folders with other names."
        )
    return tasks


def _is_task(folder: Path) -> bool:
    """One with an instruction and no task.toml counts, so that it is reported and not skipped."""
    found = any((folder / name).is_file() for name in ("task.toml", "instruction.md"))
    return found and not folder.name.startswith(".ipynb")


def _read_task(folder: Path, passed: Collection[str]) -> HarborTask:
    top = Table.read(folder / "task.toml")
    top.values.pop("task", None)  # Its name and authors in Harbor's registry.
    has_steps = bool(top.values.get("steps"))
    acting, verifier = top.table("agent"), top.table("verifier")
    agent_seconds = acting.number("timeout_sec", AGENT_SECONDS)
    verifier_seconds = verifier.number("timeout_sec", VERIFIER_SECONDS)

    base = _setting(top.table("environment"), folder / "environment", passed, None)
    composed = list(_compose(folder / "environment"))
    base = replace(base, network=base.network and _OFFLINE not in composed)
    mode = verifier.choice("environment_mode", "shared", "separate")
    if mode == "shared" and "environment" in verifier.values:
        raise verifier.wrong("environment_mode", mode, '"separate", or leave out [verifier.environment]')
    own_grader = mode == "separate" or "environment" in verifier.values
    grader = base
    if "environment" in verifier.values:
        grader = _setting(verifier.table("environment"), folder / "tests", passed, base)
    elif own_grader and (folder / "tests" / "Dockerfile").is_file():
        grader = replace(base, image=replace(base.image, context=folder / "tests"), files=None)
    composed += _compose(folder / "tests") if own_grader else ()

    links = list(stray_links(folder))
    found: dict[str, Any] = {
        "instruction": "" if has_steps or links else _instruction(folder / "instruction.md"),
        "agent": replace(base, network=acting.network(base.network)),
        "grader": replace(
            grader, network=verifier.network(grader.network), env={**grader.env, **verifier.env(passed)}
        ),
        "artifacts": tuple(top.artifacts()),
        "reward_key": verifier.take("reward_key", str, "the name of an entry in reward.json") or None,
        "solution_env": top.table("solution").env(passed),
        "metadata": top.take("metadata", dict, "a table", {}),
    }
    unsupported = (*top.unsupported(), *(each for each in composed if each != _OFFLINE), *links)
    if not unsupported:
        if base.image.context is None and not base.image.name:
            raise InputError(f"{folder} has no environment/Dockerfile. Add one, or name a docker_image.")
        if grader.image == base.image and not (folder / "tests" / "test.sh").is_file():
            raise InputError(f"{folder} has no tests/test.sh. Add the script that writes its reward.")
    return HarborTask(
        name=folder.name,
        path=folder,
        agent_seconds=agent_seconds,
        verifier_seconds=verifier_seconds,
        own_grader=own_grader,
        unsupported=unsupported,
        digest="" if links else task_digest(folder),
        **found,
    )


def _instruction(file: Path) -> str:
    """Without the comment that asks for the task to be kept out of training data."""
    if not (text := _CANARY.sub("", read_text(file).lstrip("\n")).strip("\n")).strip():
        raise InputError(f"{file} is empty. Write what the agent is to do.")
    return text


def _setting(table: Table, context: Path, passed: Collection[str], base: Setting | None) -> Setting:
    """A grader that names no image of its own has that of `base`."""
    name = table.take("docker_image", str, "an image's name", "")
    seconds, files = table.number("build_timeout_sec", BUILD_SECONDS), None
    if not name and (context / "Dockerfile").is_file():
        image = Image(context=context, build_seconds=seconds)
    elif name or base is None:
        image = Image(name, build_seconds=seconds)
        files = (
            context if base is None and context.is_dir() and not (context / "Dockerfile").exists() else None
        )
    else:
        image, files = base.image, base.files
    workdir = table.take("workdir", str, "a path")
    if workdir is not None and (not workdir.startswith("/") or "\0" in workdir):
        raise table.wrong("workdir", workdir, "a path that starts with /")
    memory, storage = table.megabytes("memory", MEMORY_MB), table.megabytes("storage", STORAGE_MB)
    try:
        limits = Limits(
            seconds=AGENT_SECONDS,
            cpu_seconds=10**6,  # Harbor's limits are on wall time.
            memory_mb=memory,
            disk_mb=storage,
            processes=PROCESSES,
        )
    except InputError as error:
        raise InputError(f"{table.file}: {error}") from None
    return Setting(
        image=image,
        limits=limits,
        cpus=table.number("cpus", 1, 1024),
        workdir=workdir,
        env=table.env(passed),
        network=table.network(True),
        files=files,
    )


def _compose(context: Path) -> Iterator[str]:
    """A compose file that only turns the network off is honoured. Any other is named."""
    for file in sorted(context.glob("docker-compose.y*ml")):
        import yaml

        try:
            found = yaml.safe_load(read_text(file))
            main = found["services"].pop("main") or {}
            offline = main.get("network_mode") == "none" and main.pop("network_mode")
            rest = [*found.pop("services"), *found.keys() - {"version"}]
            rest += main.keys() - {"stop_grace_period", "build"}
            rest += main.get("build", {}).keys() - {"network"}
        except (yaml.YAMLError, LookupError, TypeError, AttributeError):
            offline, rest = False, [file.name]
        if offline:
            yield _OFFLINE
        if rest:
            yield f"Docker Compose ({context.name}/{file.name})"
