"""A transient fault leaves a run unfinished, and repeating it tries just what was lost."""

import json
import threading

import pytest

from rlvr_lab import InputError, MathVerifier, Score, ServerPolicy, Verifier, load_run, verify
from rlvr_lab.cli import main
from rlvr_lab.policy import Completion
from tests.evaluation.fakes import SUMS, Guesser, quick
from tests.evaluation.test_served import question, seeded
from tests.servers import StandIn, answered_by, chat_reply, refusal

BUSY = refusal(503, "Busy \x1b[31m.", retry_after_ms="1")
SMALL = {"limit": 4, "runs": 3, "audit": False}


class Flaky(Verifier):
    """`math`, but for the tasks in `faults`."""

    def __init__(self, **faults):
        self.faults, self.seen = faults, []

    def settings(self):
        return {}

    def batch(self, completions, tasks):
        self.seen += [task.id for task in tasks]
        scores = MathVerifier().batch(completions, tasks)
        return [self.faults.get(task.id, score) for task, score in zip(tasks, scores, strict=True)]


OFFLINE = Score(None, "error", detail="No route.", retry=True, exception="ConnectionError")


def command_for(tmp_path, server):
    file = tmp_path / "sums.jsonl"
    file.write_text("".join(json.dumps({"prompt": t.prompt, "answer": t.answer}) + "\n" for t in SUMS[:4]))
    command = ["eval", "--tasks", str(file), "--endpoint", server.url, "--model", server.model]
    return [*command, "--runs", "3", "--no-audit", "--out"]


def test_the_command_stops_in_one_line_and_then_asks_only_for_what_was_lost(tmp_path, capsys):
    def reply(body):
        if "is 3 +" in question(body):
            return chat_reply(None, "content_filter")
        return BUSY if body["seed"] in lost else seeded(body)

    lost = set()
    with StandIn(reply) as server:
        command, cut, whole = command_for(tmp_path, server), tmp_path / "cut", tmp_path / "whole"
        assert main([*command, str(whole)]) == 0
        assert list(load_run(whole).rollouts["status"]) == ["pass"] * 9 + ["error"] * 3
        seeds = sorted(body["seed"] for body in server.requests if "is 3 +" not in question(body))[:4]
        lost.update(seeds)
        capsys.readouterr()
        assert main([*command, str(cut)]) == 2
        (line,) = [line for line in capsys.readouterr().err.splitlines() if "min left" not in line]
        assert "is unfinished: 4 of 12 attempts" in line
        assert "Busy \\u001b[31m" in line
        assert (load_run(cut).status, load_run(cut).rollouts["reward"].count()) == ("failed", 5)
        lost.clear()
        server.requests.clear()
        assert main([*command, str(cut)]) == 0
    assert sorted(body["seed"] for body in server.requests) == seeds
    assert (cut / "rollouts.jsonl").read_bytes() == (whole / "rollouts.jsonl").read_bytes()
    assert verify(cut).passed


def test_a_command_escapes_what_a_reward_prints_or_raises(tmp_path, capfd):
    source = "def reward(completion):\n    print(completion)\n    return 1\n"
    (tmp_path / "prints.py").write_text(source)
    (tmp_path / "raises.py").write_text("raise ValueError('\\x1b[2J')")
    with StandIn(lambda body: f"\x1b[2J{body['seed']}") as server:
        command = [*command_for(tmp_path, server), str(tmp_path / "out"), "--verifier"]
        assert main([*command, f"{tmp_path / 'raises.py'}:reward"]) == 2
        assert "[2J" in (refused := capfd.readouterr().err)
        assert main([*command, f"{tmp_path / 'prints.py'}:reward"]) == 0
    assert "\x1b" not in refused + "".join(capfd.readouterr())


def test_a_completion_whose_scoring_failed_is_scored_again_and_not_sampled_again(tmp_path):
    for _ in range(2):
        with pytest.raises(InputError, match=r"3 of 12 attempts .*\(No route\)"):
            quick(tmp_path / "cut", verifier=Flaky(s1=OFFLINE), **SMALL)
    done = quick(tmp_path / "cut", verifier=(verifier := Flaky()), model=(model := Guesser()), **SMALL)
    assert (verifier.seen, model.calls) == (["s1"] * 3, [])
    assert done.rollouts.equals(quick(tmp_path / "whole", verifier=Flaky(), **SMALL).rollouts)


