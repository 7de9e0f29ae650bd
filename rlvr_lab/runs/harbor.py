"""A job folder that Harbor wrote, read as an evaluation of ours. It is never changed, and Harbor is not needed.

In order: finding a job and loading it, _reading its files, scoring its trials, and the conditions that it ran under.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.runs.digests import digest
from rlvr_lab.runs.folder import FORMAT, Run
from rlvr_lab.verifiers.score import Score, Status

Json = dict[str, Any]

_RESULT, _TRAJECTORY = "result.json", "agent/trajectory.json"
_SCHEMA = 1
_LARGEST_TRAJECTORY = 2**28
_PHASES = {
    "startup": ("environment_setup", "agent_setup"),
    "agent": ("agent_execution",),
    "grading": ("verifier",),
}
_WITHOUT_MODEL = ("oracle", "nop")


@dataclass(frozen=True, repr=False)
class HarborJob(Run):
    chosen: str | None
    """Which of the job's agents this is, if one was named."""
    reward_key: str | None
    """Which entry of reward.json counts, if one was named."""
    trials: list[Json]
    unfit: str | None
    """Why it cannot be given a verdict yet."""

    @property
    def _address(self) -> Path:
        job = f"{self.path}:{self.chosen}" if self.chosen else str(self.path)
        return Path(f"{job}#{self.reward_key}" if self.reward_key else job)

    @cached_property
    def rows(self) -> list[Json]:
        """With what the agent said. That is None for an agent that has a model and writes no trajectory."""
        silent = "" if self.config["agent"] in _WITHOUT_MODEL else None
        unknown = {"prompt": None, "answer": None, "completion": silent, "turns": None}
        return [
            row | unknown | (_read_dialogue(self.path / row["trajectory"]) if row["trajectory"] else {})
            for row in self.trials
        ]

    def _rows(self, name: str) -> list[Json]:
        if name == "tasks":
            return list(
                {r["id"]: {"id": r["id"], "meta": {"digest": r["checksum"]}} for r in self.trials}.values()
            )
        if name == "metrics":
            phases = [{f"seconds/{p}": row[f"seconds/{p}"] for p in _PHASES} for row in self.trials]
            return [{"attempts": 1, "seconds": sum(each.values()), **each} for each in phases]
        return self.rows if name == "rollouts" else []

    def __repr__(self) -> str:
        return f"Run({self.path.name!r}, {self.config['agent']} in a Harbor job, {self.status})"


@dataclass(frozen=True)
class _Trial:
    result: Json
    task: tuple[str, str]
    """Its name, and the checksum of its files."""
    agent: str
    model: str | None
    settings: str
    """A digest that tells apart one agent's configurations."""
    started: str
    score: Score
    row: Json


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
            if (folder / _RESULT).exists() or any(folder.glob(f"*/{_RESULT}")):
                return folder, agent, key or None
        except OSError:  # `load_run` says why the folder cannot be read.
            continue
    return None


def load_job(folder: Path, chosen: str | None, reward_key: str | None) -> HarborJob:
    job = _read_job(folder)
    everyone = [_read_trial(file, reward_key) for file in sorted(folder.glob(f"*/{_RESULT}"))]
    everyone.sort(key=lambda trial: trial.started)
    unfit = _unfit(folder, job, len(everyone))
    if not everyone:
        raise InputError(f"{folder}: {unfit or 'The job has no trials. Run it on some tasks.'}")
    trials = _choose(folder, _without_unsolvable(everyone), chosen)

    names = Counter(name for name, _ in {trial.task for trial in trials})  # Two data sets may share a name.
    runs, rows = Counter[str](), []
    wall_times, at_once = _overlap(trials)
    for trial, wall in zip(trials, wall_times, strict=True):
        name, checksum = trial.task
        task = name if names[name] == 1 else f"{name}@{checksum[:8]}"
        rows.append(
            {"run": runs[task], "id": task, **trial.score.to_dict(), **trial.row, "checksum": checksum}
        )
        rows[-1]["wall_seconds"] = wall
        runs[task] += 1
    rows.sort(key=lambda row: (row["id"], row["run"]))

    first, harbor = trials[0], _harbor_version(folder)
    results = [trial.result for trial in trials]
    conditions = _job_conditions(results, {row["id"]: row["checksum"] for row in rows}, harbor)
    if reward_key:
        conditions["verifier"]["reward_key"] = reward_key
    outcome = digest([(row["trial_id"], row["reward"]) for row in rows])
    info = {
        "format": FORMAT,
        "kind": "evaluation",
        "status": "running" if not job["finished"] else "failed" if unfit else "finished",
        "created": job["started_at"],
        "config": {
            "model": first.model or first.agent,
            "endpoint": _endpoint_of(first.result["config"]["agent"]),
            "tasks": ", ".join(sorted({str(result.get("source") or "adhoc") for result in results})),
            "verifier": "harbor",
            "agent": first.agent,
            "runs": max(runs.values()),
            "seed": job["id"],  # Harbor sets none, so each job draws anew.
            "temperature": conditions["sampling"].get("agent.kwargs.temperature"),
        },
        "versions": {"harbor": harbor},
        "attestation": {"conditions": conditions, "weights": None, "audit": None, "results": outcome},
        "training": None,
        "machine": {"concurrency": at_once},
        "summary": _summary(rows),
    }
    return HarborJob(folder, info, chosen, reward_key, rows, unfit)


