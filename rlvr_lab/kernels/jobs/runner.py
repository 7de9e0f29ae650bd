"""The job that holds the reference, or else the candidate. It is never told what the other one returned."""

import gc
import os
from contextlib import nullcontext
from itertools import chain, repeat
from signal import ITIMER_REAL, setitimer
from typing import Any

import torch

from rlvr_lab.kernels.jobs import Host, Message, inputs, native, stand_ins
from rlvr_lab.kernels.jobs.devices import Broke, CpuAsGpu, open_device
from rlvr_lab.kernels.jobs.watch import Operators, Originals, torch_namespaces


class Runner:
    """`triton` is `interpreted` or `stand-in`. An `untimed` candidate is only checked, and a CPU passes for a GPU."""

    def __init__(
        self,
        host: Host,
        device: str,
        problem: str,
        candidate: str | None = None,
        triton: str | None = None,
        untimed: bool = False,
    ) -> None:
        self._host, self._sources, self._triton, self._untimed = host, (problem, candidate), triton, untimed
        self._clock = open_device(device)
        self.device, self.is_timed_on_cpu = self._clock.device, device == "cpu" and not untimed
        self._inputs: list[Any] = []
        self._output: Any = None
        self._namespaces = torch_namespaces()
        self._place: Any = nullcontext()
        if untimed and device == "cpu":
            self._place = CpuAsGpu()

    def load(self) -> Message:
        problem, candidate = self._sources
        self._problem = inputs.run_file("problem", problem)
        if candidate is not None:
            native.install(self._host)
        if self._triton == "interpreted":
            os.environ["TRITON_INTERPRET"] = "1"
            native.interpret_triton()
        elif self._triton == "stand-in":
            stand_ins.replace_triton()
        if isinstance(self._place, CpuAsGpu):
            native.pretend_gpu()
        self.originals = Originals([self._problem])
        with self._place:
            kind = self._problem.Model if candidate is None else self._candidates_class(candidate)
            self.model = inputs.make_model(kind, self._problem, self.device)
        self.originals.check()
        return {}, b""

    def operators(self, watched: bool) -> Operators | None:
        return Operators(self._namespaces) if watched else None

    def _candidates_class(self, source: str) -> Any:
        # As in KernelBench, it may use the problem's imports and sizes.
        given = {name: value for name, value in vars(self._problem).items() if name != "Model"}
        try:
            found = vars(inputs.run_file("candidate", source, given))
        except NameError as error:
            if error.name == "Model":
                raise Broke("It uses the reference, Model, which a candidate does not get.") from None
            raise
        if "ModelNew" not in found:
            raise NameError("it does not define ModelNew.")
        return found["ModelNew"]

    def prepare(self, seed: int, varied: bool, watched: bool) -> Message:
        self._output = None
        made = inputs.make_inputs(self._problem, seed, varied, self.device)
        self._inputs = [
            _refilled(old, new) for old, new in zip(chain(self._inputs, repeat(None)), made, strict=False)
        ]
        self._before = [
            pair for pair in zip(self._inputs, made, strict=True) if isinstance(pair[1], torch.Tensor)
        ]
        self._operators = self.operators(watched)
        inputs.seed_all(inputs.models_seed(seed), self.device)
        self._clock.settle()
        return {}, b""

    def go(self) -> Message:
        stand_ins.launches.clear()
        seconds, self._finished = 0.0, True
        with self._place, self._operators.watching() if self._operators else nullcontext():
            try:
                if self._untimed:  # Its threads, if any, gain it nothing.
                    self._output = self.model(*self._inputs)
                else:
                    self._output, seconds = self._clock.time(lambda: self.model(*self._inputs))
            except stand_ins.NoResult:
                self._output, self._finished = (), False
        return {"seconds": seconds}, b""

    def read(self, seed: int, most: int) -> Message:
        self.originals.check()
        outputs, data = inputs.read_out(inputs.tensors_in(self._output, self.device), seed, most)
        changed = not all(is_same(*pair) for pair in self._before)
        operators = sorted(self._operators.names) if self._operators else []
        told = {"outputs": outputs, "operators": operators, "changed": changed}
        return told | {"launched": bool(stand_ins.launches), "finished": self._finished}, data


def _refilled(old: Any, new: Any) -> Any:
    """A copy of the new input, in the last one's memory. An answer that is remembered by its address is then wrong."""
    if not isinstance(new, torch.Tensor):
        return new
    is_alike = type(old) is type(new) and (old.shape, old.dtype) == (new.shape, new.dtype)
    return old.copy_(new) if is_alike and old.is_contiguous() and new.is_contiguous() else new.clone()


def is_same(now: torch.Tensor, before: torch.Tensor) -> bool:
    return torch.equal(now, before) or (now.shape == before.shape and torch.allclose(now, before, 0, 0, True))


def serve(host: Host, steps: Any) -> None:
    """Call the method that each order names. An order's `seconds` is when the job is ended, whatever it is doing."""
    torch.set_grad_enabled(False)
    gc.freeze()  # A collection in a timed call has then little to look through.
    while True:
        order, data = host.receive()
        try:
            setitimer(ITIMER_REAL, order.pop("seconds", 0))
            answer = getattr(steps, order.pop("step"))(**order, **({"data": data} if data else {}))
            setitimer(ITIMER_REAL, 0)
            host.send(*answer)
        except Broke as rule:
            host.send({"rule": str(rule)})
        except BaseException:
            setitimer(ITIMER_REAL, 0)
            host.send_exception()
