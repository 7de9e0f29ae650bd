"""A sweep's config: a YAML, JSON or TOML file, or a dict."""

import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from rlvr_lab.errors import InputError, whole_number
from rlvr_lab.installation import shipped
from rlvr_lab.training.config import TrainConfig

MAX_CELLS = 10_000
_MAX_BYTES = 2**20
_TRAINING = {each.name: each.type for each in fields(TrainConfig) if each.name not in ("model", "seed")}
_PATHS = ("model", "tasks", "heldout", "verifier")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Each key may stand at the top of the config, or in one model's entry."""

    model: str
    name: str
    tasks: Any = None
    verifier: Any = None
    fields: Mapping[str, str] | None = None
    sandbox: str | None = None
    profile: str | None = None
    heldout: Any = None
    holdout: float | None = None
    limit: int | None = None
    runs: int = 2
    base_runs: int = 8
    """A reward's noise is measured between its seeds, and the untrained model's only between these."""
    votes: int = 64
    best_prompt: bool = False
    prompts: list[dict[str, Any]] | None = None
    keep_models: bool = True
    audit: bool | None = None
    """Of `verifier`, as in `evaluate`."""
    cpus: float | None = None
    gpus: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The rest, which are `train`'s."""

    def __post_init__(self) -> None:
        whole_number("runs", self.runs, 2, 1000)
        whole_number("base_runs", self.base_runs, 2, 1000)
        whole_number("votes", self.votes, 1, 1024)
        if self.limit is not None:
            whole_number("limit", self.limit, 1, 10**6)
        for name in ("cpus", "gpus", "holdout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1024):
                raise InputError(f"{name} is {value!r}. Give a number, 0 or more.")
        for name in ("best_prompt", "keep_models", "audit"):
            if not isinstance(getattr(self, name), bool | None if name == "audit" else bool):
                raise InputError(f"{name} is {getattr(self, name)!r}. Give true or false.")
        prompts = [] if self.prompts is None else self.prompts
        keys = {"system", "template", "examples"}
        if not isinstance(prompts, list) or not all(
            isinstance(p, dict) and p.keys() <= keys for p in prompts
        ):
            raise InputError("prompts is a list, and each entry has some of: system, template, examples.")
        if not isinstance(self.fields, Mapping | None):
            raise InputError(f"fields is {self.fields!r}. Write it as {{answer: solution}}.")


@dataclass(frozen=True)
class SweepConfig:
    models: list[ModelConfig]
    rewards: list[Any]
    seeds: list[int]
    own_rewards: dict[str, list[Any]]
    """Of the models that list their own."""


_OWN = [each.name for each in fields(ModelConfig) if each.name != "settings"]


def read_config(source: Any) -> SweepConfig:
    """A path in a file is taken from that file's folder, if it is there."""
    given, folder = (dict(source), None) if isinstance(source, Mapping) else _read(source)
    models, rewards, seeds = (_listed(given, key) for key in ("models", "rewards", "seeds"))
    seeds = [whole_number("A seed", seed, 0, 2**31) for seed in seeds]
    if len(set(seeds)) < len(seeds):
        raise InputError("A seed is listed twice, and would only repeat its run. List each once.")
    if len(models) * len(rewards) * len(seeds) > MAX_CELLS:
        raise InputError(f"models x rewards x seeds is past the limit of {MAX_CELLS:,}. List fewer.")
    entries = [dict(entry) if isinstance(entry, Mapping) else {"model": entry} for entry in models]
    own = [_listed(entry, "rewards") if "rewards" in entry else None for entry in entries]
    checked = [_model(given | entry, folder) for entry in entries]
    if len({each.name.casefold() for each in checked}) < len(checked):
        raise InputError("Two models have the same name. Give each a `name` of its own.")

    def placed(listed: list[Any]) -> list[Any]:
        return [_beside(reward, folder) for reward in listed]

    return SweepConfig(
        checked,
        placed(rewards),
        seeds,
        {m.name: placed(its) for m, its in zip(checked, own, strict=True) if its},
    )


def as_name(text: str) -> str:
    """One that can be a folder's."""
    return re.sub(r"[^\w.+-]+", "-", text).strip(".-")[:80]


def _read(source: Any) -> tuple[dict[str, Any], Path]:
    ours = {file.stem: file for file in (shipped("data") / "sweeps").glob("*.yaml")}
    file = Path(os.path.expanduser(str(source)))  # noqa: PTH111 - Path.expanduser can raise.
    file = ours[source] if isinstance(source, str) and source in ours and not file.is_file() else file
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(
                f"{file} is over 1 MB, which is too large for a sweep's config. Name the config."
            )
        text = file.read_text(encoding="utf-8-sig")
        given = tomllib.loads(text) if file.suffix.lower() == ".toml" else yaml.safe_load(text.expandtabs(4))
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Name a config, or one of: {', '.join(ours)}."
        ) from None
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} cannot be parsed: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(given, dict):
        raise InputError(f"{file} is not a sweep's config, which has the keys models, rewards and seeds.")
    return given, file.parent


def _listed(given: dict[str, Any], key: str) -> list[Any]:
    """Takes it out of `given`."""
    value = given.pop(key, [0] if key == "seeds" else None)
    if key == "seeds" and isinstance(value, int):
        raise InputError(f"seeds is {value}, which could be a seed or a count. List them, as in [0, 1, 2].")
    if not (
        values := list(value) if isinstance(value, list | tuple | range) else [value] * (value is not None)
    ):
        found = ", ".join(map(str, given)) or "no other key"
        raise InputError(f"The config lists no {key} (found: {found}). Add a list of them.")
    return values


def _model(given: dict[str, Any], folder: Path | None) -> ModelConfig:
    known = [*_OWN, *_TRAINING]
    if unknown := [str(key) for key in given if key not in known]:
        close = get_close_matches(unknown[0], [*known, "seeds"]) or known
        raise InputError(f"A sweep has no setting {unknown[0]!r}. Choose from: {', '.join(close)}.")
    if not isinstance(given.get("model"), str | os.PathLike):
        raise InputError(
            f"A model is {given.get('model')!r}. Give a hub id or a folder, or an entry with `model`."
        )
    given = {
        key: _beside(value, folder, bare=key == "model") if key in _PATHS else value
        for key, value in given.items()
    }
    for key, value in given.items():
        if _TRAINING.get(key) is float and isinstance(value, str):  # YAML reads 1e-5 as text.
            with suppress(ValueError):
                given[key] = float(value)
    model = os.fspath(given["model"])
    if not (name := as_name(str(given.get("name") or Path(model).name))) or name == "sweep.json":
        raise InputError(f"The model {model!r} needs a `name` that can be a folder's.")
    own: dict[str, Any] = {key: value for key, value in given.items() if key in _OWN}
    own |= {"model": model, "name": name}
    return ModelConfig(**own, settings={key: value for key, value in given.items() if key in _TRAINING})


def _beside(value: Any, folder: Path | None, *, bare: bool = False) -> Any:
    """With any `:function` or `:sheet` after it. A `bare` word may be a path too, and not one of our names."""
    if folder is None or not isinstance(value, str):
        return value
    path = value.partition(":")[0]
    is_there = (bare or re.search(r"[./]", path)) and os.path.exists(folder / path)  # noqa: PTH110 - It never raises.
    return str(folder / value) if is_there else value
