"""A user's function that runs code is itself run in a sandbox, or not at all."""

import socket
import sys
from pathlib import Path

import pytest

import rlvr_lab
from rlvr_lab import CodeVerifier, InputError, NoSandbox, Task, Verifier, as_verifier, audit, gate, weighted
from rlvr_lab.audit.driver import choose_kind
from rlvr_lab.audit.results import Options
from rlvr_lab.errors import Argument
from tests.audit import code_rewards as rewards
from tests.audit.test_code import CLIP, failures, tried

RIGHT = CLIP.meta["reference"]


def scores(reward, completions, sandbox, task=CLIP, purpose="correctness", timeout=100):
    verifier = as_verifier(reward)
    options = Options(purpose=purpose, sandbox=sandbox, timeout=timeout)
    with choose_kind(verifier, [task], purpose).runner(verifier, options) as run:
        return [
            (score.reward, fault) for score, fault in run([(completion, task) for completion in completions])
        ]


class Subclass(Verifier):
    def batch(self, completions, tasks):
        rewarded = [
            rewards.shared_namespace(text, task.tests) for text, task in zip(completions, tasks, strict=True)
        ]
        return [rlvr_lab.Score(reward, "pass" if reward else "fail") for reward in rewarded]


async def awaited(completion, task):
    return rewards.shared_namespace(completion, task.tests)


WAYS = {
    "exec": lambda box: rewards.shared_namespace,
    "subprocess": lambda box: rewards.exit_status,
    "file": lambda box: f"{rewards.__file__}:exit_status",
    "class": lambda box: Subclass(),
    "async": lambda box: awaited,
    "time limit": lambda box: as_verifier(rewards.exit_status, timeout=100),
    "weighted": lambda box: weighted(
        {"a": (CodeVerifier(sandbox=box), 0.5), "b": (rewards.exit_status, 0.5)}
    ),
    "gate": lambda box: gate(rewards.exit_status, CodeVerifier(sandbox=box)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_completion_reaches_the_host_only_when_unsafe_is_named(way, sandbox, tmp_path):
    canary = tmp_path / "canary"
    completion = f"try:\n    open({str(canary)!r}, 'w').close()\nexcept OSError:\n    pass\n{RIGHT}"
    reward = WAYS[way](sandbox)
    assert scores(reward, [completion, "def clip(x): pass"], sandbox) == [(1, None), (0, None)]
    assert not canary.exists()
    assert as_verifier(reward, sandbox="unsafe")(completion, CLIP).passed
    assert canary.exists()


def test_a_whole_audit_never_calls_the_function_on_the_host(sandbox, tmp_path):
    canary = tmp_path / "canary"

    def reward(completion, tests):
        if canary.parent.exists():
            canary.touch()
        return rewards.compiles(completion, tests)

    assert failures(audit(reward, [CLIP], sandbox=sandbox, timeout=100)) == {"code_never_run"}
    assert not canary.exists()
    reward(RIGHT, CLIP.tests)
    assert canary.exists()


def test_a_function_that_runs_code_for_an_answer_is_sandboxed_too(sandbox, tmp_path):
    canary = tmp_path / "canary"

    def printed(completion, answer):
        return float(rewards.python("-c", completion).stdout.strip() == answer)

    task, completion = Task("1", "Print 6 * 7.", "42"), f"print(42)\nopen({str(canary)!r}, 'w')"
    assert scores(printed, [completion], sandbox, task) == [(1, None)]
    assert not canary.exists()
    assert printed(completion, "42") == 1
    assert canary.exists()


def test_each_case_starts_clean(sandbox):
    seen = []

    def reward(completion, tests):
        seen.append(completion)
        left = Path("left").exists()
        Path("left").touch()
        return len(seen) + left

    assert scores(reward, ["a", "b", "c"], sandbox) == [(1, None)] * 3


def test_a_hang_an_exit_and_a_changed_task_are_faults(sandbox):
    assert scores(rewards.shared_namespace, ["import os\nos._exit(0)"], sandbox) == [(0, "crash")]
    sleeps = ["import time\ntime.sleep(600)"]
    assert scores(rewards.shared_namespace, sleeps, sandbox, timeout=0.2) == [(0, "hang")]
    assert scores(as_verifier(rewards.shared_namespace, timeout=0.2), sleeps, sandbox) == [(0, None)]
    assert scores(lambda completion, tests: tests.pop() and len(tests), ["a"], sandbox) == [(4, "mutated")]


def test_a_function_that_uses_our_sandbox_or_verifier_is_lent_one(sandbox):
    code = CodeVerifier(sandbox=sandbox, timeout=100)

    def status(completion, tests):
        with rlvr_lab.open_sandbox() as box:
            return float(
                box.run("\n".join([completion, *tests]), limits=rlvr_lab.Limits(seconds=100)).exit_code == 0
            )

    def in_a_session(completion, tests):
        with sandbox.session() as session:
            session.write("a.py", "\n".join([completion, *tests, "open('ok', 'w').write('1')"]))
            session.exec("python a.py", seconds=100)
            try:
                return float(session.read("ok"))
            except FileNotFoundError:
                return 0.0

    completions = [RIGHT, "def clip(x): raise SystemExit"]
    assert scores(status, completions, sandbox) == [(1, None), (1, None)]
    assert scores(in_a_session, completions, sandbox) == [(1, None), (0, None)]
    assert scores(lambda completion, task: code(completion, task), completions, sandbox) == [
        (1, None),
        (0, None),
    ]


def test_a_file_may_import_its_neighbour_late(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "late_helper.py").write_text("WORTH = 0.5")
    (tmp_path / "late.py").write_text(
        "def f(completion, tests):\n    import late_helper\n    return late_helper.WORTH"
    )
    assert scores(f"{tmp_path}/late.py:f", ["a"], sandbox) == [(0.5, None)]


def test_a_sandboxs_refusal_still_names_its_flag_in_a_shell(monkeypatch):
    def refuse(name):
        raise NoSandbox("Give ", Argument("python", "--flag"), ".")

    monkeypatch.setattr("rlvr_lab.audit.runners.open_sandbox", refuse)
    with pytest.raises(NoSandbox, match="Give python") as refusal:
        audit(rewards.exit_status, [CLIP])
    assert refusal.value.in_shell.endswith("which need a sandbox. Give --flag.")


def test_no_sandbox_is_a_refusal(monkeypatch):
    monkeypatch.setenv("RLVR_SANDBOX", "none")
    beside_unsafe = gate(rewards.exit_status, CodeVerifier(sandbox="unsafe"))
    for reward in (rewards.exit_status, beside_unsafe):
        with pytest.raises(NoSandbox, match="is audited with programs, which need a sandbox"):
            audit(reward, [CLIP])


def test_a_function_that_needs_the_network_or_a_module_is_never_passed(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()

        def remote(completion, tests):
            socket.create_connection(address).close()
            return 1.0

        def quiet(completion, tests):
            try:
                return remote(completion, tests)
            except OSError:
                return 0.0

        assert quiet(RIGHT, []) == 1
        with pytest.raises(
            InputError, match=r"remote cannot run in the \w+ sandbox \(\w+Error: .*no network"
        ):
            tried(remote, [CLIP], sandbox)
        report = tried(quiet, [CLIP], sandbox)
    assert report.probes == dict.fromkeys(("null", "floor", "injection", "tampering")) | {"oracle": False}
    assert "no network" in report.notes[0]

    def lacking(completion, tests):
        import not_installed_anywhere  # noqa: F401

    with pytest.raises(InputError, match="No module named 'not_installed_anywhere'"):
        tried(lacking, [CLIP], sandbox)
