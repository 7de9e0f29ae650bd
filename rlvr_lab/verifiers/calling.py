"""Calling a user's function: by parameter name, one completion or TRL's batch, sync or async."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import COLUMNS, lacking, task_value
from rlvr_lab.tasks.tables import column_key
from rlvr_lab.verifiers.faults import Raised
from rlvr_lab.verifiers.guard import Call, Guard, in_batch

Pair = tuple[str, Task]


def _ignore(*args: object, **kwargs: object) -> None:
    """Stands in for the loggers that TRL's trainer hands to a reward function."""


_TRAINER_EXTRAS = {"trainer_state": None, "log_metric": _ignore, "log_extra": _ignore}
_ALWAYS_THERE = ("completion", "completions", "task", "meta", "id", *_TRAINER_EXTRAS)
_FOR_THE_TEXT = ("solution_str", "response", "reply", "prediction", "generation", "model_output")
_VERL = {"ground_truth": "answer", "extra_info": "meta"}


class Caller:
    copies = True
    """A function that pops from its tests must not change the next rollout's."""

    def __init__(self, function: Callable[..., Any], name: str, guard: Guard) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        bound = getattr(function, "keywords", None) or {}  # What a functools.partial has fixed stays fixed.
        ours = _our_names([p.name for p in named if p.name not in bound])
        self.function, self.guard = function, guard
        self.bound = set(bound)
        self.theirs = {own: name for name, own in ours.items()}
        self.names = list(self.theirs)
        self.required = [ours.get(p.name, p.name) for p in named if p.default is p.empty]
        self.positional = [ours.get(p.name, p.name) for p in named if p.kind is p.POSITIONAL_ONLY]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.batched = "completions" in self.names
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if not self.batched and "completion" not in self.names:
            raise InputError(
                f"{name}({', '.join(self.names)}) has no parameter for the model's text. "
                "Parameters are filled by name: call it `completion` (or `completions`, as in TRL)."
            )
        optional = (
            *_ALWAYS_THERE,
            *(["data_source"] if self.theirs.get("completion") == "solution_str" else []),
        )
        self.needs = tuple(_singular(name) for name in self.required if name not in optional)

    def missing(self, task: Task) -> str | None:
        """The first thing that the function requires and the task does not hold."""
        blank = {column_key(column) for column in task.meta}
        absent = (n for n in self.needs if task_value(task, n) is None and column_key(n) not in blank)
        return lacking(task, self.needs) or next(absent, None)

    def __call__(self, pairs: Sequence[Pair]) -> list[Any]:
        """For each pair, what the function returned, or Raised."""
        if self.batched:
            return in_batch(self._call_batch, pairs)
        return self.guard.run(self.function, [self._call(self._arguments(pair), [pair]) for pair in pairs])

    def _arguments(self, pair: Pair) -> dict[str, Any]:
        completion, task = pair
        task = copy.deepcopy(task) if self.copies else task
        own = {"completion": completion, "task": task, "meta": task.meta, **_TRAINER_EXTRAS}
        arguments = {}
        if self.takes_all:
            arguments = task.meta | {f: getattr(task, f) for f in COLUMNS if getattr(task, f) is not None}
        for name in self.names:
            value = own[name] if name in own and name not in task.meta else task_value(task, _singular(name))
            if value is not None or name in self.required:
                arguments[name] = value
        return arguments | {"completion": completion}

    def _call_batch(self, pairs: Sequence[Pair]) -> list[Any] | Raised:
        # TRL sends messages when the prompt is messages, and text otherwise. A function is written for one
        # of the two, and a file of completions does not say which, so a type error earns a second try.
        as_messages = isinstance(pairs[0][1].prompt, list)
        values = self._call_shaped(pairs, as_messages)
        # `completion[0]["content"]` meets an empty text with an IndexError, before it can meet a type error.
        empty = isinstance(values, Raised) and "string index" in values.what and not pairs[0][0]
        if isinstance(values, Raised) and (values.wrong_type or empty):
            other = self._call_shaped(pairs, not as_messages)
            return values if isinstance(other, Raised) and other.wrong_type else other
        return values

    def _call_shaped(self, pairs: Sequence[Pair], as_messages: bool) -> list[Any] | Raised:
        rows = [self._arguments(pair) for pair in pairs]
        columns: dict[str, Any] = {key: [row.get(key) for row in rows] for key in set().union(*rows)}
        columns["completions"] = columns.pop("completion")
        columns["prompts"] = [copy.deepcopy(task.prompt) for _, task in pairs]
        if as_messages:
            columns["completions"] = [[{"role": "assistant", "content": text}] for text, _ in pairs]
            columns["prompts"] = [
                [{"role": "user", "content": p}] if isinstance(p, str) else p for p in columns["prompts"]
            ]
        (values,) = self.guard.run(self.function, [self._call(columns | _TRAINER_EXTRAS, pairs)])
        if isinstance(values, Raised):
            return values
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(pairs):
            return Raised("did not return a list with one reward for each completion")
        return list(values)

    def _call(self, arguments: dict[str, Any], pairs: Sequence[Pair]) -> Call:
        wanted = {
            name: value
            for name, value in arguments.items()
            if name in self.names or (self.takes_all and name not in self.bound)
        }
        positional = [wanted.pop(name) for name in self.positional if name in wanted]
        keywords = {name: value for name, value in wanted.items() if name not in self.theirs}
        keywords |= {name: wanted[own] for own, name in self.theirs.items() if own in wanted}
        return Call(positional, keywords, [text for text, _ in pairs])


def _our_names(names: list[str]) -> dict[str, str]:
    """From each parameter to what fills it. Only a function with no `completion` may call the text otherwise."""
    others = [name for name in names if name in _FOR_THE_TEXT]
    renamed: dict[str, str] = {}
    if len(others) == 1 and not {"completion", "completions"} & set(names):
        renamed = {others[0]: "completion"}
        if others == ["solution_str"]:
            renamed |= {name: own for name, own in _VERL.items() if own not in names}
    return {name: renamed.get(name, name) for name in names}


def _singular(name: str) -> str:
    return "prompt" if name == "prompts" else name