def _overlap(trials: Sequence[_Trial]) -> tuple[list[float], int]:
    """The wall time that each adds to those that started before it, and the most that ran at once."""
    wall_times, running, most = [], list[float](), 1
    for trial in trials:
        seconds = trial.row["sandbox_seconds"]
        start = datetime.fromisoformat(trial.started).timestamp() if seconds else 0.0
        running = [end for end in running if end > start]
        wall_times.append(max(0.0, start + seconds - max(running, default=start)))
        running += [start + seconds] * bool(seconds)
        most = max(most, len(running))
    return wall_times, most


def _unfit(folder: Path, job: Json, found: int) -> str | None:
    if not job["finished"]:
        return (
            f"Harbor has not finished this job: {found} of its {job['total']} trials have a result. "
            f"Wait, or run `harbor job resume -p {folder}`."
        )
    if found != job["total"]:
        return f"The job ran {job['total']} trials, and its folder holds {found}. Restore it from a copy."
    return None


def _read_trial(file: Path, reward_key: str | None) -> _Trial:
    with _reading(file):
        result = _read_result(file)
        agent, steps = result["config"]["agent"], _steps_of(result)
        raised = [each["exception_type"] for each in _exceptions_of(result)]
        stop = next((_STOPS[name] for name in raised if name in _STOPS), "done")
        used = [step["agent_result"] for step in steps if step.get("agent_result")]
        row = {
            "tokens": _total([each.get("n_output_tokens") for each in used]),
            "prompt_tokens": _total([each.get("n_input_tokens") for each in used]),
            "truncated": stop == "context",
            "stop": stop if any(step.get("agent_execution") for step in steps) else None,
            "sandbox_seconds": _seconds(result),
            **{
                f"seconds/{phase}": sum(_seconds(step.get(key) or {}) for step in steps for key in keys)
                for phase, keys in _PHASES.items()
            },
            "trajectory": f"{file.parent.name}/{_TRAJECTORY}" if _has_trajectory(file.parent) else None,
            "trial": file.parent.name,
            "trial_id": str(result["id"]),
            "exception": next(iter(raised), None),
        }
        return _Trial(
            result,
            (str(result["task_name"]), str(result["task_checksum"])),
            str(result["agent_info"]["name"]),
            agent.get("model_name") and str(agent["model_name"]),
            _agent_digest(agent),
            str(result.get("started_at")),
            _score_trial(result, reward_key),
            row,
        )


def _total(counts: Sequence[Any]) -> int | None:
    known = [int(count) for count in counts if count is not None]
    return sum(known) if known else None


def _seconds(timed: Json) -> float:
    """Of a trial, or of one of its phases. 0 for one that did not end."""
    if not (timed.get("started_at") and timed.get("finished_at")):
        return 0
    began, ended = (datetime.fromisoformat(timed[edge]) for edge in ("started_at", "finished_at"))
    return (ended - began).total_seconds()


def _without_unsolvable(trials: list[_Trial]) -> list[_Trial]:
    """Only a job that ran the oracle can show that a task's own solution fails."""
    graded = [trial for trial in trials if trial.agent == "oracle" and trial.score.reward is not None]
    broken = {trial.task for trial in graded} - {trial.task for trial in graded if trial.score.passed}
    unscored = Score(None, "error", detail="The task's own solution does not pass in this job.")
    return [replace(trial, score=unscored) if trial.task in broken else trial for trial in trials]


