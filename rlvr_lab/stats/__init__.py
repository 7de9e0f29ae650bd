"""Confidence intervals, paired verdicts and power. docs/statistics.md gives the method and its calibration.

scores     rewards as runs x tasks: copied runs, clusters of tasks, unscored attempts
intervals  where noise comes from, and the intervals of a difference, a mean and a count
power      what a design can detect, by formula and by simulation
verdict    `compare_scores`, and its result

SciPy takes most of a second to import, so each function imports it when first called.
"""

from rlvr_lab.stats.intervals import Estimate, Share, estimate, pass_at_k, share
from rlvr_lab.stats.power import Design
from rlvr_lab.stats.scores import Member
from rlvr_lab.stats.verdict import Comparison, compare_scores

__all__ = [
    "Comparison",
    "Design",
    "Estimate",
    "Member",
    "Share",
    "compare_scores",
    "estimate",
    "pass_at_k",
    "share",
]
