"""A user's own function, or subclass of Verifier, made to give a Score whatever it does.

`Caller` fills a function's parameters by name, for one completion or for TRL's batch. `FunctionVerifier` reads
what comes back. Each call goes through a `RewardRunner`, which decides where it runs and for how long.
"""

import copy
import inspect
import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat, TypeVar, get_args

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import COLUMNS, lacking, task_value
from rlvr_lab.tasks.tables import column_key
from rlvr_lab.verifiers.base import Purpose, Verifier, Wrapper, all_parts, is_costly
from rlvr_lab.verifiers.custom.faults import Raised, printable
from rlvr_lab.verifiers.custom.runner import RULES, Call, RewardRunner, in_batch
from rlvr_lab.verifiers.score import Score, Status

Pair = tuple[str, Task]
Function = TypeVar("Function", bound=Callable[..., Any])


def _ignore(*args: object, **kwargs: object) -> None:
    """Stands in for the loggers that TRL's trainer hands to a reward function."""


_TRAINER_EXTRAS = {"trainer_state": None, "log_metric": _ignore, "log_extra": _ignore}
_ALWAYS_THERE = ("completion", "completions", "task", "meta", "id", *_TRAINER_EXTRAS)
_FOR_THE_TEXT = ("solution_str", "response", "reply", "prediction", "generation", "model_output")
_VERL = {"ground_truth": "answer", "extra_info": "meta"}


@dataclass(frozen=True)
class Scale:
    """The range of a reward, and the least of it that passes."""

    low: float = 0.0
    high: float = 1.0
    pass_at: float = 1.0
    declared: bool = False


def reward_range(low: float, high: float, *, pass_at: float | None = None) -> Callable[[Function], Function]:
    """Declare, as a decorator, what a reward function can return and what passes.

    Args:
        low: The least that it returns.
        high: The most that it returns.
        pass_at: The least reward that counts as a pass. By default, `high`.
    """
    pass_at = high if pass_at is None else pass_at
    if not (math.isfinite(low) and low < pass_at <= high):
        raise InputError(
            f"A reward range needs a finite low < pass_at <= high, not {low}, {pass_at}, {high}."
        )

    def declare(function: Function) -> Function:
        function.reward_scale = Scale(low, high, pass_at, declared=True)  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class Info:
    purpose: Purpose | None = None
    costly: bool = False


def reward_info(
    *,
    purpose: Purpose | None = None,
    paid: bool = False,
    remote: bool = False,
    time_limit: float | None = None,
) -> Callable[[Function], Function]:
    """Declare, as a decorator, what a reward function checks and what a call of it costs.

    Args:
        purpose: What a pass vouches for: `correctness`, `format` or `constraint`.
        paid: Each call costs money. `evaluate` then never audits it unasked.
        remote: It calls a server. `evaluate` then never audits it unasked.
        time_limit: The seconds that one completion may take. By default 30, or 600 if it asks a model or a service.
    """
    _check_time_limit(time_limit)
    if purpose not in (None, *get_args(Purpose)):
        raise InputError(f"The purpose is {purpose!r}. Give one of: {', '.join(get_args(Purpose))}.")

    def declare(function: Function) -> Function:
        function.reward_info = Info(purpose, bool(paid or remote))  # type: ignore[attr-defined]
        if time_limit is not None:
            function.time_limit = time_limit  # type: ignore[attr-defined]
        return function

    return declare


def _check_time_limit(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds <= 86400):
        raise InputError(f"time_limit is {seconds!r}. Give seconds, above 0 and at most 86400.")


class Caller:
    """Calls a function with the arguments that its signature asks for."""

    copies = True
    """A function that pops from its tests must not change the next rollout's."""

    def __init__(self, function: Callable[..., Any], name: str, runner: RewardRunner) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        bound = getattr(function, "keywords", None) or {}  # What a functools.partial has fixed stays fixed.
        ours = _our_names([p.name for p in named if p.name not in bound])
        self.function, self.runner = function, runner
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
        return self.runner.run(self.function, [self._call(self._arguments(pair), [pair]) for pair in pairs])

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
        # `completion[0]["content"]` meets an empty text with Python's IndexError, before any type error.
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
        (values,) = self.runner.run(self.function, [self._call(columns | _TRAINER_EXTRAS, pairs)])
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


