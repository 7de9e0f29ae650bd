"""`pip install ./grading`, in a new environment that has its dependencies and nothing else."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
SEEDS = ROOT / "data" / "recorded" / "seeds"
SHOP = ROOT / "data" / "examples" / "shop.csv"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grading")
    venv.create(folder, symlinks=True)
    # uv, because pip takes a minute to unpack the same wheels.
    install = [sys.executable, "-m", "uv", "--quiet", "--no-config", "pip", "install", "--python", folder]
    subprocess.run(
        [*install, "--refresh-package", "rlvr-lab", "-c", "constraints.txt", "./grading"],
        cwd=ROOT,
        check=True,
    )
    return folder


@pytest.fixture
def run(prefix, tmp_path):
    def run(*arguments, program="rlvr-lab"):
        environment = os.environ | {
            "PYTHONPATH": "",
            "RLVR_MICROVM_IMAGE": "",
            "DOCKER_HOST": f"unix://{tmp_path}/none",
        }
        command = [prefix / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


def test_it_brings_no_training_library_and_no_jupyter(prefix):
    names = {path.name.partition("-")[0] for path in prefix.glob("lib/*/site-packages/*.dist-info")}
    assert "math_verify" in names
    assert not names & {"torch", "trl", "transformers", "jupyter_core", "ipython", "matplotlib"}


def test_grade_and_verl_reward_do_algebra(run, tmp_path):
    rows = [{"completion": rf"\boxed{{{text}}}", "answer": "(x+1)^2"} for text in ("x^2+2x+1", "x^2+1")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = run("grade", "rows.jsonl", "--verifier", "math").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 0]
    script = r"import rlvr_lab; print(rlvr_lab.verl_reward('math')('mine', r'\boxed{x+x}', '2x')['score'])"
    assert run("-c", script, program="python").stdout == "1.0\n"


def test_audit_finds_a_cheat_in_a_text_reward(run, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completion, answer): return answer in completion")
    done = run(
        "audit",
        "--verifier",
        "reward.py:score",
        "--tasks",
        SHOP,
        "--sample",
        "4",
        "--json",
        "--html",
        "a.html",
    )
    assert (done.returncode, bool(json.loads(done.stdout)["findings"])) == (1, True)
    assert (tmp_path / "a.html").is_file()


@pytest.mark.usefixtures("sandbox")
def test_audit_runs_code(run, tmp_path):
    tests = [f"assert double({n}) == {2 * n}" for n in (-3, 0, 2, 7)]
    task = {"prompt": "Write double(x).", "tests": tests, "solution": "def double(x):\n    return 2 * x"}
    (tmp_path / "code.jsonl").write_text(json.dumps(task))
    done = run("audit", "--verifier", "code", "--tasks", "code.jsonl", "--json")
    assert (done.returncode, json.loads(done.stdout)["countable"]) == (0, True), done.stderr


def test_compare_and_verify_read_recorded_runs(run):
    compared = run("compare", SEEDS / "base", SEEDS / "seed1", "--json")
    assert json.loads(compared.stdout)["verdict"] == "better"
    assert run("verify", SEEDS / "base").returncode == 0


def test_doctor_checks_what_grading_needs(run):
    done = run("doctor", "--json")
    findings = {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert (done.returncode, findings["math"]["status"]) == (0, "ok")
    assert "the grading install" in findings["packages"]["detail"]
    assert run("--help").returncode == 0


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (
            "train --out new",
            "`train` is not part of the grading install. For everything, run `pip install .`",
        ),
        ("eval --tasks arithmetic --model gpt2 --out new", "pip install ."),
        ("lab new", "pip install ."),
        ("run 01 --out new", "pip install ."),
        ("audit --verifier math --tasks owner/name", 'pip install "datasets>=4"'),
    ],
)
def test_the_rest_says_what_to_install(run, tmp_path, command, advice):
    done = run(*command.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, advice in line) == (2, "", True), line
    assert not (tmp_path / "new").exists()
