import pickle
import warnings

import pytest

from rlvr_lab import JudgeVerifier, Score, Task, all_of, as_verifier, gate, reward_range, weighted
from rlvr_lab.verifiers.identity import describe_verifier

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TASK = Task(answer="4")
COMPLETIONS = [r"\boxed{4}", "Answer: 4", r"\boxed{5}", "Answer: 5", ""]


def verdicts(verifier, completions=COMPLETIONS):
    return [(s.reward, s.status) for s in verifier.batch(completions, [TASK] * len(completions))]


def tidy(completion):
    return completion.endswith("}")


@reward_range(-1, 10)
def points(completion):
    return 10 if "4" in completion else -1


def test_gate_and_all_of():
    wanted = [(1, "pass"), (0, "fail"), (0, "fail"), (0, "fail"), (0, "no_answer")]
    for verifier in (gate("format", "math"), all_of("format", "math")):
        assert verdicts(pickle.loads(pickle.dumps(verifier))) == wanted
        assert verifier("Answer: 4", TASK).parts == {"format": 0, "math": 1}
        assert verifier("untidy", Task()).status == "error"
        assert (verifier.needs, verifier.purpose) == (("answer",), "correctness")
    assert list(all_of("format", "format", tidy).components()) == ["format", "format_2", "tidy"]


def test_a_gate_passes_partial_credit_on_and_is_no_shelter_from_a_penalty():
    assert verdicts(gate("format", lambda completion: 0.5), COMPLETIONS[:2]) == [
        (0.5, "partial"),
        (0, "fail"),
    ]
    assert verdicts(all_of("format", lambda completion: 0.5), COMPLETIONS[:1]) == [(0, "fail")]
    assert [reward for reward, _ in verdicts(gate("format", points))] == [10, 0, -1, -1, -1]


def test_nested_parts_are_logged_and_an_opinion_marks_the_whole(tmp_path):
    reward = weighted({"correct": (gate("format", all_of("math", "match")), 0.9), "tidy": (tidy, 0.1)})
    assert reward("Answer: 4", TASK).parts == {
        **{"correct": 0, "correct/format": 0, "tidy": 0},
        **{"correct/all_of": 1, "correct/all_of/math": 1, "correct/all_of/match": 1},
    }
    assert reward.verifiable
    assert not all_of(reward, gate("math", JudgeVerifier("Is kind.", model="unused"))).verifiable
    (tmp_path / "r.py").write_text(
        "import rlvr_lab as r\nreward = r.gate('math', r.JudgeVerifier('Is kind.', model='unused'))"
    )
    loaded = as_verifier(f"{tmp_path / 'r.py'}:reward")
    assert (loaded.verifiable, list(loaded.components())) == (False, ["math", "judge"])


def test_a_weighted_reward_is_described_as_saved_runs_expect():
    math = {"name": "math", "last_number": False, "timeout": 2.0, "tolerance": 0.0, "weight": 0.9}
    assert describe_verifier(weighted({"correct": ("math", 0.9)})) == {
        "name": "weighted",
        "parts": {"correct": math},
    }


def format_reward(completions, **kwargs):
    return [1.0] * len(completions)


def solves(completion, answer):
    return answer in completion


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ({"a": ("math", 0.4), "b": ("format", 0.6)}, "outrank a right one: b is worth 0.6, and a is worth 0.4"),
        ({"a": ("match", 1), "b": ("format", 1)}, "tie with"),
        ({"a": ("math", 0.4), "b": ("format", 0.3), "c": (tidy, 0.3)}, r"b \+ c is worth 0.6"),
        ({"a": (solves, 0.3), "b": (format_reward, 0.7)}, "outrank"),
        ({"a": ("math", 0.9), "b": (points, 0.1)}, "b is worth 1.1"),
        ({"a": ("math", 1), "b": (tidy, -2)}, "b is worth 2"),
        ({"a": (weighted({"x": ("math", 0.6), "y": ("format", 0.4)}), 0.8), "b": (tidy, 0.2)}, "a/x is worth 0.48"),
    ],
)  # fmt: skip
def test_weights_that_let_a_wrong_answer_win_are_warned_of(parts, says):
    with pytest.warns(UserWarning, match=says) as caught:
        weighted(parts)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("form", ["format", tidy])
@pytest.mark.parametrize("weight", [0, 0.1, 0.49, 0.5, 0.51, 0.9])
def test_the_warning_comes_exactly_when_a_wrong_completion_does_as_well(form, weight):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rewards = verdicts(weighted({"correct": ("math", 1 - weight), "format": (form, weight)}))
    assert len(caught) == (rewards[2][0] >= rewards[1][0])


def test_no_alarm_without_both_sorts_of_part():
    assert verdicts(weighted({"a": ("format", 0.5), "b": (tidy, 0.5)}))[0] == (1, "pass")
    assert verdicts(weighted({"a": ("math", 0.2), "b": (solves, 0.8)}))[0] == (1, "pass")


def test_partial_credit_is_caught_when_it_happens_and_only_once():
    def tests_passed(completion, answer):
        return Score(1.0, "pass") if answer in completion else Score(0.95, "partial")

    reward = weighted({"tests": (tests_passed, 0.9), "format": ("format", 0.1)})
    with pytest.warns(UserWarning, match="0.955 against 0.9"):
        verdicts(reward)
    verdicts(reward)
