"""The two jobs of an evaluation, as the judge sees them. Each call is three steps: prepare, go and read."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from rlvr_lab.kernels.builds import Spec
from rlvr_lab.kernels.timing import Reading
from rlvr_lab.kernels.workers import JobEnded, Reply, Worker, as_reply, forged

WHOLE, SAMPLE = 2**21, 2**12
"""How many elements of a call's output are read, at most."""


@dataclass(frozen=True)
class Call:
    """The same call is made of both sides. Its seed gives the inputs, and cannot be foreseen."""

    varied: bool
    watched: bool
    """Whether PyTorch's operators are noted, which is too slow for a call that is timed."""
    elements: int = WHOLE
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    places: int = field(default_factory=lambda: secrets.randbits(62))
    """The seed of where the output is read. A job hears it only after the call."""


class NotBuilt(Exception):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class Side:
    """`seconds` is the time that its own code has left. `built` gives a library from the cache, or None."""

    def __init__(self, worker: Worker, seconds: float, built: Callable[[Spec], bytes | None]) -> None:
        self.seconds, self._worker, self._built = seconds, worker, built
        self._patience = seconds

    def load(self) -> None:
        self.spend("load")

    def call(self, call: Call) -> tuple[Reply, Reading]:
        started = perf_counter()
        # These two steps run none of its code, unless it has tampered with them.
        self._ask("prepare", seconds=self._patience, seed=call.seed, varied=call.varied, watched=call.watched)
        message, outside = self.spend("go")
        told, data = self._ask("read", seconds=self._patience, seed=call.places, most=call.elements)
        aside = perf_counter() - started - outside
        inside, used = message.get("seconds"), told.get("used", 0.0)
        if not all(isinstance(each, float) and 0 <= each < 1e6 for each in (inside, used)):
            raise forged()
        return as_reply(told, data), Reading(message["seconds"], outside, used, aside)

    def spend(self, step: str, **arguments: Any) -> tuple[dict[str, Any], float]:
        """The answer to a step that runs its code, and how long that took."""
        started = perf_counter()
        message, _ = self._ask(step, seconds=self.seconds, **arguments)
        took = perf_counter() - started
        self.seconds -= took
        if self.seconds <= 0:
            raise JobEnded("timeout", "It ran out of time.")
        return message, took

    def _ask(self, step: str, **arguments: Any) -> tuple[dict[str, Any], bytes]:
        self._worker.say({"step": step, **arguments})
        while "build" in (heard := self._worker.hear())[0]:
            if not isinstance(spec := heard[0]["build"], dict):
                raise forged()
            if (library := self._built(spec)) is None:
                raise NotBuilt(spec)
            self._worker.say({}, library)
        return heard
