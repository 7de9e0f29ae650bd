"""Exercises for lesson 09: which trials count, which files reach the grader, and which tokens are trained on."""

import posixpath
from collections.abc import Collection
from pathlib import PurePosixPath
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise


def _rate(endings: list[str], *, dropped: Collection[str]) -> float:
    return endings.count("passed") / sum(ending not in dropped for ending in endings)


def _inside(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def _total(logprobs: list[float], mask: list[int]) -> float:
    return sum(logprob for logprob, own in zip(logprobs, mask, strict=True) if own)


_NEVER, _AGENT, _TESTS = "no machine", "agent timed out", "tests hung"


def _draw_endings(rng: Random) -> Case:
    endings = rng.choices(["passed", "passed", "failed", _AGENT, _TESTS], k=rng.randint(1, 6))
    endings += [_NEVER] * rng.randint(0, 3)
    return (rng.sample(endings, len(endings)),)


def _draw_path(rng: Random) -> Case:
    """It ends in a file's name, since the statement leaves open whether the folder is inside itself."""
    folder = rng.choice(["/app", "/work", "/home/agent"])
    steps = rng.choices(["src", "..", ".", posixpath.basename(folder)], k=rng.randint(0, 3))
    return "/".join([rng.choice([folder, folder, f"{folder}2", "/etc"]), *steps, "a.txt"]), folder


def _draw_episode(rng: Random) -> Case:
    mask = [1, *rng.choices([0, 1], k=rng.randint(0, 6))]
    return [rng.randint(-20, 0) / 4 for _ in mask], rng.sample(mask, len(mask)), rng.randint(-8, 8) / 4


EXERCISES = [
    Exercise(
        "success_rate",
        lambda endings: _rate(endings, dropped=[_NEVER]),
        [
            (["passed", "failed"],),
            (["passed", "failed", _NEVER],),
            (["passed", _AGENT, "failed"],),
            (["passed", _TESTS, _TESTS, _TESTS],),
        ],
        {
            "You count a sandbox that never came up against the agent. Leave that trial out.": lambda e: (
                _rate(e, dropped=[])
            ),
            "You leave out hung tests, so an agent that expects to fail gains by hanging them.": lambda e: (
                _rate(e, dropped=[_NEVER, _TESTS])
            ),
            "You leave out the agent's own timeout, so stalling beats failing.": lambda e: _rate(
                e, dropped=[_NEVER, _AGENT]
            ),
            "You count only clean endings. The agent can cause both kinds of timeout, so they earn 0.": lambda e: (
                _rate(e, dropped=[_NEVER, _AGENT, _TESTS])
            ),
        },
        "Nothing that the agent can do takes a trial out of the count.",
        draw=_draw_endings,
    ),
    Exercise(
        "reaches_grader",
        lambda path, folder: _inside(posixpath.normpath(path), folder),
        [
            ("/app/answer.txt", "/app"),
            ("/app/src/main.py", "/app"),
            ("/bin/bash", "/app"),
            ("/apple/pie", "/app"),
            ("/app/../bin/bash", "/app"),
            ("/app/src/../answer.txt", "/app"),
        ],
        {
            "startswith takes /apple for part of /app, and does not see where .. leads.": lambda p, f: (
                p.startswith(f)
            ),
            "A path with .. in it can climb out. Tidy it first, with posixpath.normpath.": _inside,
            "/apple starts with /app, but is not inside it. Mind the slash.": lambda p, f: posixpath.normpath(
                p
            ).startswith(f),
            "Safe, but you refuse a path whose .. stays inside. Tidy it, and then look.": lambda p, f: (
                ".." not in p and _inside(p, f)
            ),
            "You take only the top of the folder. Its subfolders are the agent's work too.": lambda p, f: (
                posixpath.dirname(posixpath.normpath(p)) == f
            ),
        },
        "Copying real artifacts has one more way out to watch: a symbolic link.",
        edges={
            "What counts is where the path ends up, counted from the root.": [
                ("/bin/../app/a.txt", "/app"),
                ("/app/../app/a.txt", "/app"),
                ("/app/../apple/pie", "/app"),
                ("/tmp/app/a.txt", "/app"),
                ("/app/..", "/app"),
            ],
            "Dots climb only when a whole step is '..'.": [("/app/..notes", "/app"), ("/app/a..b", "/app")],
            "Use the working directory that you are given.": [
                ("/work/a.txt", "/work"),
                ("/app/a.txt", "/work"),
            ],
        },
        draw=_draw_path,
    ),
    Exercise(
        "masked_loss",
        lambda logprobs, mask, advantage: -advantage * _total(logprobs, mask) / sum(mask),
        [
            ([-1.0, -2.0], [1, 1], 1.0),
            ([-1.0, -9.0, -7.0, -3.0], [1, 0, 0, 1], 0.5),
            ([-2.0, -8.0], [1, 0], -1.0),
        ],
        {
            "You do not use the mask, so the model is trained to write the shell's output.": lambda lp, m, a: (
                -a * sum(lp) / len(lp)
            ),
            "You divide by every token, so a long output shrinks the loss. Divide by sum(mask).": lambda lp, m, a: (
                -a * _total(lp, m) / len(lp)
            ),
            "The sign is wrong. Lowering this loss would make a good episode less likely.": lambda lp, m, a: (
                a * _total(lp, m) / sum(m)
            ),
            "That is the sum. Divide by the number of the model's own tokens.": lambda lp, m, a: (
                -a * _total(lp, m)
            ),
        },
        "However much a command prints, it adds nothing to the loss and takes nothing away.",
        draw=_draw_episode,
    ),
]
