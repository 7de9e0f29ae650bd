"""Intervals, paired verdicts and power. docs/statistics.md gives the method and its calibration.

SciPy takes most of a second to import, so each function imports it when first called.
"""

from rlvr_lab.stats.clusters import Member
from rlvr_lab.stats.estimates import Estimate, estimate, pass_at_k
from rlvr_lab.stats.power import Design
from rlvr_lab.stats.result import Comparison
from rlvr_lab.stats.shares import Share, share
from rlvr_lab.stats.verdict import compare_scores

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
