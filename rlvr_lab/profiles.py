"""The three sizes at which lessons and training run."""

import os

from rlvr_lab.errors import InputError

PROFILES = ("smoke", "laptop", "gpu")
SMOKE_ADVICE = 'The smoke profile only checks that the code runs. For a result, set PROFILE = "laptop".'


def choose_profile(asked: str | None) -> str:
    """The one asked for, or else the one in `RLVR_PROFILE`, or else `laptop`."""
    profile = asked or os.environ.get("RLVR_PROFILE") or "laptop"
    if profile not in PROFILES:
        raise InputError(f"There is no profile {profile!r}. Choose from: {', '.join(PROFILES)}.")
    return profile
