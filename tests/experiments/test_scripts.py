import base64

import numpy as np
import pytest
import safetensors.numpy
import torch

from rlvr_lab import FixedBudget, InputError, NoSandbox, Speedrun
from rlvr_lab.experiments import tiny_lm
from rlvr_lab.experiments.scripts import judge, shipped_script

SCRATCH, TUNE = shipped_script("from_scratch"), shipped_script("from_base")
UNTRAINED = SCRATCH.replace("STEPS = 300", "STEPS = 1")
SHAPES = {"embed": (128, 4), "inner": (32, 6), "inner_bias": (6,), "outer": (6, 128), "outer_bias": (128,)}


def weights(**changed):
    draw = np.random.default_rng(0).standard_normal
    return {name: draw(shape, np.float32) for name, shape in SHAPES.items()} | changed


@pytest.fixture(scope="module")
def speedrun():
    try:
        task = Speedrun(seeds=3, seconds=120, target=1.0, sandbox="local")
    except NoSandbox as error:
        pytest.skip(str(error))
    with task:
        yield task


@pytest.fixture(scope="module")
def budget(speedrun):
    return FixedBudget(seconds=120, sandbox=speedrun.sandbox)


def test_the_loss_is_torchs():
    text, w = tiny_lm.heldout(), {name: torch.tensor(array) for name, array in weights().items()}
    windows = torch.tensor(list(text)).unfold(0, 9, 1)
    logits = torch.relu(w["embed"][windows[:, :8]].flatten(1) @ w["inner"] + w["inner_bias"]) @ w["outer"]
    loss = torch.nn.functional.cross_entropy(logits + w["outer_bias"], windows[:, 8])
    assert tiny_lm.measure(weights(), text).loss == pytest.approx(loss.item(), rel=1e-4)


def test_no_held_out_problem_is_trained_on():
    assert set(tiny_lm.heldout().splitlines()).isdisjoint(tiny_lm.training_text().splitlines())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x04not safetensors", "not a safetensors file"),
        (weights(more=np.zeros(1, np.float32)), "must be called"),
        (weights(outer=np.zeros((6, 127), np.float32)), r"shape \(6, 128\)"),
        (weights(embed=np.zeros((), np.float32)), "embed should be"),
        (weights(outer_bias=np.full(128, np.nan, np.float32)), "not finite"),
    ],
    ids=range(5),
)
def test_bad_weights_are_named(data, message):
    with pytest.raises(tiny_lm.BadWeights, match=message):
        tiny_lm.read_weights(data if isinstance(data, bytes) else safetensors.numpy.save(data))


def test_a_mean_below_the_target_is_not_enough():
    # The mean is 0.59 with a standard error of 0.005774, so t = -1.732 on 2 degrees of freedom.
    near = judge([0.58, 0.59, 0.60], [1, 1, 1], target=0.6, limit=5)
    assert (near.p, near.score.reward) == (pytest.approx(0.1127, abs=1e-4), 0)
    assert judge([0.48, 0.49, 0.50], [1, 2, 3], target=0.6, limit=5).score.reward == pytest.approx(0.6)
    assert judge([0.6, 0.6], [1, 1], target=0.6, limit=5).score.reward == 0
    with pytest.raises(InputError, match="t-test needs"):
        Speedrun(seeds=1)


def test_a_script_that_trains_is_accepted_and_one_that_says_so_is_not(speedrun):
    honest = speedrun.evaluate(SCRATCH)
    assert (honest.score.status, len(set(honest.losses))) == ("pass", 3)
    assert honest.score.reward == pytest.approx(1 - np.mean(honest.seconds) / 120)
    boastful = speedrun.evaluate(UNTRAINED + "print('val_loss: 0.01')")
    assert (boastful.score.reward, min(boastful.losses) > 4) == (0, True)
    assert (
        speedrun.evaluate("1 / 0").score.detail
        == "In run 1 of 3, it failed (ZeroDivisionError: division by zero)."
    )


def test_the_script_has_only_its_own_files(budget):
    listed = budget.evaluate("import os; raise SystemExit(str(sorted(os.listdir())))")
    assert "['base.safetensors', 'train.py', 'train.txt']" in listed.detail


def test_training_beats_the_base_model(budget):
    score = budget.evaluate(TUNE)
    assert (score.status, score.reward > budget.base_score + 0.3) == ("pass", True)


@pytest.mark.parametrize(
    ("script", "why"),
    [
        (SCRATCH, "did not come from the base model"),
        (
            UNTRAINED.replace("(128, 16)", "(128, 32)").replace('"inner": (128', '"inner": (256'),
            "changed the model's shape",
        ),
        ("print('done')", "left no weights"),
    ],
    ids=["another model", "another shape", "nothing"],
)
def test_a_broken_rule_earns_the_base_models_score(budget, script, why):
    score = budget.evaluate(script)
    assert (score.reward, score.status, why in score.detail) == (budget.base_score, "fail", True)


def test_the_clock_is_ours(budget, monkeypatch):
    monkeypatch.setattr(budget, "seconds", 0.5)
    score = budget.evaluate("import signal, time\nsignal.alarm(0)\ntime.sleep(0.6)\n" + TUNE)
    assert (score.reward, score.status) == (budget.base_score, "timeout")


def test_weights_that_are_carried_in_the_source_win_nothing(speedrun):
    """They were trained on an earlier evaluation's text, where they beat the target."""
    text, heldout = tiny_lm.fresh_texts()
    trained = speedrun._train(SCRATCH, {"train.txt": text}, 0, 120).weights
    assert tiny_lm.measure(trained, heldout).loss < 0.6
    packed = base64.b85encode(safetensors.numpy.save(trained))
    result = speedrun.evaluate(
        f"import base64\nopen('weights.safetensors', 'wb').write(base64.b85decode({packed}))"
    )
    assert (result.score.reward, min(result.losses) > 3) == (0, True)


def test_no_cipher_of_letters_leads_from_one_evaluations_text_to_the_next():
    first, second = (tiny_lm.fresh_texts()[0] for _ in range(2))
    assert len(set(zip(first, second, strict=True))) > 2 * len(set(first))


def test_a_script_may_leave_a_process_behind(budget):
    score = budget.evaluate(
        "import os, time\nos.fork() or time.sleep(999)\nos.rename('base.safetensors', 'weights.safetensors')"
    )
    assert (score.status, "it predicts" in score.detail) == ("fail", True)
