"""Intervals, paired verdicts and power. docs/statistics.md gives the method and its calibration.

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
