"""Exercises for lesson 04: comparing output, counting passes, and finding the code in a completion."""

import re
from random import Random
from typing import Any

from rlvr_lab.display.exercises.exercise import Case, Exercise


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _matches(results: list[Any], expected: list[Any]) -> int:
    return sum(result == wanted for result, wanted in zip(results, expected, strict=False))


def _block(completion: str, pattern: str = r"```python\n(.*?)```", which: int = -1) -> str | None:
    blocks = re.findall(pattern, completion, re.DOTALL)
    return blocks[which].strip() if blocks else None


def _draw_outputs(rng: Random) -> Case:
    def written(lines: list[str]) -> str:
        return "\n".join(line + " " * rng.randint(0, 2) for line in lines) + "\n" * rng.randint(0, 3)

    lines = rng.choices(["1", "2", "1 2", " 1", "yes", ""], k=rng.randint(1, 4))
    return written(rng.choice([lines, lines, lines[::-1], lines[1:], [*lines, "1"]])), written(lines)


def _draw_results(rng: Random) -> Case:
    expected = rng.choices(range(4), k=rng.randint(1, 7))
    results = [rng.choice([wanted, rng.randrange(4)]) for wanted in expected]
    return results[: rng.randint(0, 9)], expected


def _draw_fences(rng: Random) -> Case:
    def fence() -> str:
        code = rng.choice(["x = #", "if x:\n    y = #", "\n  print(#)  \n"]).replace(
            "#", str(rng.randrange(99))
        )
        return f"```{rng.choice(['python', 'python', 'text', ''])}\n{code}\n```"

    return ("\nOr:\n".join(fence() for _ in range(rng.randint(1, 4))),)


EXERCISES = [
    Exercise(
        "same_output",
        lambda printed, expected: _lines(printed) == _lines(expected),
        [
            ("3\n", "3"),
            ("1 2 \n3\n\n", "1 2\n3\n"),
            ("1\n2\n3\n", "2"),
            ("", "3"),
            ("1 2\n", "1\n2\n"),
            ("4\n", "3\n"),
            (" 3\n", "3\n"),
            ("1\n\n2\n", "1\n2\n"),
        ],
        {
            "Exact text refuses a right answer for its last newline.": lambda p, e: p == e,
            "strip() trims both ends of the whole text. Trim the end of each line.": lambda p, e: (
                p.strip() == e.strip()
            ),
            "You trim the end of the text, but not the end of each line.": lambda p, e: (
                p.rstrip() == e.rstrip()
            ),
            "Spaces at the start of a line do matter. Use rstrip.": lambda p, e: (
                [*map(str.strip, _lines(p))] == [*map(str.strip, _lines(e))]
            ),
            "Empty lines in the middle do matter. Drop only those at the end.": lambda p, e: (
                [*filter(None, _lines(p))] == [*filter(None, _lines(e))]
            ),
            "With `in`, a program is rewarded for printing every likely answer.": lambda p, e: e.strip() in p,
            "split() forgets where the lines end. Split into lines.": lambda p, e: p.split() == e.split(),
            "zip stops at the shorter side, so printing nothing is rewarded. Compare the lists.": lambda p, e: (
                all(a.rstrip() == b.rstrip() for a, b in zip(p.splitlines(), e.splitlines(), strict=False))
            ),
        },
        "It forgives what nobody can see, and nothing else.",
        edges={
            "Capitals, the order of the lines and spaces inside a line all matter.": [
                ("YES", "yes"),
                ("2\n1", "1\n2"),
                ("1  2", "1 2"),
                ("1\n1", "1"),
                ("3.0", "3"),
            ],
            "An empty line at the start matters. Only those at the end do not.": [
                ("\n3", "3"),
                ("3\n \n\n", "3"),
                ("\n", ""),
            ],
            "Trim the expected output in the same way as the printed one.": [("1\n2", "1 \n2\n\n")],
        },
        draw=_draw_outputs,
    ),
    Exercise(
        "fraction_passed",
        lambda results, expected: _matches(results, expected) / len(expected),
        [
            ([1, 2, 3, 4], [1, 2, 3, 4]),
            ([1, 0, 3, 4], [1, 2, 3, 4]),
            ([1], [1, 2, 3, 4]),
            ([2, 1], [1, 2]),
            ([], [1, 2]),
        ],
        {
            "You divide by the results that came back, so stopping after an easy test scores 1.": lambda r, e: (
                _matches(r, e) / len(r)
            ),
            "You count only the results that came back. A missing one is a failed test.": lambda r, e: (
                _matches(r, e) / len(r) if r else 0
            ),
            "That is a count. Divide it by the number of tests.": _matches,
            "A result must match its own test, not just any. Pair them with zip.": lambda r, e: (
                sum(wanted in r for wanted in e) / len(e)
            ),
            "That is all or nothing. Count the tests that pass.": lambda r, e: float(r == e),
        },
        "A test that was never answered counts against the code, so a crash gains nothing.",
        edges={
            "A result passes if it equals the expected one, whatever its type. A missing one never does.": [
                ([0, "", [1, 2], None], [0, "", [1, 2], None]),
                ([1.5, "a"], [1.5, "b", None]),
            ]
        },
        draw=_draw_results,
    ),
    Exercise(
        "last_block",
        _block,
        [
            ("Here:\n```python\nx = 1\ny = 2\n```\nDone.",),
            ("```python\nx = 1\n```\nNo, wait.\n```python\nx = 2\n```",),
            ("```python\nx = 1\n```\nIt prints:\n```text\n1\n```",),
            ("I cannot do that.",),
        ],
        {
            "You read the first block. A model may correct itself, so take the last.": lambda completion: (
                _block(completion, which=0)
            ),
            "You run on to the completion's last fence. Stop at the first: .*? and not .*": lambda completion: (
                _block(completion, r"```python\n(.*)```")
            ),
            "You take any block, even one that shows output. Ask for ```python.": lambda completion: _block(
                completion, r"```\w*\n(.*?)```"
            ),
            "A dot stops at the end of a line. Pass re.DOTALL.": lambda completion: _block(
                completion, r"```python\n([^\n]*)\n```"
            ),
        },
        "CodeVerifier also joins a helper from another block, and passes over one that only shows an example.",
        edges={
            "Only a fence that says python, and that closes, counts.": [
                ("```\nx = 1\n```",),
                ("```python\nx = 1",),
                ("Use python\nx = 1\n```",),
                ("",),
            ],
            "The code ends at three backticks, not at one or two.": [
                ("```python\nx = 1  # not `y` or ``z``\n```",)
            ],
            "An empty fence is still a fence. It holds the empty text.": [("```python\n```",)],
        },
        draw=_draw_fences,
    ),
]
