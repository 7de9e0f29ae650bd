"""Repeats, relatives and unscored tasks, on folders that `evaluate` really wrote."""

import json
import random
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest

from rlvr_lab import Task, compare, compare_scores, evaluate, load_tasks
from rlvr_lab.cli import main
from rlvr_lab.policy import Completion
from rlvr_lab.stats.scores import Clusters
from rlvr_lab.tasks.clusters import task_clusters
from tests.evaluation.test_compare import rewritten, says_yes
from tests.harbor.test_jobs import edit_json, write_job

WORDS = [first + second for first in "bcdfg" for second in "aeiouy"]


def counts(tasks):
    """The problems and the clusters."""
    found = Clusters.of(task_clusters(tasks))
    return len(found.cluster_of), found.count


def test_a_repeat_is_found_whatever_its_id_case_spacing_or_form():
    prompts = ["What is 1 + 1?", " what  IS 1+1?\n", [{"role": "user", "content": "What is 1 + 1?"}]]
    tasks = [Task(f"t{n}", prompt, "2", meta={"index": n}) for n, prompt in enumerate(prompts)]
    assert counts(tasks) == counts(map(asdict, tasks)) == (1, 1)
    assert counts([*tasks, Task("other", "What is 0 + 2?", "2")]) == (2, 2)


@pytest.mark.parametrize("field", ["answer", "tests", "schema", "constraints"])
def test_one_prompt_with_another_answer_or_test_is_a_relative(field):
    assert counts([Task(value, "Do it.", **{field: value}) for value in "ab"]) == (2, 1)


def test_a_cluster_column_joins_tasks_and_a_blank_cell_joins_none():
    names = [1, "1", 1.0, 0, 0, None, None, "", "", float("nan"), float("nan")]
    tasks = [Task(word, word, "1", meta={"cluster": name}) for word, name in zip(WORDS, names, strict=False)]
    assert counts(tasks) == (11, 8)
    assert counts([*tasks, replace(tasks[0], id="copy", meta={"cluster": 0})]) == (11, 7)


def test_templates_are_clusters_unless_the_suite_is_about_a_few():
    def suite(templates):
        return [Task(f"{w}{n}", f"{w} has {n}.5 eggs", str(n)) for w in WORDS[:templates] for n in range(10)]

    assert [counts(suite(n))[1] for n in (1, 3, 6, 20)] == [10, 30, 6, 20]
    assert counts([replace(task, meta={"cluster": task.id}) for task in suite(20)]) == (200, 200)
    assert counts(load_tasks("arithmetic", limit=90)) == (90, 90)


def test_agent_tasks_are_told_apart_by_their_files():
    tasks = [Task(word, "Fix the tests.", meta={"digest": word}) for word in WORDS[:8]]
    assert counts([*tasks, replace(tasks[0], id="copy")]) == (8, 8)


@dataclass
class Knower:
    """Right as often as `chances` says for the prompt's first word. None is a request that is refused."""

    name: str
    chances: dict

    def sample(self, prompts, *, n, seed, **unused):
        rng = random.Random(f"{self.name} {seed}")

        def complete(prompt):
            chance, draw = self.chances[prompt[-1]["content"].split()[0]], rng.random()
            if chance is None:
                return Completion("", 0, False, error="The prompt is too long.")
            return Completion(f"{'yes' if draw < chance else 'no'} {draw}", 2, False)

        return [[complete(prompt) for _ in range(n)] for prompt in prompts]


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def score(out, chances, tasks=None):
        model = Knower(out, dict(zip(WORDS, chances, strict=False)))
        tasks = tasks or [Task(word, word, "yes") for word in model.chances]
        return evaluate(out, tasks=tasks, model=model, verifier=says_yes, audit=False, runs=4)

    return score


def as_training_run(before, after, out, clusters):
    def tables(rows):
        points = {0: rows, 9: after.rollouts.to_dict("records")}
        heldout = [row | {"step": step} for step, its in points.items() for row in its]
        return {"heldout": [row | clusters.get(row["id"], {}) for row in heldout]}

    return rewritten(before, out, kind="train", attestation={"weights": out}, tables=tables)


@pytest.mark.parametrize(("prompt", "column"), [("{word}", False), ("{word} {other}", True)])
def test_a_gain_on_a_few_problems_is_not_multiplied_by_their_copies_or_relatives(score, prompt, column):
    tasks = [
        Task(
            word + other,
            prompt.format(word=word, other=other),
            "yes",
            meta={"cluster": word} if column else {},
        )
        for word in WORDS[:8]
        for other in WORDS[:12]
    ]
    base, new = score("base", [0.1] * 8, tasks), score("new", [0.95] * 2 + [0.1] * 6, tasks)
    rewards = [run.rollouts.pivot(index="run", columns="id", values="reward") for run in (base, new)]
    assert compare_scores(*rewards).verdict == "better"
    trained = as_training_run(base, new, "trained", {task.id: task.meta for task in tasks})
    for found in (compare(base, new), compare(trained)):
        assert (found.verdict, found.clusters) == ("inconclusive", 8)
        assert (found.tasks, found.repeats) == ((96, 0) if column else (8, 88))


def test_harbor_tasks_with_one_checksum_count_once(tmp_path):
    jobs = [write_job(tmp_path / str(n), np.full((2, 8), float(n)), str(n)) for n in (0, 1)]
    assert compare(*jobs).verdict == "better"
    for result in tmp_path.glob("*/*/result.json"):
        edit_json(result, lambda it: it.update(task_checksum=str(int(it["task_checksum"]) % 2)))
    assert (compare(*jobs).verdict, compare(*jobs).tasks) == ("inconclusive", 2)


def test_unscored_tasks_stop_the_verdict_and_fail_the_gate(score, capsys):
    def run(*arguments):
        status = main(["compare", *arguments, "--fail-on-worse", "--json"])
        return status, json.loads(capsys.readouterr().out)["verdict"]

    score("base", [0.6] * 30)
    score("lost", [None] * 12 + [0.9] * 18)
    score("nearly", [None] + [0.9] * 29)
    capsys.readouterr()
    assert run("base", "lost") == (1, "not_comparable")
    assert run("base", "lost", "--allow-unscored") == (0, "better")
    assert run("base", "nearly") == (0, "better")
    assert "0 of 120 base attempts and 48 of 120 new" in compare("base", "lost").differences["unscored"]


def test_one_training_seeds_unscored_tasks_are_not_hidden_by_the_others(score):
    base = score("base", [0.4] * 30)
    seeds = [score(f"seed{n}", [0.9] * 30) for n in range(2)]
    seeds.append(score("lost", [None] * 20 + [0.9] * 10))
    found = compare(base, seeds)
    assert (found.verdict, found.unscored, found.unpaired) == ("not_comparable", 80, 0)
    assert compare(base, seeds, allow_unscored=True).verdict == "better"
