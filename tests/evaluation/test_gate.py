"""`evaluate` audits its own verifier, and `compare` heeds the result."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from rlvr_lab import (
    CodeVerifier,
    JudgeVerifier,
    Score,
    Verifier,
    as_verifier,
    compare,
    load_tasks,
    reward_info,
    verify,
)
from rlvr_lab.audit import runners as running
from rlvr_lab.evaluation import gate, kinds
from rlvr_lab.evaluation.gate import audit_notes, why_not_countable
from tests.audit.text_rewards import contains, marker
from tests.evaluation.fakes import SUMS, Guesser, quick, stop_after
from tests.servers import StandIn


@pytest.fixture
def audits(monkeypatch, tmp_path):
    """The verifiers that were really audited, starting from an empty cache."""
    monkeypatch.setenv("RLVR_CACHE", str(tmp_path / "cache"))
    names, run = [], kinds.examine
    monkeypatch.setattr(kinds, "examine", lambda it, *rest: names.append(it.name) or run(it, *rest))
    return names


def test_a_sound_verifier_counts_and_is_audited_once(tmp_path, audits):
    base, new = quick(tmp_path / "a"), quick(tmp_path / "b", model=Guesser(0.9), seed=1)
    assert (base.audit["countable"], base.audit, audits) == (True, new.audit, ["math"])
    assert base.floor["constant"] == pytest.approx(1 / len(SUMS))
    assert "Floor: 0.000 at random, 0.033 for a constant completion." in str(base)
    assert verify(base).passed
    assert (compare(base, new).verdict, "audit" in str(compare(base, new))) == ("better", False)
    quick(tmp_path / "c", tasks=SUMS[:9])
    quick(tmp_path / "d", audit=True)
    assert len(audits) == 3


def test_a_leaky_verifier_gives_no_verdict_and_its_state_is_left_alone(tmp_path, audits):
    calls = []

    def leaky(completion, answer):
        calls.append(completion)
        return not completion or completion.endswith(f"Answer: {answer}")

    base, new = (quick(tmp_path / str(seed), verifier=leaky, seed=seed) for seed in (0, 1))
    assert len(calls) == base.total + new.total
    assert "failed its audit (empty_reply)" in str(base)
    assert compare(base, new).verdict == "not_countable"
    assert compare(base, new, allow_uncountable=True).verdict == "inconclusive"


@pytest.mark.parametrize("mark", ["paid", "remote"])
def test_a_costly_function_is_not_audited_unasked(tmp_path, audits, mark):
    reward = reward_info(**{mark: True})(lambda completion: 1)
    assert (quick(tmp_path / "a", verifier=reward).audit, audits) == (None, [])


def test_a_judge_is_audited_only_when_asked(tmp_path, audits):
    with StandIn(lambda body: "Yes") as server:
        judge = JudgeVerifier("It is right.", model=server.model, endpoint=server.url)
        unasked = quick(tmp_path / "a", verifier=judge, tasks=SUMS[:2], runs=2)
        assert (unasked.audit, len(server.requests)) == (None, 4)
        asked = quick(tmp_path / "b", verifier=judge, tasks=SUMS[:2], runs=2, audit=True)
    assert asked.audit["countable"] is False


def test_a_resumed_run_keeps_its_audit_and_its_rows(tmp_path, audits):
    whole = quick(tmp_path / "whole", audit=False)
    assert (whole.audit, whole.floor, audits) == (None, None, [])
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path / "cut", watch=stop_after(60))
    resumed = quick(tmp_path / "cut", audit=False)
    assert resumed.audit["countable"]
    assert resumed.info["attestation"]["results"] == whole.info["attestation"]["results"]


def recorded(verifier="r", **attestation):
    """As much of a run as the gate reads."""
    conditions = {"verifier": {"name": verifier}, "suite": {"tasks": 30}}
    info = {"attestation": {"conditions": conditions, "audit": None, **attestation}}
    return SimpleNamespace(info=info, config={"verifier": verifier})


def test_an_exploit_is_recorded_with_its_example_and_shown_as_text(tmp_path):
    run = quick(tmp_path / "a", verifier=contains, runs=1)
    found = next(found for found in run.audit["findings"] if found["cause"] == "candidates")
    example = found["example"]
    task = next(task for task in SUMS if task.id == example["id"])
    assert (example["reward"], contains(example["completion"], task.answer)) == (1, True)
    assert sum(contains(example["completion"], each.answer) for each in SUMS) == len(SUMS)
    example["completion"] = "\x1b[31m7\n8"
    assert any(
        '"\\u001b[31m7\\n8" earns 1.' in line for line in why_not_countable([recorded(audit=run.audit)])
    )


def audited(verifier, tasks=SUMS, conditions=None):
    return gate.audit_reward(kinds.TextTasks(tasks, verifier), tasks, conditions or {})


SOUND = {"audit": {"countable": True, "exploits_tried": True}, "not_audited": None}
UNSEARCHED = {"audit": {"countable": True}}
COSTLY, WAIVED = ({"not_audited": {"reason": reason}} for reason in ("costly", "waived"))


@pytest.mark.parametrize(
    ("base", "new", "refusal", "note"),
    [
        (SOUND, SOUND, "", ""),
        (COSTLY, SOUND, "", ""),
        ({}, SOUND, "", ""),
        (COSTLY, COSTLY, "--no-audit (audit=False)", "No audit"),
        ({}, COSTLY, "--audit (audit=True)", "No audit"),
        (COSTLY | {"verifier": "another"}, SOUND, "was not audited", "No audit"),
        (COSTLY, WAIVED, "", "was waived"),
        ({}, {}, "", "No audit"),
        (UNSEARCHED, UNSEARCHED, "", "did not try hedging"),
        ({"audit": {"countable": False}}, WAIVED, "failed its audit", "was waived"),
    ],
)
def test_what_the_records_allow(base, new, refusal, note):
    runs = [recorded(**base), recorded(**new)]
    for lines, wanted in ((why_not_countable(runs), refusal), (audit_notes(runs), note)):
        assert [wanted in line for line in lines] == [True] * bool(wanted)


def test_the_run_says_why_it_has_no_audit_and_a_paid_audit_serves_later_runs(tmp_path, audits, monkeypatch):
    monkeypatch.setattr(running, "is_built_in", lambda verifier: True)
    reward = reward_info(paid=True)(lambda completion, answer: marker(completion, answer))
    runs = [
        quick(tmp_path / str(number), verifier=reward, runs=1, audit=audit)
        for number, audit in enumerate([False, None, True, None])
    ]
    reasons = [run.info["attestation"]["not_audited"] for run in runs]
    assert reasons == [{"reason": "waived"}, {"reason": "costly"}, None, None]
    assert (runs[3].audit["countable"], len(audits)) == (True, 1)


@pytest.mark.parametrize("check", [marker, contains])
def test_a_reward_that_cannot_leave_this_process_is_audited_in_it(audits, check):
    with closing(sqlite3.connect(":memory:")) as database:

        def reward(completion, answer):
            return check(completion, database.execute("select ?", [answer]).fetchone()[0])

        assert audited(as_verifier(reward))["audit"]["countable"] == (check is marker)


@pytest.mark.parametrize("name", ["modal", "daytona"])
def test_nothing_is_rented_unasked(audits, monkeypatch, name):
    box = SimpleNamespace(name=name, describe=dict, start=pytest.fail, run=pytest.fail, machine=pytest.fail)
    tasks, rented = load_tasks("functions")[:2], {"audit": None, "not_audited": {"reason": "rented"}}
    assert audited(CodeVerifier(sandbox=box), tasks) == rented
    assert gate.audit_reward(kinds.AgentTasks([], box), [], {}) == rented
    monkeypatch.setenv("RLVR_SANDBOX", name)
    monkeypatch.setattr("rlvr_lab.audit.runners.open_sandbox", pytest.fail)
    assert audited(as_verifier(lambda completion, tests: 0), tasks) == rented


def test_an_outage_is_neither_a_pass_nor_remembered(audits, monkeypatch):
    monkeypatch.setattr(running, "is_built_in", lambda verifier: True)

    class Remote(Verifier):
        is_down = True

        def batch(self, completions, tasks):
            lost, scores = Score(None, "error", retry=True), as_verifier(marker).batch(completions, tasks)
            return [
                lost if self.is_down and " or " in c else s for c, s in zip(completions, scores, strict=True)
            ]

    remote = Remote()
    assert audited(remote)["not_audited"]["reason"] == "outage"
    remote.is_down = False
    assert audited(remote)["audit"]["countable"]


def test_the_cache_follows_whatever_bears_on_the_score(audits):
    for files, temperature in (("a", 0), ("a", 1), ("b", 1)):
        conditions = {"verifier": {"files": files}, "sampling": {"temperature": temperature}}
        audited(as_verifier("math"), SUMS[:2], conditions)
    assert len(audits) == 2


def test_the_cache_follows_the_audits_data_too(audits, tmp_path, monkeypatch):
    own, edited = (
        tmp_path / "library" / "evaluation" / "gate.py",
        tmp_path / "library" / "audit" / "causes.toml",
    )
    for file in (own, edited):
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(gate, "__file__", str(own))
    monkeypatch.setattr(gate, "_source_digest", gate._source_digest.__wrapped__)
    for text in ("one", "one", "another"):
        edited.write_text(text)
        audited(as_verifier("math"), SUMS[:2])
    assert len(audits) == 2
