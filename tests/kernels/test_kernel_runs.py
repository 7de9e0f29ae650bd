import shutil
from pathlib import Path

import pytest

from rlvr_lab import InputError, compare, cost, evaluate_kernel, ledger, load_run, verify
from rlvr_lab.kernels import KernelEvaluator, KernelResult, shipped_kernel
from rlvr_lab.kernels.device import KernelDevice


def test_a_suite_leaves_a_sealed_folder_with_a_ledger(tmp_path, warm, evaluator):
    out, options = tmp_path / "out", {"sandbox": warm, "device": "cpu", "iterations": 10}
    with pytest.raises(InputError, match="holds no candidate"):
        evaluate_kernel(["relu", "distance"], tmp_path, out=out, **options)
    assert not out.exists()

    shutil.copy(shipped_kernel("c", "relu"), tmp_path)
    suite = evaluate_kernel(["relu", "distance"], tmp_path, out=out, **options)
    run, used, stages = load_run(out), ledger(out), suite.results["relu"].seconds
    assert list(run.rollouts["outcome"]) == ["correct", "no_answer"]
    assert used.sandbox_seconds == pytest.approx(sum(stages.values()) - stages["wait"])
    assert used.bill(sandbox_price=3600).total == pytest.approx(used.sandbox_seconds)
    assert cost(like=out, prompts=20).seconds_per_step == pytest.approx(10 * used.seconds["evaluation"])
    assert verify(out).passed
    assert not any(str(tmp_path) in file.read_text() for file in out.glob("*.json*"))
    assert evaluate_kernel(["relu", "distance"], tmp_path, out=out, **options) == suite
    with pytest.raises(InputError, match=r"evaluator differed.*never overwritten"):
        evaluate_kernel(["relu", "distance"], tmp_path, out=out, **options | {"vary": False})
    (tmp_path / "distance.py").write_text("x = 1")
    with pytest.raises(InputError, match=r"candidates differed.*never overwritten"):
        evaluate_kernel(["relu", "distance"], tmp_path, out=out, **options)
    with pytest.raises(InputError, match="not an evaluation"):
        compare(out, out)


def test_repeating_a_run_tries_only_what_was_not_finished(tmp_path, evaluator, monkeypatch):
    right, lost = KernelResult("untimed", "", seconds={"check": 2.0}), KernelResult("fault", "", retry=True)
    endings, tried = iter([right, None, lost, KernelResult("not_run", ""), right]), []

    def evaluate(_, problem, source):
        tried.append(problem.name)
        if (ending := next(endings)) is None:
            raise KeyboardInterrupt
        return ending

    def run():
        names = ["relu", "distance", "matmul"]
        return evaluate_kernel(names, shipped_kernel("c"), out=tmp_path, sandbox=evaluator.sandbox)

    monkeypatch.setattr(KernelEvaluator, "evaluate", evaluate)
    monkeypatch.setattr(KernelDevice, "_describe", lambda *_: evaluator.machine)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert run().results["distance"] == lost
    assert load_run(tmp_path).info["status"] != "finished"
    assert list(run().results.values()) == [right, right, KernelResult("not_run", "")]
    assert tried == ["relu", "distance", "distance", "matmul", "distance"]
    assert (verify(tmp_path).passed, len(load_run(tmp_path).rollouts)) == (True, 3)


def test_results_of_unknown_candidates_are_neither_returned_nor_dropped(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "runs/formats/1-kernel", tmp_path / "out")
    with pytest.raises(InputError, match="does not say which candidates"):
        evaluate_kernel("relu", shipped_kernel("c", "relu"), out=out)
