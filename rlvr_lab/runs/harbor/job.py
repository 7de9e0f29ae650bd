"""One agent's trials in a job, as the rows and the run.json that an evaluation of ours would have."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.runs.digests import digest
from rlvr_lab.runs.folder import FORMAT, Run
from rlvr_lab.runs.harbor import files
from rlvr_lab.runs.harbor.conditions import agent_digest, endpoint_of, job_conditions
from rlvr_lab.runs.harbor.scoring import STOPS, Json, exceptions_of, score_trial, steps_of
from rlvr_lab.verifiers import Score

_PHASES = {
    "startup": ("environment_setup", "agent_setup"),
    "agent": ("agent_execution",),
    "grading": ("verifier",),
}
_WITHOUT_MODEL = ("oracle", "nop")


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
            row | unknown | (files.read_dialogue(self.path / row["trajectory"]) if row["trajectory"] else {})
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


def load_job(folder: Path, chosen: str | None, reward_key: str | None) -> HarborJob:
    job = files.read_job(folder)
    everyone = [_read_trial(file, reward_key) for file in sorted(folder.glob(f"*/{files.RESULT}"))]
    everyone.sort(key=lambda trial: trial.started)
    unfit = _unfit(folder, job, len(everyone))
    if not everyone:
        raise InputError(f"{folder}: {unfit or 'The job has no trials. Run it on some tasks.'}")
    trials = _choose(folder, _without_unsolvable(everyone), chosen)

    names = Counter(name for name, _ in {trial.task for trial in trials})  # Two data sets may share a name.
    runs, rows = Counter[str](), []
    walls, at_once = _overlap(trials)
    for trial, wall in zip(trials, walls, strict=True):
        name, checksum = trial.task
        task = name if names[name] == 1 else f"{name}@{checksum[:8]}"
        rows.append(
            {"run": runs[task], "id": task, **trial.score.to_dict(), **trial.row, "checksum": checksum}
        )
        rows[-1]["wall_seconds"] = wall
        runs[task] += 1
    rows.sort(key=lambda row: (row["id"], row["run"]))

    first, harbor = trials[0], files.harbor_version(folder)
    results = [trial.result for trial in trials]
    conditions = job_conditions(results, {row["id"]: row["checksum"] for row in rows}, harbor)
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
            "endpoint": endpoint_of(first.result["config"]["agent"]),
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
    walls, running, most = [], list[float](), 1
    for trial in trials:
        seconds = trial.row["sandbox_seconds"]
        start = datetime.fromisoformat(trial.started).timestamp() if seconds else 0.0
        running = [end for end in running if end > start]
        walls.append(max(0.0, start + seconds - max(running, default=start)))
        running += [start + seconds] * bool(seconds)
        most = max(most, len(running))
    return walls, most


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
    with files.reading(file):
        result = files.read_result(file)
        agent, steps = result["config"]["agent"], steps_of(result)
        raised = [each["exception_type"] for each in exceptions_of(result)]
        stop = next((STOPS[name] for name in raised if name in STOPS), "done")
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
            "trajectory": f"{file.parent.name}/{files.TRAJECTORY}"
            if files.has_trajectory(file.parent)
            else None,
            "trial": file.parent.name,
            "trial_id": str(result["id"]),
            "exception": next(iter(raised), None),
        }
        return _Trial(
            result,
            (str(result["task_name"]), str(result["task_checksum"])),
            str(result["agent_info"]["name"]),
            agent.get("model_name") and str(agent["model_name"]),
            agent_digest(agent),
            str(result.get("started_at")),
            score_trial(result, reward_key),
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
