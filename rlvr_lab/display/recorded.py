"""Results that take too long for a lesson. Each folder says which command and hardware made it."""

from pathlib import Path

from rlvr_lab.installation import shipped


def recorded(name: str) -> Path:
    return shipped("data") / "recorded" / name
