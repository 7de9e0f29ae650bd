"""What a seeded run stores, as far as that does not depend on the processor's rounding.

Runs that users have stopped resume only while this stays the same. `golden.json` was written by commit 488b43e.
"""
# ruff: noqa: F811 - `box` is a fixture.

import json
from pathlib import Path

import pytest

from rlvr_lab import Task, train, weighted
from rlvr_lab.runs.folder import STEP_TABLES, read_rows
from tests.agents.conftest import box  # noqa: F401
from tests.agents.making import write_task
from tests.training.tiny_runs import TASKS, digits, letters

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text("utf-8"))
SHARED = {"prompts_per_step": 2, "device": "cpu", "audit": False, "watch": lambda run: None}


def assert_stores(run, golden):
    attestation = run.info["attestation"]
    assert run.config == golden["config"] | {"model": run.config["model"]}
    assert sorted(attestation) == golden["attestation"]
    assert [attestation["tasks"], attestation["heldout"]] == golden["digests"]
    assert {name: attestation["conditions"][name] for name in golden["conditions"]} == golden["conditions"]
    rows = {table: [row for row, _ in read_rows(run.path / f"{table}.jsonl")] for table in STEP_TABLES}
    for table, ids in golden["ids"].items():
        assert [row["id"] for row in rows[table]] == ids.split()
    for table, keys in golden["keys"].items():
        assert {key for row in rows[table] for key in row} == set(keys.split())


def test_a_run_on_text(tmp_path, tiny_model):
    settings = {"steps": 3, "group_size": 4, "max_tokens": 8, "learning_rate": 1e-2, "eval_every": 2}
    settings |= {"updates_per_batch": 2, "system": "Be brief.", "profile": "laptop"}
    heldout = [Task(f"h{n}", f"Say {n}.", "1", meta={"cluster": n % 2}) for n in range(3)]
    reward = weighted({"l": (letters, 0.5), "f": (digits, 0.5)})
    run = train(
        tmp_path, model=tiny_model, tasks=TASKS, heldout=heldout, verifier=reward, **settings | SHARED
    )
    assert_stores(run, GOLDEN["text"])


@pytest.mark.full
def test_a_run_on_agent_tasks(tmp_path, tiny_model, box):
    suite = tmp_path / "suite"
    write_task(suite / "sound")
    write_task(suite / "unsolvable", solve="true")
    write_task(suite / "third")
    settings = {"steps": 2, "group_size": 3, "max_tokens": 14, "learning_rate": 0.05, "temperature": 0.9}
    settings |= {"holdout": 0.34, "max_turns": 3, "pass_env": ["HOME"], "profile": "laptop"}
    run = train(tmp_path / "run", model=tiny_model, tasks=suite, sandbox=box, **settings | SHARED)
    assert_stores(run, GOLDEN["agent"])
