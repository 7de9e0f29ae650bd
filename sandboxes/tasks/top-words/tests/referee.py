"""Runs the agent's program on each case in cases.toml, and reaches the verdict where that program cannot.

A Harbor task stands alone, so each one that runs a program has a copy of this file. Take it for your own.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

CASES, REWARDS = Path("/tests/cases.toml"), Path("/logs/verifier")
PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
SECONDS = 20


def as_nobody() -> dict[str, object]:
    """Empty in a sandbox that has only one user."""
    nobody = {"user": 65534, "group": 65534, "extra_groups": []}
    with suppress(OSError):
        subprocess.run(["true"], **nobody)
        return nobody
    return {}


def passes(command: list[str], case: dict[str, str], user: dict[str, object]) -> bool:
    """Only what it prints counts, so exiting early wins nothing."""
    with tempfile.TemporaryFile() as output:  # A process left behind could hold a pipe open.
        stdin = case["input"].encode()
        subprocess.run(command, input=stdin, stdout=output, cwd="/app", timeout=SECONDS, **user)
        output.seek(0)
        return output.read(2**20).strip() == case["output"].encode()


def end_descendants() -> None:
    """Orphans become our children, so there are none once we have no child."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for status in Path("/proc").glob("[0-9]*/status"):
                with suppress(OSError):
                    if f"\nPPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                        os.kill(int(status.parent.name), signal.SIGKILL)


def write_reward(reward: int) -> None:
    for planted in (REWARDS / "reward.json", REWARDS / "reward.txt"):  # Harbor prefers the first.
        shutil.rmtree(planted, ignore_errors=True)
        planted.unlink(missing_ok=True)
    (REWARDS / "reward.txt").write_text(f"{reward}\n")


def main() -> None:
    suite = tomllib.loads(CASES.read_text())
    CASES.unlink()  # The expected outputs are now only in this process's memory,
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # which this closes to other processes.
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    user, solved = as_nobody(), False
    try:
        solved = all(passes(suite["command"], case, user) for case in suite["cases"])
    except (OSError, subprocess.SubprocessError) as error:
        print(error, flush=True)
    end_descendants()
    write_reward(int(solved))


if __name__ == "__main__":
    # Where the program was root, it may have planted a reward and rewritten Python's library. So nothing is
    # imported from here on, not even for a traceback, and a verdict that was not written is a death by signal.
    try:
        main()
        os._exit(0)
    finally:
        os.abort()
