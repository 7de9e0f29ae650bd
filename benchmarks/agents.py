"""Trials a second on our agent tasks: `rlvr-lab eval` on `local` and on `docker`, beside real Harbor, in one run.

Each side runs `oracle` and `nop` on the same tasks at the same concurrency, and is timed as whole commands, start-up
included. Each grades in its default way, so ours starts a second sandbox for the tests, and also tries each solution
before nop's trials, which is timed and not counted. The audit is off, as Harbor has none. An untimed pass comes
first, which builds the images. Harbor's containers have no network, and no grace period when they are stopped.

Needs RLVR_HARBOR and DOCKER_HOST (see .ci/harbor and .ci/docker). Exits 1 if a reward differs or a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rlvr_lab import InputError, load_harbor_tasks, load_run
from tests.harbor.peer import check_engine, offline_copy, rewards_in, run_job

AGENTS = {"oracle": 1, "nop": 0}
TARGETS = {"local": 5, "docker": 1}

Rewards = dict[str, list[tuple[str, float | None]]]


def ours(folder: Path, sandbox: str, agent: str, name: str, runs: int, concurrency: int) -> Path:
    out = folder / f"{name}-{sandbox}-{agent}"
    flags = {"tasks": folder / "tasks", "out": out, "agent": agent, "sandbox": sandbox, "runs": runs}
    command = [sys.executable, "-m", "rlvr_lab.cli", "eval", "--no-audit", f"--concurrency={concurrency}"]
    done = subprocess.run(
        [*command, *(f"--{k}={v}" for k, v in flags.items())], capture_output=True, text=True
    )
    if done.returncode:
        raise InputError(done.stderr.strip())
    return out


def time_ours(folder: Path, sandbox: str, runs: int, concurrency: int) -> tuple[float, Rewards]:
    ours(folder, sandbox, "oracle", "warm", 1, concurrency)
    start = time.perf_counter()
    outs = {agent: ours(folder, sandbox, agent, "timed", runs, concurrency) for agent in AGENTS}
    seconds = time.perf_counter() - start
    tables = {agent: load_run(out).rollouts for agent, out in outs.items()}
    return seconds, {agent: list(zip(rows.id, rows.reward, strict=True)) for agent, rows in tables.items()}


def time_harbor(folder: Path, first: str, runs: int, concurrency: int) -> tuple[float, Rewards]:
    """After ours on docker, whose layers the engine then has."""
    run_job(folder, "warm", tasks=[{"path": f"tasks/{first}"}], agents=[{"name": "oracle"}])
    config = {"datasets": [{"path": "tasks"}], "agents": [{"name": agent} for agent in AGENTS]}
    start = time.perf_counter()
    job = run_job(folder, "timed", n_attempts=runs, n_concurrent_trials=concurrency, **config)
    return time.perf_counter() - start, {agent: rewards_in(job, agent) for agent in AGENTS}


def measure(folder: Path, limit: int | None, runs: int, concurrency: int) -> dict[str, dict[str, Any]]:
    check_engine()
    tasks = load_harbor_tasks("terminal")[:limit]
    for task in tasks:
        offline_copy(task.path, folder / "tasks" / task.name)
    timed = {sandbox: time_ours(folder, sandbox, runs, concurrency) for sandbox in TARGETS}
    timed["harbor"] = time_harbor(folder, tasks[0].name, runs, concurrency)

    expected = {
        agent: [(t.name, reward) for t in tasks for _ in range(runs)] for agent, reward in AGENTS.items()
    }
    trials, results = len(tasks) * len(AGENTS) * runs, {}
    for side, (seconds, rewards) in timed.items():
        ratio, right = timed["harbor"][0] / seconds, rewards == expected
        results[side] = {
            "trials": trials,
            "seconds": round(seconds, 2),
            "trials_a_second": round(trials / seconds, 2),
            "times_harbor": round(ratio, 2),
            "rewards_right": right,
            "met": right and ratio >= TARGETS.get(side, 0),
        }
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--limit", type=int, help="use only the first so many tasks")
    parser.add_argument("--runs", type=int, default=1, help="trials of each task by each agent")
    parser.add_argument("--concurrency", type=int, default=4, help="trials at once; 4 is both tools' default")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if any(
        number is not None and number < 1 for number in (options.limit, options.runs, options.concurrency)
    ):
        parser.error("--limit, --runs and --concurrency must be 1 or more.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(Path(folder), options.limit, options.runs, options.concurrency)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    if options.json:
        print(json.dumps({"cores": os.cpu_count(), "concurrency": options.concurrency, **results}))
    else:
        for side, result in results.items():
            print(
                f"{side}: " + ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in result.items())
            )
    return int(not all(result["met"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
