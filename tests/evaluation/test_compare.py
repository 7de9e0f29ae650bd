"""`compare`, on folders that `evaluate` really wrote for a policy that answers at random."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from rlvr_lab import InputError, Task, compare, compare_scores, evaluate, load_run
from rlvr_lab.cli import main
from rlvr_lab.policy import Completion
from rlvr_lab.runs import RunWriter

TASKS = [Task(f"t{n}", f"Question {n}", "yes") for n in range(60)]


@dataclass
class RandomPolicy:
    name: str
    skill: float
    stuck: bool = False
    """Ignores the seed, as a server that is silently greedy does."""

    def sample(self, prompts, *, n, seed, **unused):
        rng = random.Random(f"{self.name} {seed}")

        def complete(prompt):
            draw = (random.Random(f"{self.name} {prompt}") if self.stuck else rng).random()
            return Completion(f"{'yes' if draw < self.skill else 'no'} {draw}", 2, False)

        return [[complete(prompt) for _ in range(n)] for prompt in prompts]


def says_yes(completion, answer):
    return completion.startswith(answer)


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def score(out, skill=0.3, *, name=None, stuck=False, tasks=TASKS, **options):
        model = RandomPolicy(name or out, skill, stuck)
        return evaluate(out, tasks=tasks, model=model, verifier=says_yes, audit=False, **options)

    return score


def rewritten(run, out, *, kind="evaluation", attestation=None, config=None, tables=None, **info):
    """A sealed folder like `run`, with what only a real model or an audit would put there."""
    rows = {"rollouts": [json.loads(line) for line in (run.path / "rollouts.jsonl").read_text().splitlines()]}
    writer = RunWriter(
        Path(out), kind, run.config | (config or {}), run.info["attestation"] | (attestation or {})
    )
    with writer.writing():
        for table, its in (tables(rows["rollouts"]) if tables else rows).items():
            writer.write(table, its)
        writer.update(**info)
    return load_run(out)


def table(run):
    return run.rollouts.pivot(index="run", columns="id", values="reward")


def test_folders_give_the_verdict_of_their_scores_whatever_the_order_of_tasks(score):
    base, new = score("base"), score("new", 0.6, runs=4, tasks=TASKS[::-1])
    found, wanted = compare("base", new, gain=0.05), compare_scores(table(base), table(new), gain=0.05)
    assert (found.verdict, found.needed) == ("better", wanted.needed)
    assert (found.low, found.high, found.detectable) == pytest.approx(
        (wanted.low, wanted.high, wanted.detectable)
    )
    assert "The audit was waived" in str(found)
    assert compare(base, new, comparisons=20).noise_band > found.noise_band


def test_a_condition_that_differs_must_be_declared_and_is_then_recorded(score):
    base, new = score("base"), score("new", 0.7, system="<b>Be right.</b>", max_tokens=9)
    refused = compare(base, new)
    assert (refused.verdict, refused.delta, set(refused.differences)) == (
        "not_comparable",
        None,
        {"prompt", "limits"},
    )
    assert "<b>Be" not in refused._repr_html_()
    assert set(compare(base, new, vary="prompt").differences) == {"limits"}
    found = compare(base, new, vary=["prompt", "limits"])
    assert (found.verdict, found.varied) == ("better", refused.differences)
    assert "The model differs too" in str(found)
    assert set(compare(base, [base, new], vary="prompt,limits").differences) >= {"new prompt", "new limits"}


def test_other_suites_are_paired_on_the_tasks_that_they_share(score):
    base, new = score("base"), score("new", 0.7, tasks=TASKS[20:])
    assert set(compare(base, new).differences) == {"suite"}
    found = compare(base, new, vary="suite")
    assert (found.verdict, found.tasks, found.unpaired) == ("better", 40, 20)


def test_no_verdict_on_an_edited_or_unfinished_run_or_on_a_run_and_its_copy(score):
    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    base = score("base")
    with pytest.raises(KeyboardInterrupt):
        score("stopped", 0.9, watch=stop)
    shutil.copytree("base", "copy")
    rows = score("edited").path / "rollouts.jsonl"
    rows.write_text(rows.read_text().replace('"reward": 0.0', '"reward": 1.0', 1))
    for other, words in {
        "stopped": "not finished",
        "edited": "edited",
        "copy": "both sides",
        "base": "both",
    }.items():
        found = compare(base, other)
        assert (found.verdict, found.delta) == ("not_comparable", None)
        assert words in " ".join(found.differences.values())


def test_an_unchanged_model_scored_again_is_inconclusive(score):
    found = compare(score("base"), score("again", name="base"))
    assert (found.verdict, found.delta) == ("inconclusive", 0)
    assert "the same model and seed" in str(found)


@pytest.mark.parametrize("how", [{"runs": 1}, {"stuck": True}, {"temperature": 0, "runs": 5}])
def test_one_run_and_greedy_runs_are_too_few(score, how):
    found = compare(score("base", 0.1, **how), score("new", 0.9, **how))
    assert (found.verdict, found.new.runs) == ("too_few_runs", 1)


def test_one_models_folders_are_pooled_unless_they_share_a_seed(score):
    base = score("base")
    first, same, other = (
        score(out, 0.7, name="new", runs=1, seed=s) for out, s in (("a", 0), ("b", 0), ("c", 1))
    )
    assert compare(base, [first, same]).verdict == "too_few_runs"
    pooled = compare(base, [first, same, other])
    assert (pooled.new.runs, pooled.new.unit) == (2, "run")


def test_one_lucky_seed_is_a_better_model_but_not_a_better_method(score):
    base, seeds = score("base"), [score(f"seed{n}", skill) for n, skill in enumerate((0.8, 0.3, 0.35))]
    assert compare(base, seeds[0]).verdict == "better"
    method = compare(base, seeds)
    assert (method.verdict, method.new.runs, method.new.unit) == ("inconclusive", 3, "training seed")
    assert (method.new.scored, method.new.mean) == (900, pytest.approx(sum(seed.mean for seed in seeds) / 3))


def test_two_checkpoints_of_one_run_are_not_two_seeds(score):
    base, late, later = score("base"), score("late", 0.8), score("later", 0.8)
    for name, seeds, refused in (("same", (0, 0), {"seeds"}), ("apart", (0, 1), set())):
        sides = [
            rewritten(run, f"{name}{n}", training={"seed": seed})
            for n, (run, seed) in enumerate(zip((late, later), seeds, strict=True))
        ]
        assert set(compare(base, sides).differences) == refused


def test_a_failed_audit_does_not_count_unless_overridden(score):
    base, new = score("base"), score("new", 0.7)
    passed = rewritten(base, "passed", attestation={"audit": {"countable": True}})
    failed = rewritten(new, "failed", attestation={"audit": {"countable": False}})
    assert (compare(passed, failed).verdict, compare(passed, failed).delta) == ("not_countable", None)
    anyway = compare(passed, failed, allow_uncountable=True)
    assert (anyway.verdict, "failed its audit" in str(anyway)) == ("better", True)
    assert "audit" not in str(
        compare(passed, rewritten(new, "sound", attestation={"audit": {"countable": True}}))
    )


def test_a_training_run_is_compared_with_its_own_start(score):
    def trained(out, seed, runs):
        before = score(f"{out}-before", 0.2, name="base", seed=seed, runs=runs)
        after = score(f"{out}-after", 0.8, runs=runs).rollouts.assign(step=20).to_dict("records")

        def tables(rows):
            heldout = [row | {"step": 0} for row in rows] + after
            return {"heldout": [{k: v for k, v in row.items() if k != "run" or runs > 1} for row in heldout]}

        return rewritten(before, out, kind="train", attestation={"weights": out}, tables=tables)

    seeds = [trained(f"seed{seed}", seed, 1) for seed in range(3)]
    assert (compare(seeds[0]).verdict, compare(seeds[0]).delta > 0.4) == ("too_few_runs", True)
    method = compare(seeds)
    assert (method.verdict, method.base.runs, method.new.unit) == ("better", 3, "training seed")
    sampled = compare(trained("sampled", 0, 4))
    assert (sampled.verdict, "one trained model" in str(sampled)) == ("better", True)
    with pytest.raises(InputError, match="is not an evaluation"):
        compare(*seeds[:2])


def test_the_command_and_its_gate(score, capsys):
    def run(*arguments):
        status = main(["compare", *arguments, "--json"])
        printed = capsys.readouterr()
        return status, printed.err if status == 2 else json.loads(printed.out, parse_constant=pytest.fail)[
            "verdict"
        ]

    score("low"), score("low2"), score("once", runs=1), score("cool", temperature=0.5)
    seeds = [score(f"high{n}", 0.8).path.name for n in range(3)]
    gate = "--fail-on-worse"
    assert run("high0", "low") == (0, "worse")
    assert run("high0", "low", gate) == (1, "worse")
    assert run("low", "high0", gate) == (0, "better")
    assert run("low", "low2", gate) == (0, "inconclusive")
    assert run("low", "once", gate) == (1, "too_few_runs")
    assert run("low", "cool") == (0, "not_comparable")
    assert run("low", "cool", gate) == (1, "not_comparable")
    assert run("low", "cool", "--vary", "sampling", gate) == (0, "inconclusive")
    assert run("low", "--new", *seeds) == (0, "better")
    assert run("low", "--base", *seeds) == (0, "worse")
    bad = {
        ("low",): "Name a second evaluation",
        ("low", "nowhere"): "Cannot read",
        ("low", "low2", "--new", "high0"): "each side once",
        ("low", "low2", "--vary", "model"): "not a condition",
        ("low", "low2", "--gain", "3"): "0.03 is 3 points",
    }
    for arguments, words in bad.items():
        status, message = run(*arguments)
        assert (status, words in message) == (2, True)


@pytest.mark.full
def test_runs_that_train_really_wrote_are_compared(tmp_path, tiny_model):
    from tests.training.tiny_runs import tiny_run

    heldout = [Task(f"h{n}", f"Name {n} birds.", "1") for n in range(8)]
    runs = [
        tiny_run(tmp_path / str(seed), tiny_model, heldout=heldout, steps=1, seed=seed, audit=False)
        for seed in (0, 1)
    ]
    before, after = runs[0].heldout.groupby("step")["reward"].mean()
    assert compare(runs[0]).delta == pytest.approx(after - before)
    method = compare(runs)
    assert (method.new.unit, method.new.runs, method.tasks) == ("training seed", 2, 8)
    assert method.noise_band > 0
    audited = compare(tiny_run(tmp_path / "audited", tiny_model, heldout=heldout, steps=1))
    assert audited.verdict == "not_countable"
    assert " earns " in audited.notes[0]


@pytest.mark.parametrize(
    "odd", [chr(0xD83D), chr(0xDC00), "\0\u2028\n", "x" * 3_000_000], ids=["high", "low", "controls", "long"]
)
def test_no_reply_is_too_odd_to_compare(score, odd):
    base, new = score("base", runs=3), score("new", 0.6, runs=3)

    def with_odd_reply(rows):
        return {"rollouts": [rows[0] | {"completion": odd}, *rows[1:]]}

    assert compare(base, rewritten(new, "odd", tables=with_odd_reply)) == compare(base, new)
