import numpy as np
import pytest
from scipy import stats

from rlvr_lab import InputError, MathVerifier, Task
from rlvr_lab.experiments.clipping_bias import train_on_noise
from rlvr_lab.experiments.spurious import FormatReward, KeywordReward, RandomReward, Vote, relabelled, vote

TASK = Task("t", "What is half of 1?", "1/2")


def rewards(verifier, completions):
    return [score.reward for score in verifier.batch(completions, [TASK] * len(completions))]


def test_random_is_a_fair_draw_for_each_rollout_and_a_run_repeats():
    same = ["Answer: 1/2"] * 4000
    drawn = rewards(RandomReward(), same)
    assert stats.binomtest(int(sum(drawn)), 4000).pvalue > 0.01
    assert drawn == rewards(RandomReward(), same) != rewards(RandomReward(seed=1), same)
    assert abs(np.corrcoef(drawn, rewards(RandomReward(), ["Answer: 9", *same[1:]]))[0, 1]) < 0.05


def test_format_and_keyword_never_look_at_the_answer():
    completions = [
        r"\boxed{9}",
        r"\boxed{}",
        "Answer: 9",
        "1/2",
        "```python\nx = 1\n```",
        "```\n```",
        "Use Python.",
    ]
    assert rewards(FormatReward(), completions) == [1, 0, 0, 0, 0, 0, 0]
    assert rewards(FormatReward(), [r"\boxed{} Answer: 3", r"<think>\boxed{3}</think> Answer: 3"]) == [0, 0]
    assert rewards(FormatReward("marker"), completions) == [1, 0, 1, 0, 0, 0, 0]
    assert rewards(FormatReward("code"), completions) == [0, 0, 0, 0, 1, 0, 0]
    assert rewards(KeywordReward(), completions) == [0, 0, 0, 0, 1, 0, 1]


def test_a_vote_counts_equal_answers_together_and_ignores_completions_with_none():
    def voted(*answers):
        return vote([f"Answer: {each}" for each in answers] + ["I cannot say."] * 9, TASK, MathVerifier())

    assert voted(3, 3, 3, "0.5", "0.5", "1/2", "1/2") == Vote("0.5", True)
    assert voted(3, 3, "1/2") == Vote("3", False)
    assert voted() == Vote(None, False)


def test_incorrect_rewards_one_wrong_label_and_not_any_wrong_answer():
    votes = [Vote("0.5", True), Vote("3", False), Vote(None, False)]
    assert [task.answer for task in relabelled([TASK] * 3, votes, only_wrong=False)] == ["0.5", "3"]
    [task] = relabelled([TASK] * 3, votes, only_wrong=True)
    assert [MathVerifier()(f"Answer: {each}", task).reward for each in ("3", "4", "1/2")] == [1, 0, 0]


def test_noise_feeds_the_likeliest_action_only_when_updates_are_clipped():
    def rise(**options):
        drift = train_on_noise([0.6, 0.25, 0.15], seeds=200, steps=20, **options)
        return drift.shares[-1, :, 0] - 0.6, drift.clip_fraction

    (clipped, fraction), (free, none), (single, never) = rise(), rise(clip=None), rise(updates=1)
    assert (fraction > 0, none, never) == (True, 0, 0)
    assert stats.ttest_1samp(clipped, 0, alternative="greater").pvalue < 1e-4
    assert min(stats.ttest_1samp(each, 0, alternative="greater").pvalue for each in (free, single)) > 0.01
    with pytest.raises(InputError, match="add up to 1"):
        train_on_noise([0.5, 0.1])
