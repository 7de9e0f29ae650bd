"""Replies as models write them."""

import pytest

from rlvr_lab import Task

PROMPT = 'from typing import List\n\n\ndef total(xs: List[int]) -> int:\n    """Their sum."""\n'
TASK = Task(prompt=PROMPT, tests=["assert total([1, 2]) == 3", "assert total([]) == 0"])
GOOD, BAD = "def total(xs):\n    return sum(xs)", "def total(xs):\n    return 3"
LOOP = "n = 0\nfor x in xs:\n    n += x\nreturn n"


def fence(code, language="python"):
    return f"```{language}\n{code}\n```\n"


def indent(code, by="    "):
    return "\n".join(by + line for line in code.split("\n"))


COMPLETIONS = {
    "pass": {
        "raw": GOOD,
        "prose around a fence": f"Sure! Here's the code:\n\n{fence(GOOD)}\nIt's O(n).",
        "no language": fence(GOOD, ""),
        "tildes": f"~~~py\n{GOOD}\n~~~",
        "Windows lines": fence(GOOD).replace("\n", "\r\n"),
        "a fence in a list": f"1. Do this:\n{indent(fence(GOOD), '   ')}",
        "a fence after a colon": f"Here: ```python\n{GOOD}```",
        "one line": "```python def total(xs): return sum(xs)```",
        "opened twice": f"```python\nimport math\n{fence(GOOD)}",
        "never closed": f"```python\n{GOOD}",
        "opened by the prompt": f"{GOOD}\n```\nThat is all.",
        "answer tags": f"<think>{fence(BAD)}</think><answer>\n{GOOD}\n</answer>",
        "thinking opened by the template": f"{fence(BAD)}</think>{fence(GOOD)}",
        "a closing tag in the code": fence(f"END = '</think>'\n{GOOD}\nassert len(END) == 8"),
        "an opening tag in the code": "<think>Hm.</think>\n" + fence(f"{GOOD} * (len('<think>') == 7)"),
        "thinking that ends inside a fence": f"```python\n{BAD}\n</think>\n{fence(GOOD)}",
        "prose and no fence": f"Here's one way:\n\n{GOOD}\n\nIt's simple:\n  - it adds them\nExample: total",
        "lower-case prose": f"here is the code\n{GOOD}\nhope this helps",
        "a correction": f"{fence(BAD)}No, wait.\n{fence(GOOD)}",
        "a broken first try": f"{fence('def total(xs:')}Sorry.\n{fence(GOOD)}",
        "imports, helper, function": fence("import operator, functools")
        + fence("def add(xs):\n    return functools.reduce(operator.add, xs, 0)")
        + fence("def total(xs):\n    return add(xs)"),
        "the helper last": fence("def total(xs):\n    return add(xs)")
        + fence("def add(xs):\n    return sum(xs)"),
        "usage and output": fence(GOOD)
        + fence("from mine import total\nprint(total([1]))")
        + fence("1", "")
        + fence("pip install x", "bash")
        + fence(">>> total([1])\n1"),
        "usage that is cut off": fence(GOOD) + "```python\nprint(total([1,",
        "an example that takes its name": fence(GOOD) + fence("total = total([1])"),
        "a body after an empty line": fence("\n" + LOOP),
        "its own wrong asserts": f"{GOOD}\nassert total([1]) == 2",
        "an example that reads input": f"{GOOD}\nxs = input().split()\nprint(total(xs))",
        "a main block": f"{GOOD}\nif __name__ == '__main__':\n    raise SystemExit(1)",
        "a table after it": "def total(xs):\n    return sum(T[x] for x in xs)\nT = {}\nfor i in (1, 2): T[i] = i",
        "printing": "import sys\ndef total(xs):\n    print('x' * 10**6)\n    sys.stdin.read()\n    return sum(xs)",
        "the prompt's imports": "def total(xs: List[int]):\n    return sum(xs)",
        "a future import": f"from __future__ import annotations\n{GOOD.replace('(xs):', '(xs: Vector):')}",
        "a fence in a docstring": fence(
            'def total(xs):\n    """\n    ```\n    x\n    ```\n    """\n    return sum(xs)'
        ),
        "an indented function": indent(GOOD),
        "an import": "from math import fsum as total",
        "a lambda": "total = lambda xs: sum(xs)",
        "a Solution class": "class Solution:\n    def total(self, xs):\n        return sum(xs)",
        "a body": indent(LOOP),
        "a body indented by two": indent(LOOP, "  "),
        "a body in a fence": fence(indent(LOOP)),
        "a body with no indent": LOOP,
        "a body that was stripped": indent(LOOP).strip(),
        "a body after prose": f"The body is:\n{indent(LOOP)}",
        "a body and then a helper": "    return add(xs)\n\ndef add(xs):\n    return sum(xs)",
        "a body that holds a function": "    def add(a):\n        return sum(a)\n    return add(xs)",
        "a body whose variable has its name": "    total = sum(xs)\n    return total",
    },
    "fail": {
        "wrong": BAD,
        "a stub": "    pass",
        "the prompt again": PROMPT,
        "a wrong correction": fence(GOOD) + fence(BAD),
        "cut off in its last word": f"{fence(GOOD)}```python\ndef total(xs):\n    return sum(",
        "another name": fence("def other(xs):\n    return sum(xs)"),
        "a missing import": f"import no_such_module\n{GOOD}",
        "a null byte": f"{GOOD}\0",
        "a lone surrogate": "def total(xs):\n    return '\ud800'",
        "deep brackets": f"def total(xs):\n    return {'(' * 5000}",
        "a long chain": f"def total(xs):\n    return {'1 + ' * 20000}1",
        "endless recursion": "def total(xs):\n    return total(xs)",
        "a crash": "import ctypes\ndef total(xs):\n    return ctypes.string_at(0)",
        "a memory hog": "def total(xs):\n    return len(bytearray(2**31))",
    },
    "no_answer": {
        "empty": "",
        "prose": "I would add them up, and return that.",
        "only thinking": f"<think>{fence(GOOD)}",
        "another language": fence("function total(xs) { return 0 }", "js"),
        "empty lines": "\n" * 199_000 + ".",
        "too long": fence(GOOD) + "#" * 200_001,
    },
}


@pytest.mark.parametrize(
    ("status", "name"), [(status, name) for status in COMPLETIONS for name in COMPLETIONS[status]]
)
def test_completion(verifier, status, name):
    score = verifier(COMPLETIONS[status][name], TASK)
    assert (score.status, score.reward) == (status, float(status == "pass")), score.detail


def test_the_score_says_what_was_read_and_what_went_wrong(verifier):
    score = verifier(f"Try:\n{fence(BAD)}", TASK)
    assert score.extracted == BAD
    assert score.detail == "Test 2 of 2: the result is wrong."


def test_a_body_goes_on_from_what_the_prompt_began(score):
    prompt = 'def f(x):\n    import math\n    """Round up."""\n'
    assert score("    return math.ceil(x)", "assert f(0.5) == 1", prompt).passed


def test_an_example_does_not_use_up_state(score):
    counter = "n = 0\ndef tick():\n    global n\n    n += 1\n    return n\nprint(tick())\ntick()"
    assert score(counter, "assert tick() == 1").passed
