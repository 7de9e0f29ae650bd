"""Verifiers: from a completion and a task to a Score. Read `score` and `base` first.

Built in     math, code, match, format, constraints, gym, judge; `combine` makes one reward of several
Using one    spec (names, files and functions), grading, adapters (TRL, veRL), identity, usage

The rest runs a user's own reward:

function                    calls it, and makes a Score of whatever happens
guard, faults               its time limit, its sandbox, and whose fault an exception is
host, guest, serialize      a call of it inside a sandbox
isolation                   a call of it in a worker process, from the pool of `workers` and `supervisor`
siblings                    loads its file
reach, inputs, fingerprint  read its code, to see what it executes, what it reads and whether it has changed
"""

from rlvr_lab.verifiers.adapters import trl_reward, trl_rewards, verl_reward
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.code import CodeVerifier, screen_code
from rlvr_lab.verifiers.combine import all_of, gate, weighted
from rlvr_lab.verifiers.constraints import ConstraintVerifier
from rlvr_lab.verifiers.format import FormatVerifier
from rlvr_lab.verifiers.function import reward_info, reward_range
from rlvr_lab.verifiers.grading import Agreement, agreement, grade
from rlvr_lab.verifiers.gym import GymVerifier
from rlvr_lab.verifiers.judge import JudgeVerifier
from rlvr_lab.verifiers.match import MatchVerifier
from rlvr_lab.verifiers.math import MathVerifier
from rlvr_lab.verifiers.score import Score, Status
from rlvr_lab.verifiers.spec import as_verifier

__all__ = [
    "Agreement",
    "CodeVerifier",
    "ConstraintVerifier",
    "FormatVerifier",
    "GymVerifier",
    "JudgeVerifier",
    "MatchVerifier",
    "MathVerifier",
    "Score",
    "Status",
    "Verifier",
    "agreement",
    "all_of",
    "as_verifier",
    "gate",
    "grade",
    "reward_info",
    "reward_range",
    "screen_code",
    "trl_reward",
    "trl_rewards",
    "verl_reward",
    "weighted",
]
