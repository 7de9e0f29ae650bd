"""An environment of the user's own, given to `evaluate` as its `tasks`."""

import random
import threading
from types import SimpleNamespace

import pytest

from rlvr_lab import Environment, InputError, Score, Task, compare, evaluate, ledger, verify
from rlvr_lab.policy import Completion
from tests.evaluation.fakes import stop_after


class Guessing(Environment):
    """The policy has three turns to write a character that the task accepts."""

    max_turns = 3

    def __init__(self, accepted="abcdefgh"):
        self.tasks = [Task(f"t{n}", f"Guess, {'o' * n}h please.", accepted) for n in range(1, 17)]
        self.threads = set()

    def is_won(self, state):
        return not set(state.task.answer).isdisjoint(state.completions[-1].text)

    def step(self, state, completion):
        self.threads.add(threading.current_thread())
        hints = [{"role": "system", "content": "Wrong."}, {"role": "user", "content": "Again."}]
        return None if self.is_won(state) else hints

    def score(self, states):
        return [Score(1.0, "pass") if self.is_won(state) else Score(0.0, "fail") for state in states]

    def conditions(self, tasks, sampling):
        return {"hints": ("Wrong.", "Again.")}


class Player:
    def __init__(self, skill):
        self.skill, self.name = skill, f"skill {skill}"

    def sample(self, prompts, *, seed, n=1, **settings):
        rng = random.Random(seed)
        guesses = (
            f"{'a' if rng.random() < self.skill else 'z'} {rng.randrange(10**9)}" for _ in range(10**6)
        )
        return [[Completion(next(guesses), 1, False) for _ in range(n)] for _ in prompts]


def play(out, skill=0.1, **options):
    return evaluate(out, **{"tasks": Guessing(), "model": Player(skill), "watch": lambda *_: None} | options)


def changed(**members):
    return type("Guessing", (Guessing,), members)()


def test_it_is_played_in_the_callers_thread_resumed_sealed_and_left_unchanged(tmp_path):
    game = Guessing()
    whole = play(tmp_path / "whole", tasks=game, limit=6)
    assert (whole.total, len(game.tasks), game.threads) == (30, 16, {threading.current_thread()})
    assert set(whole.rollouts["turns"]) == {1, 2, 3}
    assert verify(whole).passed
    assert ledger(whole).sandbox_seconds == 0
    with pytest.raises(KeyboardInterrupt):
        play(tmp_path / "cut", limit=6, watch=stop_after(7))
    threaded = play(tmp_path / "threaded", tasks=changed(concurrency=3), limit=6)
    for other in (play(tmp_path / "cut", limit=6), threaded):
        assert list(other.rollouts["completion"]) == list(whole.rollouts["completion"])


def test_there_is_no_verdict_until_the_audit_is_waived(tmp_path):
    base, new = play(tmp_path / "base"), play(tmp_path / "new", 0.9)
    assert base.info["attestation"]["not_audited"] == {"reason": "environment"}
    assert compare(base, new).verdict == "not_countable"
    waived = compare(base, play(tmp_path / "waived", 0.9, audit=False))
    assert (waived.verdict, "was waived" in str(waived)) == ("better", True)


def test_what_its_conditions_leave_out_is_still_compared(tmp_path):
    base = play(tmp_path / "base", audit=False, runs=1)
    changes = [
        ("suite", {"tasks": Guessing("abz")}),
        ("sampling", {"temperature": 0.5}),
        ("limits", {"max_tokens": 9}),
        ("verifier", {"tasks": changed(is_won=lambda self, state: True)}),
    ]
    for name, options in changes:
        assert list(compare(base, play(tmp_path / name, runs=1, **options)).differences) == [name]


def test_it_need_not_inherit_and_its_held_out_tasks_are_the_ones_scored(tmp_path):
    game = Guessing()
    methods = {name: getattr(game, name) for name in ("step", "score", "conditions")}
    plain = SimpleNamespace(tasks=game.tasks[2:], heldout=game.tasks[:2], single_turn=True, **methods)
    assert play(tmp_path / "out", tasks=plain, dry_run=True).attempts == 10
    done = play(tmp_path / "out", tasks=plain)
    assert (list(done.per_task["id"]), set(done.rollouts["tokens"])) == (["t1", "t2"], {1})
    with pytest.raises(InputError, match="`holdout` does not apply"):
        play(tmp_path / "split", tasks=plain, holdout=0.5)


def test_a_plain_object_is_attested_by_its_methods(tmp_path):
    def verifier(score):
        game = Guessing()
        plain = SimpleNamespace(tasks=game.tasks, step=game.step, score=score, conditions=game.conditions)
        return play(tmp_path / score.__name__, tasks=plain, limit=1).info["attestation"]["conditions"][
            "verifier"
        ]

    def generous(states):
        return [Score(1.0, "pass")] * len(states)

    def strict(states):
        return [Score(0.0, "fail")] * len(states)

    assert verifier(generous) != verifier(strict)


MEANINGLESS = {"verifier": "math", "sandbox": "local", "fields": {"answer": "a"}, "agent": "shell"}
MEANINGLESS |= {"system": "Hi.", "template": "{prompt}", "examples": [("a", "b")], "concurrency": 2}
MEANINGLESS |= {"max_turns": 2, "agent_seconds": 9, "grading": "shared", "network": True, "pass_env": ["A"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({name: value}, f"`{name}` does not apply") for name, value in MEANINGLESS.items()),
        ({"audit": True}, "cannot probe"),
        ({"model": None}, "Name the model"),
        ({"tasks": Guessing}, "Give an instance"),
        ({"tasks": changed(score=Environment.score)}, "has no `score`"),
        ({"tasks": changed(__init__=lambda self: None)}, "has no `tasks`"),
        ({"tasks": changed(heldout=["a"])}, "Give a list of Tasks"),
        ({"tasks": changed(heldout=[Task("a", "?")] * 2)}, "the same id"),
        ({"tasks": changed(max_turns=0)}, "max_turns is 0"),
        ({"tasks": changed(conditions=lambda *_: {"a": {1}})}, "is JSON"),
    ],
)
def test_what_makes_no_sense_is_refused_with_nothing_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("method", "returned"), [("step", "Again."), ("score", [1.0]), ("score", [])])
def test_a_method_that_returns_the_wrong_thing_is_named(tmp_path, method, returned):
    with pytest.raises(InputError, match=f"`{method}` returned"):
        play(tmp_path, tasks=changed(**{method: lambda *_: returned}))
