"""Runs in the sandbox for `gym.py`, and scores one answer. It prints "ready" once only the answer can make it fail.

Some scorers hand the answer to `eval` or to SymPy's parser. The sandbox keeps the host safe from that, but the
reference answer is in this process, so an answer that ran could read it, or print a score. So none may run.
"""

import ast
import contextlib
import inspect
import json
import re
import sys

_MATH = re.compile(r"\b(?:a?(?:sin|cos|tan|sec|csc|cot)h?|exp|log|ln|sqrt|Abs|pi)\b")
_ARITHMETIC = re.compile(
    r"(?:[-+*/^()=\s]|\d++\.?\d*+(?![A-Za-z_.])|\d++(?=[A-Za-z]\b)|[A-Za-z](?![\w.]))*+", re.ASCII
)


def main() -> None:
    import reasoning_gym

    entry, answer = json.load(sys.stdin, object_hook=lambda d: tuple(d["()"]) if "()" in d else d)
    scorer = reasoning_gym.create_dataset(entry["generator"], size=1, seed=0, **entry["options"])
    module = sys.modules[type(scorer).__module__]
    own = list(entry["item"]["metadata"].values())  # One scorer evaluates its own question.
    vars(module)["eval"] = lambda text, *_: (
        eval(text, {"__builtins__": {}}) if text in own else ast.literal_eval(text)
    )
    parses = re.search(r"parse_expr|sympify", inspect.getsource(module))
    print("ready", flush=True)
    if parses and not _ARITHMETIC.fullmatch(_MATH.sub("f", answer)):
        print(0.0)
        return
    with contextlib.redirect_stdout(sys.stderr):
        score = float(scorer.score_answer(answer, entry["item"]))
    print(score)
