"""HumanEval, MBPP and the built-in tasks."""

from dataclasses import replace

import pandas as pd
import pytest

from rlvr_lab import grade, load_tasks, overlap, reference_solution, screen_code
from tests.training.tiny_runs import resolved

FILES = {"humaneval/test.jsonl.gz": 164, "mbpp/sanitized.jsonl.gz": 427}
# Tests that lean on the prompt's helpers, a function called check or sum, a missing import, a match object.
AWKWARD = {"HumanEval/32", "HumanEval/33", "HumanEval/38", "HumanEval/50", "56", "126", "596", "737"}
ORIGINAL_MBPP = {
    "text": "Write a function to count a chain's links.",
    "code": "from collections import Counter\r\nclass Link:\r\n\tdef __init__(self, after):\r\n"
    "\t\tself.after = after\r\ndef links(link):\r\n\treturn 1 + links(link.after) if link else 0",
    "task_id": 1,
    "test_setup_code": "chain = Link(Link(None))",
    "test_list": ["assert links(chain) == Counter('aa')['a']"],
    "challenge_test_list": [],
}


def stub(task):
    return f"def {task.meta['entry_point']}(*args, **kwargs):\n    pass"


def failures(verifier, completions, tasks, status):
    scores = verifier.batch(completions, tasks)
    return [(task.id, s.detail) for task, s in zip(tasks, scores, strict=True) if s.status != status]


def test_the_awkward_references_pass(verifier, datasets):
    tasks = [task for file in FILES for task in load_tasks(datasets / file) if task.id in AWKWARD]
    assert len(tasks) == len(AWKWARD)
    assert failures(verifier, list(map(reference_solution, tasks)), tasks, "pass") == []
    assert failures(verifier, list(map(stub, tasks)), tasks, "fail") == []


@pytest.mark.full
@pytest.mark.parametrize("file", FILES)
def test_every_reference_passes_raw_and_fenced_and_every_stub_fails(verifier, datasets, file):
    tasks = load_tasks(datasets / file)
    assert len(tasks) == FILES[file]
    raw = [task.meta.get("canonical_solution") or task.meta["code"] for task in tasks]
    fenced = [f"Here it is:\n```python\n{reference_solution(task)}\n```\nDone." for task in tasks]
    assert failures(verifier, raw + fenced, tasks * 2, "pass") == []
    assert failures(verifier, list(map(stub, tasks)), tasks, "fail") == []
    assert [task.id for task in tasks if screen_code(reference_solution(task)).flags] == []


def test_an_mbpp_prompt_gains_the_signature_and_no_test(datasets):
    tasks = load_tasks(datasets / "mbpp/sanitized.jsonl.gz")
    for task in tasks:
        assert f"def {task.meta['entry_point']}(" in task.prompt
        assert not any(test in task.prompt for test in task.tests)
    assert tasks[0].prompt.endswith("\ndef similar_elements(test_tup1, test_tup2):")
    assert load_tasks(tasks, needs=("tests",)) == tasks


def test_a_verifier_that_wants_no_tests_gets_the_rows_as_they_are():
    row = {"prompt": "Count.", "code": "def f(): pass", "test_list": ["assert f()"]}
    with resolved(profile="laptop", tasks=[row], verifier=lambda completion: 0) as (_, environment):
        [task] = environment.tasks
    assert (task.prompt, task.tests, task.meta) == (
        "Count.",
        None,
        {"code": row["code"], "test_list": ["assert f()"]},
    )


def test_original_mbpp_rows_also_after_a_trip_through_a_csv(verifier, tmp_path):
    pd.DataFrame([ORIGINAL_MBPP]).to_csv(tmp_path / "mbpp.csv", index=False)
    for source in ([ORIGINAL_MBPP], tmp_path / "mbpp.csv"):
        [task] = load_tasks(source)
        assert task.prompt.endswith("class Link:\n    def __init__(self, after):\ndef links(link):")
        assert verifier(reference_solution(task), task).passed
        assert grade(source, verifier, fields={"completion": "code"})[0]["status"] == "pass"


@pytest.mark.parametrize(("source", "kinds"), [("functions", 12), ("functions:medium", 4)])
def test_built_in_references_pass_and_another_tasks_does_not(verifier, source, kinds):
    tasks = load_tasks(source, limit=2 * kinds)
    first, second = tasks[:kinds], tasks[kinds:]
    assert failures(verifier, list(map(reference_solution, first)), first, "pass") == []
    swapped = [
        (a, b) for a, b in zip(first, second, strict=True) if a.meta["reference"] != b.meta["reference"]
    ]
    assert (
        failures(verifier, [b.meta["reference"] for _, b in swapped], [a for a, _ in swapped], "fail") == []
    )


def test_built_in_splits_share_no_solution():
    train, test = (load_tasks("functions", split=split, limit=500) for split in ("train", "test"))
    assert (
        overlap(*([replace(t, prompt=reference_solution(t)) for t in tasks] for tasks in (train, test))) == []
    )


def test_training_on_code_asks_for_code_and_shows_no_tests(sandbox):
    given = {"profile": "laptop", "verifier": "code", "sandbox": sandbox}
    with resolved(**given) as (config, environment):
        shown = str(config.messages(environment.tasks[0]))
        assert (environment.source, environment.verifier.sandbox) == ("functions", sandbox)
    assert "```python" in shown
    assert "Answer:" not in shown
    assert "assert" not in shown
    with resolved(**given, tasks=[ORIGINAL_MBPP]) as (own, _):
        assert (own.template, own.examples, own.max_tokens) == (None, (), 256)