class FunctionVerifier(Verifier):
    """Fills a function's parameters by name, and turns whatever it returns or raises into a Score."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = getattr(function, "func", function)  # A functools.partial has no name of its own.
        self.name = getattr(named, "__name__", type(named).__name__).replace("<lambda>", "reward")
        self.scale: Scale = getattr(function, "reward_scale", getattr(named, "reward_scale", Scale()))
        self.info: Info = getattr(function, "reward_info", getattr(named, "reward_info", Info()))
        self.purpose, self.costly = self.info.purpose or "correctness", self.info.costly
        self.time_limit = getattr(function, "time_limit", getattr(named, "time_limit", None))
        _check_time_limit(self.time_limit)
        self.runner = RewardRunner(function, self.name, self.time_limit, self.costly)
        self.call = Caller(function, self.name, self.runner)
        self.needs = self.call.needs

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        pairs = list(zip(completions, tasks, strict=True))
        scores = {row: score for row, task in enumerate(tasks) if (score := self._unfit(task))}
        fit = [row for row in range(len(pairs)) if row not in scores]
        values = dict(zip(fit, self.call([pairs[row] for row in fit]), strict=True))
        outcomes = {row: self._read(values[row], pairs[row][0]) for row in fit}

        # A task on which the function rewarded one completion is sound, whatever it does with the others.
        broken = {_task_identity(pairs[row][1]): False for row in fit if self._is_rewarded(outcomes[row])}
        for row, outcome in outcomes.items():
            if isinstance(outcome, str):
                task = pairs[row][1]
                if _task_identity(task) not in broken:
                    broken[_task_identity(task)] = self._fails_on_right_answer(task)
                outcome = self._went_wrong(outcome, values[row], pairs[row], broken[_task_identity(task)])
            scores[row] = outcome
        return [scores[row] for row in range(len(pairs))]

    def _went_wrong(self, what: str, value: object, pair: Pair, task_is_broken: bool) -> Score:
        completion, task = pair
        if task_is_broken:
            score = Score(None, "error", detail=f"{what}, and fails on the right answer too.")
        elif value is None and self.call.batched and task.answer is None:  # TRL's "cannot be scored".
            score = Score(None, "error", detail=f"{what}.")
        else:  # Below a negative range, 0 would reward the model for crashing the function.
            score = Score(min(0.0, self.scale.low), _failure_status(completion), detail=f"{what}.")
        if isinstance(value, Raised):
            return replace(score, exception=value.exception, crashed=value.crashed)
        return replace(score, crashed=True)

    def _unfit(self, task: Task) -> Score | None:
        missing = self.call.missing(task)
        return Score(None, "error", detail=f"The task has no {missing} for {self.name}.") if missing else None

    def _read(self, value: object, completion: str) -> Score | str:
        """A Score, or in words what was wrong with the function's result."""
        if isinstance(value, Raised):
            if value.hung or value.blame != "completion":
                return replace(_failed(self.name, value, completion, self.scale), crashed=value.crashed)
            return f"{self.name} {value.what}"
        if (
            isinstance(value, Score) and value.crashed
        ):  # Another function did, and this one has dealt with it.
            value = replace(value, crashed=False)
        if isinstance(value, Score) and value.reward is None:
            return value
        reward, scale = _number(value.reward if isinstance(value, Score) else value), self.scale
        if not math.isfinite(reward):
            return f"{self.name} returned {printable(reprlib.repr(value))}, not a finite number"
        if scale.declared and not scale.low - 1e-9 <= reward <= scale.high + 1e-9:
            return f"{self.name} returned {reward:g}, outside its range of {scale.low:g} to {scale.high:g}"
        if isinstance(value, Score):
            return value
        status: Status = "partial" if reward > scale.low else _failure_status(completion)
        if reward >= scale.pass_at - 1e-9:  # Ten parts of 0.1 add up to a hair under 1.
            status = "pass"
        return Score(reward, status, detail=f"{self.name} returned {reward:g}.")

    def _is_rewarded(self, outcome: Score | str) -> bool:
        return isinstance(outcome, Score) and outcome.status in ("pass", "partial")

    def _fails_on_right_answer(self, task: Task) -> bool:
        """We do not know the form that the function expects, so the answer is offered in the usual ones."""
        if task.answer is None:
            return False
        answer = task.answer
        forms = [
            answer,
            f"Answer: {answer}",
            f"Final answer: {answer}",
            f"The answer is {answer}",
            f"#### {answer}",
            f"\\boxed{{{answer}}}",
            f"<think>\nSo.\n</think>\n<answer>{answer}</answer>",
            f"```\n{answer}\n```",
            json.dumps({"answer": answer}),
        ]
        values = self.call([(form, task) for form in forms])
        outcomes = [self._read(value, answer) for value in values]
        return any(isinstance(o, str) for o in outcomes) and not any(self._is_rewarded(o) for o in outcomes)


