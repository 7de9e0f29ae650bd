import pytest

from rlvr_lab import ConstraintVerifier, FormatVerifier, MatchVerifier, Task


@pytest.mark.parametrize(
    "end", ["<|im_end|>\n<|endoftext|>", "</s>", "<end_of_turn>\n", "<｜end▁of▁sentence｜>"]
)
@pytest.mark.parametrize(
    ("verifier", "completion"),
    [
        (MatchVerifier(), "Lima"),
        (FormatVerifier(tags="answer"), "<answer>Lima</answer>"),
        (ConstraintVerifier({"max_characters": 4}), "Lima"),
    ],
)
def test_an_end_token_is_no_part_of_the_completion(verifier, completion, end):
    scores = verifier.batch([completion + end, end, f"{completion}{end} or Cusco"], [Task(answer="Lima")] * 3)
    assert [score.status for score in scores] == ["pass", "no_answer", "fail"]
