"""Finding a job's files, and reading them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvr_lab.errors import InputError
from rlvr_lab.runs.harbor.scoring import Json

RESULT, TRAJECTORY = "result.json", "agent/trajectory.json"
_SCHEMA = 1
_LARGEST_TRAJECTORY = 2**28


def find_job(address: Path) -> tuple[Path, str | None, str | None] | None:
    """A folder with Harbor's results in it, and the agent and reward named after it, as in `jobs/x:oracle#passed`."""

    def cuts(text: str, sign: str) -> list[tuple[str, str | None]]:
        return [(text, None), *((text[:at], text[at + 1 :]) for at, mark in enumerate(text) if mark == sign)]

    readings = [
        (Path(name), agent, key) for job, key in cuts(str(address), "#") for name, agent in cuts(job, ":")
    ]
    # A name may hold either sign, but an agent's is far less likely to hold a # than to be followed by one.
    for folder, agent, key in sorted(readings, key=lambda each: "#" in (each[1] or "")):
        try:
            if (folder / "run.json").exists():
                return None
            if (folder / RESULT).exists() or any(folder.glob(f"*/{RESULT}")):
                return folder, agent, key or None
        except OSError:  # `load_run` says why the folder cannot be read.
            continue
    return None


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever goes wrong inside is that file's fault."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Restore it from a copy.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{file} is damaged, or was not written by Harbor ({why}). Restore it from a copy."
        ) from None


def read_json(file: Path) -> Json:
    found = json.loads(file.read_bytes())
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


def read_result(file: Path) -> Json:
    found = read_json(file)
    if (version := found.get("schema_version", _SCHEMA)) != _SCHEMA:
        raise InputError(
            f"{file} has Harbor's format {version!r:.20}, and this release reads {_SCHEMA}. Upgrade rlvr-lab."
        )
    return found


def read_job(folder: Path) -> Json:
    file = folder / RESULT
    if not file.exists() and not (folder / "config.json").exists():
        newest = max(folder.glob(f"*/{RESULT}")).parent
        raise InputError(f"{folder} is not a run, nor one of Harbor's jobs. Name a job, such as {newest}.")
    with reading(file):
        found = read_result(file)
        if "trial_name" in found:
            raise InputError(
                f"{folder} is one trial of a Harbor job. Name the job, which is the folder above."
            )
        named = {key: found[key] for key in ("id", "started_at")}
        return named | {"finished": bool(found.get("finished_at")), "total": int(found["n_total_trials"])}


def harbor_version(folder: Path) -> str | None:
    if not (file := folder / "lock.json").exists():
        return None
    with reading(file):
        return read_json(file).get("harbor", {}).get("version")


def has_trajectory(trial: Path) -> bool:
    """The agent can write in that folder, so the file may be a pipe, or a link to one of the user's own."""
    file = trial / TRAJECTORY
    return file.is_file() and not file.is_symlink() and file.stat().st_size <= _LARGEST_TRAJECTORY


def read_dialogue(file: Path) -> Json:
    """A row's `prompt`, `completion` and `turns`. A trajectory that the agent spoilt does not spoil its trial."""
    try:
        with reading(file):
            steps = read_json(file)["steps"]
            turns = [step for step in steps if step["source"] == "agent"]
            said = (
                part if isinstance(part, str) else json.dumps(part)
                for turn in turns
                for part in (turn["message"], *(call["arguments"] for call in turn.get("tool_calls") or ()))
            )
            prompt = next((step["message"] for step in steps if step["source"] == "user"), None)
            return {"prompt": prompt, "completion": "\n\n".join(said), "turns": len(turns)}
    except InputError:
        return {}
