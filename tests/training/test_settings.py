"""`train`, `preflight`, `TrainConfig` and the command agree on the settings."""

import inspect
from dataclasses import MISSING, fields

import numpy as np
import pytest

import rlvr_lab
from rlvr_lab import InputError, Thresholds, preflight, train
from rlvr_lab.cli import main
from rlvr_lab.settings import meanings
from rlvr_lab.training.config import TrainConfig
from rlvr_lab.training.recipes import EPISODES, RECIPES
from tests.training.tiny_runs import SETTINGS, TASKS, letters, resolved

KEYWORDS = inspect.signature(train).parameters


def test_preflight_takes_trains_keywords_but_for_those_of_a_running_run():
    own = inspect.signature(preflight).parameters
    assert dict(own) == {name: KEYWORDS[name] for name in own}
    assert KEYWORDS.keys() - own.keys() == {
        *("out", "strict", "audit", "allow_overlap", "accept_unscored", "processes", "thresholds", "watch")
    }
    assert meanings(preflight) == {name: meanings(train)[name] for name in own}


def test_a_keyword_shows_the_configs_default_unless_a_recipe_may_set_it():
    recipes = [*(recipe.settings for recipe in RECIPES.values()), *EPISODES.values()]
    left_open = {name: None for settings in recipes for name in settings}
    left_open |= {"examples": None, "trl_options": None, "template": "auto", "vllm": "auto"}
    for field in fields(TrainConfig):
        assert KEYWORDS[field.name].default == left_open.get(field.name, field.default) != MISSING, field.name


def test_a_preflights_bill_takes_the_keywords_of_cost_and_none_means_not_given(tiny_model):
    report = preflight(**SETTINGS, model=tiny_model, tasks=TASKS, verifier=letters, device="cpu")
    assert inspect.signature(report.bill).parameters == inspect.signature(rlvr_lab.cost).parameters
    assert report.bill(steps=None, throughput=None).seconds == report.seconds


def test_a_count_may_be_numpys_but_not_true():
    with resolved(tasks=TASKS, steps=np.int64(3), learning_rate=np.float32(0.5)) as (config, _):
        assert (repr(config.steps), repr(config.learning_rate)) == ("3", "0.5")
    with pytest.raises(InputError, match="steps is True"):
        preflight(tasks=TASKS, steps=True)


def test_a_threshold_may_be_infinite_but_not_negative_or_nan():
    assert Thresholds(runaway_length=float("inf")).runaway_length > 1e308
    for value in (-1, float("nan")):
        with pytest.raises(InputError, match=f"no_signal is {value}"):
            Thresholds(no_signal=value)


def test_each_flag_has_its_keywords_type_and_meaning(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert meanings(train)["lora_rank"] in " ".join(capsys.readouterr().out.split())

    def keep_and_stop(out, **keywords):
        given.update(keywords)
        raise KeyboardInterrupt

    given = {}
    monkeypatch.setattr(rlvr_lab, "train", keep_and_stop)
    flags = "--steps 3 --beta 1 --loss grpo --strict --no-audit --allow-network --pass-env A --field answer=a"
    assert main(["train", "--out", "run", *flags.split()]) == 130
    assert {name: repr(value) for name, value in given.items() if value != KEYWORDS[name].default} == {
        "steps": "3",
        "beta": "1.0",
        "loss": "'grpo'",
        "strict": "True",
        "audit": "False",
        "network": "True",
        "pass_env": "['A']",
        "fields": "{'answer': 'a'}",
    }