def test_any_policy_is_asked_only_for_what_it_lost(tmp_path):
    class Losing(Guesser):
        def sample(self, prompts, **options):
            groups = super().sample(prompts, **options)
            if len(self.calls) == 1:
                groups[2][1] = Completion("", 0, False, error="Busy.", unavailable=True)
            return groups

    model = Losing()
    with pytest.raises(InputError, match="1 of 12"):
        quick(tmp_path, model=model, **SMALL)
    assert quick(tmp_path, model=model, **SMALL).scored == 12
    assert [(len(prompts), n) for prompts, n, _ in model.calls] == [(4, 3), (1, 1)]


def test_a_fault_that_never_passes_can_be_accepted_and_exceptions_are_counted(tmp_path):
    raised = Score(0.0, "fail", exception="Value\x1b[2JError")
    done = quick(tmp_path, verifier=Flaky(s1=OFFLINE, s2=raised), accept_unscored=True, **SMALL)
    assert (done.status, done.scored, done.lost) == ("finished", 9, 3)
    assert done.exceptions == {"scored": 3, "unscored": 3}
    assert done.warnings[-2:] == [
        "The reward raised an exception on 3 attempts (3 Value\\u001b[2JError). Those count as failures.",
        "The reward raised an exception on 3 attempts (3 ConnectionError). Those are unscored.",
    ]


def test_a_server_that_changes_its_model_is_refused_with_the_flag_for_that(tmp_path):
    def answer(body):
        if "is 2 +" in question(body):
            server.reply = lambda body: answered_by("another")
        return seeded(body)

    with (
        StandIn(answer, probes=True) as server,
        ServerPolicy(server.url, server.model, retries=0, concurrency=1) as policy,
        pytest.raises(InputError, match=r"is unfinished.* with answers_as") as refusal,
    ):
        quick(tmp_path, model=policy, **SMALL)
    assert "give that name with --answers-as" in refusal.value.in_shell


def test_a_run_whose_server_is_gone_for_good_can_be_finished(tmp_path):
    def reply(body):
        if "is 2 +" in question(body):
            server.reply = lambda body: BUSY
        return seeded(body)

    with (
        StandIn(reply, probes=True) as server,
        ServerPolicy(server.url, server.model, retries=0, concurrency=1) as policy,
    ):
        with pytest.raises(InputError, match="unfinished: 5 of 12"):
            quick(tmp_path / "cut", model=policy, **SMALL)
        done = quick(tmp_path / "cut", model=policy, accept_unscored=True, **SMALL)
        with pytest.raises(InputError, match="Cannot use the model"):
            quick(tmp_path / "new", model=policy, accept_unscored=True, **SMALL)
    assert (done.scored, done.lost, done.total, verify(done).passed) == (7, 5, 12, True)


def test_a_hung_request_holds_up_no_other_row(tmp_path):
    first, rest_written, waited = threading.Lock(), threading.Event(), []

    def reply(body):
        if "is 0 +" in question(body) and first.acquire(blocking=False):
            waited.append(rest_written.wait(120))
        return seeded(body)

    def watch(done, total):
        if len(load_run(tmp_path).rollouts) == total - 1:
            rest_written.set()

    with StandIn(reply) as server:
        done = quick(tmp_path, endpoint=server.url, model=server.model, watch=watch, **SMALL)
    assert waited == [True]
    assert list(done.rollouts["id"]) == [task.id for task in SUMS[:4] for _ in range(3)]


@pytest.mark.full
def test_a_request_has_one_time_limit_and_no_second_try(tmp_path, capsys):
    first, release = threading.Lock(), threading.Event()

    def reply(body):
        if first.acquire(blocking=False):
            release.wait(120)
        return seeded(body)

    with StandIn(reply) as server:
        assert main([*command_for(tmp_path, server), str(tmp_path / "out"), "--request-timeout", "4"]) == 2
        release.set()
    assert "1 of 12 attempts have no score" in (said := capsys.readouterr().err)
    assert ("timed out after 4 seconds" in said, len(server.requests)) == (True, 12)
