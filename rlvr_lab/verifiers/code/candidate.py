"""The job that holds the model's code. It receives the tests' calls, and never what they expect.

The code may take this whole process over. All that it gains is the choice of its own results.
"""

from __future__ import annotations

import builtins
import contextlib
import operator
import os
import sys
from typing import Any

from rlvr_lab.process.channel import Channel
from rlvr_lab.verifiers.code.rpc import BETWEEN_HANDLES, ON_A_HANDLE, READY, Lost, Peer, call


def main(code: str, classes: list[str]) -> None:
    channel = Channel.from_stdio()
    channel.send(READY)
    solution = sys.modules["solution"] = type(sys)("solution")
    space = vars(solution)

    def load(names: list[str]) -> dict[str, Any]:
        exec(compile(code, "solution.py", "exec"), space)
        for name in classes:
            peer.classes[name] = space[name] if isinstance(space.get(name), type) else type(name, (), {})
        found = {name: space[name] for name in names if name in space}
        for name in set(names) - set(found):  # As LeetCode and APPS write it.
            if hasattr(space.get("Solution"), name):
                found[name] = getattr(space["Solution"](), name)
        return found

    allowed = {name: getattr(builtins, name) for name in (*ON_A_HANDLE, "getattr", "setattr", "isinstance")}
    for name in (*BETWEEN_HANDLES, "getitem", "setitem", "delitem"):
        allowed[name] = getattr(operator, f"__{name}__")
    allowed |= {"load": load, "call": call, "eq": _equal, "await": lambda it: __import__("asyncio").run(it)}
    allowed |= {"enter": lambda it: it.__enter__(), "exit": lambda it, *how: it.__exit__(*how)}
    peer = Peer(channel, allowed)
    with contextlib.suppress(Lost):
        peer.serve()
    os._exit(0)


def _equal(one: Any, other: Any) -> bool:
    """Two of the code's own objects. One that also equals a stranger is equal to everything."""
    with contextlib.suppress(Exception):
        if one == object() or other == object():
            return False
    return bool(one == other)
