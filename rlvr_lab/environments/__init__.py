"""What a policy is rolled out in. Read `base.py` (the protocol), `text.py` (its simplest form), then `rollout.py`."""

from rlvr_lab.environments.base import Environment, Rollout, Row, Sampling, State, timed
from rlvr_lab.environments.text import TextEnvironment

__all__ = ["Environment", "Rollout", "Row", "Sampling", "State", "TextEnvironment", "timed"]
