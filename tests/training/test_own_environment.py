"""An environment of the user's own, through `train` and then `evaluate`."""

from contextlib import nullcontext

import pytest

from rlvr_lab import InputError, LocalPolicy, State, compare, evaluate, ledger, preflight, train
from rlvr_lab.environments import Sampling
from rlvr_lab.training.episodes import token_rollouts
from tests.environments.test_own import Guessing, changed
from tests.training.tiny_runs import SETTINGS


def test_a_guessing_game_is_trained_on_and_evaluated(tmp_path, tiny_model):
    game = Guessing()
    shared = {"tasks": game, "holdout": 0.25, "device": "cpu", "watch": lambda *_: None}
    run = train(tmp_path / "run", model=tiny_model, **shared, **SETTINGS | {"steps": 2, "max_tokens": 4})
    assert (len(game.tasks), game.heldout, run.config["max_turns"]) == (16, (), 3)
    assert run.rollouts["tokens"].max() == 3 * 4
    assert run.info["attestation"]["weights"] != run.info["attestation"]["initial_weights"]
    assert ledger(run).sandbox_seconds == 0
    assert compare(run).verdict == "not_countable"

    after = evaluate(tmp_path / "after", model=run.path, baseline=tmp_path / "before", runs=2, **shared)
    assert set(after.per_task["id"]) == set(run.heldout["id"])
    assert (after.config["max_tokens"], after.overlap, after.scored) == (4, 0, 8)
    assert compare(after.baseline, after).verdict == "not_countable"


def test_the_tokens_spell_every_message_that_the_environment_wrote(tiny_model):
    def reset(self, task):
        return nullcontext(State(task, [{"role": "user", "content": "Begin."}]))

    game, policy = changed(reset=reset, is_won=lambda *_: False, max_turns=2), LocalPolicy(tiny_model)
    [episode] = token_rollouts(policy, game, game.tasks[:1], Sampling(2, 1.0), seed=0)
    shown = [token for token, own in zip(episode.completion_ids, episode.env_mask, strict=True) if not own]
    assert "Begin." in policy.tokenizer.decode(episode.prompt_ids)
    assert "system\nWrong.<|end|>\n<|start|>user\nAgain." in policy.tokenizer.decode(shown)


@pytest.mark.parametrize(
    "options",
    [
        {"verifier": "math"},
        {"heldout": "word_problems"},
        {"template": "{prompt}"},
        {"max_turns": 2},
        {"concurrency": 2},
        {"vllm": "server"},
        {"holdout": 0.5, "tasks": changed(heldout=Guessing().tasks[:1])},
    ],
)
def test_what_it_settles_is_refused(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` does not apply"):
        preflight(**{"tasks": Guessing()} | options)