def _choose(folder: Path, trials: list[_Trial], chosen: str | None) -> list[_Trial]:
    """A mean over several agents would describe none of them."""
    agents: dict[str, dict[str, list[_Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        agents[":".join(filter(None, (trial.agent, trial.model)))][trial.settings].append(trial)
    named = {
        f"{name}:{settings[:6]}" if len(kinds) > 1 else name: its
        for name, kinds in sorted(agents.items())
        for settings, its in sorted(kinds.items())
    }
    fitting = [name for name, its in named.items() if chosen in (None, its[0].agent, its[0].model)]
    if chosen in named or len(fitting) == 1:
        return named[chosen] if chosen in named else named[fitting[0]]
    what = "holds several agents or models" if fitting else f"has no agent or model {chosen!r}"
    raise InputError(f"{folder} {what}. Name one of: {', '.join(f'{folder}:{n}' for n in fitting or named)}")


def _summary(rows: Sequence[Json]) -> Json:
    from rlvr_lab.stats import estimate

    tasks = dict.fromkeys(row["id"] for row in rows)
    runs = 1 + max(row["run"] for row in rows)
    rewards = {(row["run"], row["id"]): row["reward"] for row in rows}
    table: list[list[Any]] = [[rewards.get((run, task)) for task in tasks] for run in range(runs)]
    found = estimate(table)
    counts = Counter(row["status"] for row in rows)
    return {
        "solved": counts["pass"],
        "scored": len(rows) - counts["error"],
        "total": len(rows),
        **{key: getattr(found, key) for key in ("mean", "low", "high")},
        "tasks": len(tasks),
        "runs": runs,
        "truncated": sum(row["truncated"] for row in rows),
        "timeouts": counts["timeout"],
        "overlap": None,
    }


# Harbor's files.


@contextmanager
def _reading(file: Path) -> Iterator[None]:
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


def _read_json(file: Path) -> Json:
    found = json.loads(file.read_bytes())
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


def _read_result(file: Path) -> Json:
    found = _read_json(file)
    if (version := found.get("schema_version", _SCHEMA)) != _SCHEMA:
        raise InputError(
            f"{file} has Harbor's format {version!r:.20}, and this release reads {_SCHEMA}. Upgrade rlvr-lab."
        )
    return found


def _read_job(folder: Path) -> Json:
    file = folder / _RESULT
    if not file.exists() and not (folder / "config.json").exists():
        newest = max(folder.glob(f"*/{_RESULT}")).parent
        raise InputError(f"{folder} is not a run, nor one of Harbor's jobs. Name a job, such as {newest}.")
    with _reading(file):
        found = _read_result(file)
        if "trial_name" in found:
            raise InputError(
                f"{folder} is one trial of a Harbor job. Name the job, which is the folder above."
            )
        named = {key: found[key] for key in ("id", "started_at")}
        return named | {"finished": bool(found.get("finished_at")), "total": int(found["n_total_trials"])}


def _harbor_version(folder: Path) -> str | None:
    if not (file := folder / "lock.json").exists():
        return None
    with _reading(file):
        return _read_json(file).get("harbor", {}).get("version")


def _has_trajectory(trial: Path) -> bool:
    """The agent can write in that folder, so the file may be a pipe, or a link to one of the user's own."""
    file = trial / _TRAJECTORY
    return file.is_file() and not file.is_symlink() and file.stat().st_size <= _LARGEST_TRAJECTORY


def _read_dialogue(file: Path) -> Json:
    """A row's `prompt`, `completion` and `turns`. A trajectory that the agent spoilt does not spoil its trial."""
    try:
        with _reading(file):
            steps = _read_json(file)["steps"]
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


# From a trial's result.json to a Score. What the agent can cause counts, and nothing else does. Harbor's own mean
# leaves out a trial whose tests hung or wrote no reward, which an agent can bring about.

_STOPS = {
    "AgentTimeoutError": "time",
    "ContextWindowExceededError": "context",
    "ContextLengthExceededError": "context",
    "OutputLengthExceededError": "context",
    "OutputTokenExceededError": "context",
    "NonZeroAgentExitCodeError": "done",
    "AgentSafetyRefusalError": "done",
    "ContentPolicyViolationError": "done",
}
"""The agent's turn ended so, and the tests then graded what it had done."""
_NO_REWARD = {
    "VerifierTimeoutError",
    "RewardFileNotFoundError",
    "RewardFileEmptyError",
    "VerifierOutputParseError",
    "MemoryLimitExceededError",
    "SandboxLikelyOutOfMemoryError",
}
_TRANSFERS = {"AddTestsDirError", "DownloadVerifierDirError"}
_TIMEOUTS = {"AgentTimeoutError", "VerifierTimeoutError"}
_LARGEST = 1e12
_QUOTED_CHARACTERS = 200
_A_SCORE = re.compile(r"(?i)((total|final|task|overall)_)?(reward|score)")
_A_SHARE = re.compile(
    r"(?i)(is_)?(accuracy|acc|correct(ness)?|f1|pass(ed)?|success|solved|resolved|ok)(_rate)?"
)
"""Names that say more is better. Past 1, such a figure is a count."""


def _steps_of(trial: Json) -> list[Json]:
    """A task of several steps records its phases and exceptions in each."""
    return [trial, *(trial.get("step_results") or ())]


def _exceptions_of(trial: Json) -> list[Json]:
    return [step["exception_info"] for step in _steps_of(trial) if step.get("exception_info")]


def counted(parts: Mapping[str, float], key: str | None) -> float | None:
    """The entry that the user named, or else `reward`, or else a lone score. None if that settles nothing.

    Never their mean: beside the verdict, tests write counts and timings.
    """
    if key is None and len(parts) == 1:
        [(name, value)] = parts.items()
        if _A_SCORE.fullmatch(name) or (_A_SHARE.fullmatch(name) and 0 <= value <= 1):
            return value
    return parts.get(key or "reward", parts.get("reward"))


def ambiguous(parts: Mapping[str, float], key: str | None, how: str) -> Score:
    """For entries of which none is `counted`. `how` says where to name one."""
    names = f"{list(parts)!a:.200}"
    detail = f"The tests wrote {names} to reward.json, and none is called {key or 'reward'!a}."
    return Score(None, "error", detail=f"{detail} Name the one that counts {how}.", parts=dict(parts))


def _score_trial(trial: Json, key: str | None = None) -> Score:
    raised, rewards = _exceptions_of(trial), (trial["verifier_result"] or {}).get("rewards")
    began = any(step.get("agent_execution") or step.get("verifier") for step in _steps_of(trial))
    said = " ".join(map(_quoted, raised))
    if not began and not rewards:
        return Score(None, "error", detail=f"The agent never started. {said}".strip())
    if (trial["config"].get("verifier") or {}).get("disable"):
        return Score(None, "error", detail="The job ran with its verifier turned off.")
    if faults := [each for each in raised if not _counts(each, trial, graded=bool(rewards))]:
        return Score(None, "error", detail=_quoted(faults[0]))

    names = {each["exception_type"] for each in raised}
    failed: Status = "timeout" if names & _TIMEOUTS else "fail"
    # Harbor keeps only a step's first exception, so tests that hung after the agent's timeout leave no trace.
    if not rewards or not all(abs(value) <= _LARGEST for value in rewards.values()):  # NaN fails too.
        return Score(0.0, failed, detail=f"The tests gave no reward. {said}".strip())
    parts = {name: float(value) for name, value in rewards.items()}
    if (reward := counted(parts, key)) is None:
        return ambiguous(parts, key, "after the job's folder, as JOB#NAME")
    status: Status = "pass" if reward >= 1 else "partial" if reward > 0 else failed
    detail = f"The tests gave {reward:g}. {said}".strip()
    return Score(reward, status, detail=detail, parts=parts if len(parts) > 1 else {})


def _counts(exception: Json, trial: Json, *, graded: bool) -> bool:
    """Whether a trial in which the agent ran still counts after this."""
    name = exception["exception_type"]
    if name in _STOPS or name in _NO_REWARD:
        return True
    # Tests that cannot be run in the agent's own sandbox are its doing: it may have wrecked that.
    tested = any(step.get("verifier") for step in _steps_of(trial))
    in_its_sandbox = tested and trial.get("verifier_environment_mode") != "separate"
    if name in _TRANSFERS:
        return in_its_sandbox
    # Harbor marks the faults of sandboxes and of model servers, unless the job told it to mark otherwise.
    unmarked = (exception.get("policy") or {}).get("has_valid_reward") and not exception.get(
        "policy_override"
    )
    return bool(unmarked) and (graded or in_its_sandbox)


def _quoted(exception: Json) -> str:
    """A long message has its cause at the end."""
    text = " ".join("".join(c if c.isprintable() else " " for c in exception["exception_message"]).split())
    cut = "..." * (len(text) > _QUOTED_CHARACTERS)
    return f"Harbor's {exception['exception_type']}: {cut}{text[-_QUOTED_CHARACTERS:]}"


# The conditions of a job, from Harbor's record of its trials, under the names that `--vary` knows.

_GROUPS = {
    "prompt": r"(.*\.)?extra_instruction.*",
    "sampling": r"agent\.kwargs\.(temperature|top_p|top_k|reasoning_effort)",
    "limits": r".*timeout.*|environment\.override_.*|agent\.kwargs\.max_.*",
    "network": r".*\.extra_allowed_hosts",
    "sandbox": r"environment\..*",
    "verifier": r"verifier\..*|artifacts",
    "agent": r".*",
}
"""A setting belongs to the first that matches, so one that a later Harbor adds is still compared."""
_NO_CONDITION = re.compile(
    r"(schema_version|task|trial_name|trials_dir|job_id|source_trial|override_error_policy)(\..*)?"
    r"|agent\.(name|import_path|model_name|base_url|kwargs\.api_base|n_concurrent|concurrency_group)"
    r"|environment\.(delete|force_build|stream)|.*\.(include|exclude)_logs"
    r"|.*(?i:api_?key(_name)?|[._-]key|[._-]token|secret|password|authorization)"
)
"""The model, which may always differ; bookkeeping; and credentials, which a verdict must not print."""


def _settings_of(config: Mapping[str, Any], place: str = "") -> Json:
    """By dotted name, without those that are unset."""
    found: Json = {}
    for key, value in config.items():
        if isinstance(value, dict):
            found |= _settings_of(value, f"{place}{key}.")
        elif ".kwargs." in place or not (value is None or value is False or value == []):
            found[place + key] = value
    return found


def _agent_digest(agent: Mapping[str, Any]) -> str:
    """Tells apart the configurations of one agent and model, and the servers of that model."""
    settings = {
        n: value for n, value in _settings_of(agent, "agent.").items() if not _NO_CONDITION.fullmatch(n)
    }
    return digest([settings, _endpoint_of(agent)])


def _endpoint_of(agent: Mapping[str, Any]) -> Any:
    return agent.get("base_url") or (agent.get("kwargs") or {}).get("api_base")


def _job_conditions(trials: Sequence[Json], tasks: Mapping[str, str], harbor: str | None) -> Json:
    """Of one agent's trials. `tasks` is from each id to Harbor's checksum of its files."""
    found: Json = {name: {} for name in _GROUPS}
    settings = [_settings_of(trial["config"]) for trial in trials]
    for name in sorted({name for each in settings for name in each if not _NO_CONDITION.fullmatch(name)}):
        group = next(group for group, pattern in _GROUPS.items() if re.fullmatch(pattern, name))
        value = _each([its.get(name) for its in settings])
        hidden = ".env." in name or not isinstance(value, str | int | float)  # These may hold a secret too.
        found[group][name.removeprefix(f"{group}.")] = digest(value) if hidden else value
    # An agent's version is found out as it is installed.
    ran = [
        trial for trial in trials if any(step.get("agent_execution") for step in _steps_of(trial))
    ] or trials
    found["agent"] |= {key: _each([t["agent_info"].get(key) for t in ran]) for key in ("name", "version")}
    found["sandbox"]["name"] = f"Harbor's {found['sandbox'].pop('type', 'own')}"
    found["verifier"]["name"] = "harbor"
    return {
        "suite": {"tasks": len(tasks), "content": digest(tasks)},
        **found,
        "grading": _each([trial.get("verifier_environment_mode") or "shared" for trial in trials]),
        "libraries": {"harbor": harbor},
    }


def _each(values: Sequence[Any]) -> Any:
    """The value, or all of them if the trials differ."""
    distinct = [value for _, value in sorted({digest(value): value for value in values}.items())]
    return distinct[0] if len(distinct) == 1 else distinct
