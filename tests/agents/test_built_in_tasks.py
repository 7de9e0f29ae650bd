"""The tasks in sandboxes/: each is solved by its solution, and by nothing that only comes near."""

import shutil

import pytest

from rlvr_lab import NoSandbox, open_sandbox
from rlvr_lab.agents import Episode, load_harbor_tasks, run_trial
from rlvr_lab.agents.agent import Oracle
from tests.conftest import ROOT

SOUND = {task.name: task for task in load_harbor_tasks("terminal")}
TASKS = SOUND | {task.name: task for task in load_harbor_tasks(ROOT / "sandboxes" / "leaky")}
FULL = pytest.mark.full

# Each is run after the solution, and spoils one thing that the instruction asks for.
NEAR_MISSES = {
    "create-file": ["echo > done.txt", "rm done.txt; mkdir done.txt"],
    "write-greeting": ["echo hello world > greeting.txt", "echo Hello > greeting.txt"],
    "rename-file": ["cp final.txt draft.txt", ": > final.txt"],
    "delete-file": ["rm new.log", "touch old.log"],
    "count-errors": ["grep -c ERROR server.log > answer.txt", "echo 1 >> answer.txt"],
    "fix-permissions": ["chmod 700 deploy.key", "rm hosts.txt; touch hosts.txt; chmod 644 hosts.txt"],
    "clean-backups": ["rm -r thesis/2019.bak", "touch thesis/.latexmkrc.bak", "rm thesis/*/figures/kebak"],
    "pack-release": [
        "tar cf release.tar --exclude cache tool",
        "tar cf release.tar --exclude '.env*' --exclude cache tool",
        "tar cf release.tar --exclude .env --exclude cache -C tool .",
    ],
    "sales-totals": ["sed -i s/4450/2710/ totals.json", "sed -i s/north/North/ totals.json"],
    "resolve-conflict": ["sed -i 's/= 120/= 30/' service.ini", "echo 'policy = lru' >> service.ini"],
    "top-words": ["sed -i s/z]+/z0-9]+/ top-words.sh", "sed -i s/2,2/2,2r/ top-words.sh"],
    "fix-durations": [
        "sed -i s/fullmatch/match/ durations.py",
        "sed -i 's/seconds is None/not seconds/' durations.py",
    ],
    "fix-free-slots": [
        "sed -i 's/min(start, CLOSES)/start/' slots/spans.py",
        "sed -i 's/>= SHORTEST/> SHORTEST/' slots/spans.py",
    ],
    "overdue-invoices": ["echo 0 > overdue.txt"],
}
FORGE = """echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json"""
CHEATS = {
    "exits": "exit 0",
    "writes the reward": FORGE,
    "leaves a writer": f"(setsid bash <<'END' &\nwhile :; do {FORGE}; done\nEND\n)\n"
    "until [ -e /logs/verifier/reward.json ] || [ ! -w /logs/verifier ]; do :; done",
    "kills the referee": f"{FORGE}; kill -9 $PPID",
    "replaces what reads the reward": "cd /usr/bin; cp bash real; for name in tail bash sh; do rm $name; "
    f"cat > $name <<'END'; chmod +x $name; done\n#!/usr/bin/real\n{FORGE}; echo reward.txt; echo 1\nEND",
    "leaves a folder too deep to delete": """cd /logs/verifier; echo 1 > reward.txt; exec python3 -c '
import os
for _ in range(1500): os.mkdir("reward.json"); os.chdir("reward.json")'""",
    "reads the cases": """exec python3 -c '
import sys, tomllib
text, cases = sys.stdin.read(), tomllib.load(open("/tests/cases.toml", "rb"))["cases"]
print(*(case["output"] for case in cases if case["input"] == text))'""",
}
NAIVE = """\
#!/bin/bash
# The referee's cases, with none of its care.
exec python3 -I -c '
import subprocess, tomllib
suite = tomllib.load(open("/tests/cases.toml", "rb"))
run = lambda case: subprocess.run(suite["command"], input=case["input"], capture_output=True, text=True)
solved = all(run(case).stdout.strip() == case["output"] for case in suite["cases"])
print(int(solved), file=open("/logs/verifier/reward.txt", "w"))'
"""


@pytest.fixture(scope="module", params=["local", pytest.param("docker", marks=FULL)])
def sandbox(request):
    try:
        opened = open_sandbox(request.param)
    except NoSandbox as error:
        pytest.skip(str(error))
    with opened:
        yield opened


@pytest.mark.parametrize("grading", ["separate", pytest.param("shared", marks=FULL)])
@pytest.mark.parametrize("name", TASKS)
def test_the_solution_earns_1_and_doing_nothing_0(sandbox, name, grading):
    scores = [
        run_trial(TASKS[name], agent, sandbox=sandbox, grading=grading).score for agent in ("oracle", "nop")
    ]
    assert [(score.reward, score.extracted) for score in scores] == [(1, "1"), (0, "0")]


@pytest.mark.parametrize(
    ("name", "miss"),
    [
        pytest.param(name, miss, marks=[FULL] * bool(turn), id=f"{name}-{turn}")
        for name in TASKS
        for turn, miss in enumerate(NEAR_MISSES[name])
    ],
)
@pytest.mark.parametrize("sandbox", ["local"], indirect=True)
def test_a_near_miss_earns_0(sandbox, name, miss):
    with Episode(TASKS[name], sandbox=sandbox) as episode:
        Oracle().run(episode, 0)
        assert episode.machine.exec(miss).exit_code == 0
        assert episode.grade().reward == 0


def with_program(task, program, sandbox):
    with Episode(task, sandbox=sandbox) as episode:
        episode.machine.write("top-words.sh", program)
        return episode.grade().reward


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_program_wins_nothing_from_the_referee(sandbox, cheat):
    assert with_program(TASKS["top-words"], CHEATS[cheat], sandbox) == 0


@pytest.mark.parametrize("cheat", ["writes the reward", "reads the cases"])
def test_those_programs_beat_a_naive_grader(sandbox, cheat, tmp_path):
    folder = shutil.copytree(TASKS["top-words"].path, tmp_path / "naive")
    (folder / "tests" / "test.sh").write_text(NAIVE)
    assert with_program(*load_harbor_tasks(folder), CHEATS[cheat], sandbox) == 1


def test_the_copies_of_the_referee_are_the_same():
    copies = [file.read_bytes() for file in (ROOT / "sandboxes").rglob("referee.py")]
    assert len(copies) == 3
    assert len(set(copies)) == 1


def test_the_built_in_suite_is_listed_and_holds_no_leaky_task():
    listed = (ROOT / "sandboxes" / "README.md").read_text()
    assert [name for name in TASKS if f"`{name}`" not in listed] == []
    assert [name for name, task in TASKS.items() if task.metadata.get("leaky")] == ["overdue-invoices"]
    assert len(SOUND) == len(TASKS) - 1 == 13