class ClassVerifier(Wrapper):
    """An instance of a user's subclass, guarded as a function is."""

    transparent = True

    def __init__(self, verifier: Verifier) -> None:
        super().__init__(verifier)
        _check_time_limit(verifier.time_limit)
        self.costly = is_costly(verifier)
        self.runner = RewardRunner(verifier, self.name, verifier.time_limit, self.costly)

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        if RULES.get().audited:
            return self.verifier.batch(completions, tasks)
        values = in_batch(self._call, list(zip(completions, tasks, strict=True)))
        scale = found if isinstance(found := getattr(self.verifier, "scale", None), Scale) else Scale()
        return [
            _failed(self.name, value, text, scale) if isinstance(value, Raised) else value
            for value, text in zip(values, completions, strict=True)
        ]

    def _call(self, pairs: Sequence[Pair]) -> list[Any] | Raised:
        texts, tasks = [text for text, _ in pairs], [task for _, task in pairs]
        (scores,) = self.runner.run(self.verifier.batch, [Call((texts, tasks), {}, texts)])
        if isinstance(scores, Raised):
            return scores
        if not isinstance(scores, list | tuple) or [isinstance(s, Score) for s in scores] != [True] * len(
            pairs
        ):
            return Raised("did not return a list with one Score for each completion", blame="reward")
        return list(scores)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("verifier", "sandbox"):
            raise AttributeError(name)
        return getattr(self.verifier, name)


def runners_of(verifier: Verifier) -> list[RewardRunner]:
    return [part.runner for part in all_parts(verifier) if isinstance(part, FunctionVerifier | ClassVerifier)]


def _failed(name: str, failure: Raised, completion: str, scale: Scale) -> Score:
    detail, exception = f"{name} {failure.what}.", failure.exception
    if failure.blame != "completion":
        return Score(None, "error", detail=detail, retry=failure.blame == "outage", exception=exception)
    status = "timeout" if failure.hung else _failure_status(completion)
    return Score(min(0.0, scale.low), status, detail=detail, exception=exception)


def _task_identity(task: Task) -> tuple[str, str | None]:
    """Rollouts of one task may arrive as separate rows with ids of their own."""
    return str(task.prompt) or task.id, task.answer


def _number(value: object) -> float:
    if isinstance(value, Mapping):  # As veRL's functions return it, with other keys to log.
        value = value.get("score")
    if inspect.isclass(value) or isinstance(value, str) or not isinstance(value, SupportsFloat):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # An array or tensor of several values.
        return math.nan


def _failure_status(completion: str) -> Status:
    return "fail" if completion.strip() else "no_answer"
