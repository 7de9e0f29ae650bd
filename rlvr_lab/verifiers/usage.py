"""What grading has used in this thread, so that a run can keep a ledger.

The count is kept apart from the verifiers, so it also sees one that a user's own function calls.
"""

import threading
from collections import Counter

_this_thread = threading.local()


def counter() -> Counter[str]:
    return vars(_this_thread).setdefault("used", Counter())


def count_in(other: Counter[str]) -> None:
    """For a thread that works for another, whose `counter()` this is."""
    _this_thread.used = other


def spend(**amounts: float) -> None:
    """`sandbox_seconds` or `judge_tokens`."""
    counter().update(amounts)


def used() -> dict[str, float]:
    return dict(counter())
