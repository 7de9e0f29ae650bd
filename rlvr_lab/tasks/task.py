"""A task: a prompt for the policy, and the ground truth that only the verifier sees.

That split is what makes a reward verifiable. The policy writes a completion from the prompt alone, and a
verifier scores it against the rest of the task:

    task = Task(prompt="What is 7 x 8?", answer="56")
    MathVerifier()("Answer: 56", task).reward  # 1.0

`load_tasks` turns every kind of source into a list of these, so no other code needs to know a file's format.
"""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""One turn of a chat, as in `{"role": "user", "content": "What is 7 x 8?"}`."""
Prompt = str | list[Message]


@dataclass(frozen=True)
class Task:
    """One problem. The policy is shown `prompt` and nothing else. Each verifier reads the fields it needs.

    Args:
        id: A name that is unique within its data set. Two evaluations are paired on it.
        prompt: The question, as text or as chat messages.
        answer: The reference answer. It is text, so `007`, `1/2` and `1,000` stay as they were written.
        tests: For a code task, the hidden tests: `assert` lines, a test script, or inputs and outputs.
        schema: For a format task, the JSON Schema that a completion must meet.
        constraints: For instruction following, the rules to keep, as in `{"max_words": 50}`.
        meta: Every other column of the task's row, such as its choices or a reference solution.
    """

    id: str = ""
    prompt: Prompt = ""
    answer: str | None = None
    tests: str | list[Any] | dict[str, Any] | None = None
    schema: str | dict[str, Any] | None = None
    constraints: str | list[Any] | dict[str, Any] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
