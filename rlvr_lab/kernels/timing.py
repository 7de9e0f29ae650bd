"""From clock readings to a speed-up with an interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

DRIFT = 1.1
"""Two processes differ by up to this factor on the same code, however long they are timed."""
_SHORTEST = 1e-6
_ASIDE_MARGIN = 1.5


@dataclass(frozen=True)
class Reading:
    """One call, in seconds."""

    inside: float
    """By the clock in the job, which the candidate shares a process with."""
    outside: float
    """By ours, from the word to start until the answer. It includes the way there and back."""
    used: float = 0.0
    """The CPU time of its process, from before it had the inputs until its output was copied. 0 with no supervisor."""
    aside: float = 0.0
    """By our clock, making the inputs and reading the output."""


def speedup(reference: Sequence[Reading], candidate: Sequence[Reading]) -> dict[str, Any]:
    """The median over pairs of calls that ran one after the other, so a slow moment costs both sides alike."""
    theirs, ours = (_believed(side, reference) for side in (reference, candidate))
    ratios = np.sort(theirs / ours)
    rank = _sign_test_rank(len(ratios))
    return {
        "speedup": float(np.median(ratios)),
        "low": float(ratios[rank]) / DRIFT,
        "high": float(ratios[-1 - rank]) * DRIFT,
        "reference_ms": 1000 * float(np.median(theirs)),
        "candidate_ms": 1000 * float(np.median(ours)),
        "iterations": len(ratios),
    }


def _believed(side: Sequence[Reading], reference: Sequence[Reading]) -> np.ndarray:
    """A job may claim any time. It is believed only down to each clock that it cannot reach.

    Those also count some work of ours, which the reference's readings measure.
    """
    way = np.quantile([each.outside - each.inside for each in reference], 0.9)
    # A call that waited for its core took longer than it ran, and says nothing of this.
    stopping = np.median([each.used - each.inside for each in reference if each.used > each.inside] or [0])
    usual = _ASIDE_MARGIN * np.quantile([each.aside for each in reference], 0.9)
    least = max(stopping / 2, _SHORTEST)  # Or the noise in what is subtracted would pass for speed.
    return np.array(
        [
            max(each.inside, each.outside - way, each.used - stopping, least)
            + (0 if stopping else max(0, each.aside - usual))
            for each in side
        ]
    )


def _sign_test_rank(count: int) -> int:
    """How many values to drop from each end, for a 95% interval on the median. SciPy is not needed on a GPU machine."""
    rank, ways, tail = 0, 1, 1
    while 40 * tail <= 2**count:
        ways = ways * (count - rank) // (rank + 1)
        rank, tail = rank + 1, tail + ways
    return max(0, rank - 1)
