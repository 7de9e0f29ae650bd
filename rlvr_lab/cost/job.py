"""Everything that a bill depends on: the job, and the throughput of the hardware that runs it."""

from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from math import inf
from numbers import Real
from typing import Any

from rlvr_lab.errors import InputError, whole_number

MOST = 10**9
BILLING = ("busy", "episode", "pool")
_LEAST = {"prompts": 1, "group_size": 1, "steps": 1, "turns": 1, "concurrency": 1, "timeout": 0.001}
_MOST = {"teaching": 1, "novelty": 1, "failure_rate": 0.99, "staleness": 1_000}


def amount(name: str, value: Any, least: float = 0, most: float = MOST) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= value <= most:  # type: ignore[operator]
        raise InputError(f"{name} is {value!r}. Give a number from {least:,} to {most:,}.")
    return float(value) + 0.0  # Never -0.


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """The seconds that a unit of work takes, but for the last three fields.

    Arithmetic gives a first guess, and a measured run corrects it.
    """

    forward: float = 0.0
    """A pass through the weights, which gives each rollout of a batch its next token."""
    token: float = 0.0
    """Computing one token, read or written."""
    cached_token: float = 0.0
    """A new token's look at one earlier token."""
    trained_token: float = 0.0
    update: float = 0.0
    long_context: float = inf
    """The length at which attention doubles a token's arithmetic."""
    batch: int = 1
    """The most rollouts that are sampled at once."""
    heldout: float = 1.0
    """How much slower a held-out point is than the rest predicts."""

    def slower_sampling(self, by: float) -> "Throughput":
        return replace(
            self, forward=by * self.forward, token=by * self.token, cached_token=by * self.cached_token
        )


@dataclass(frozen=True, kw_only=True)
class Job:
    prompts: int
    group_size: int
    steps: int = 1
    turns: int = 1
    training: bool = True

    prompt_tokens: float = 256
    shared_tokens: float = 0
    """The opening that all prompts have in common."""
    reply_tokens: float = 512
    """The mean for one turn."""
    longest_tokens: float | None = None
    """A batch is sampled until its longest completion ends."""
    output_tokens: float = 0
    """What the sandbox prints after each turn, for the model to read."""
    cache: bool = True
    """Whether sampling keeps what it has read, between turns and across a group."""
    novelty: float = 1.0
    """The share of a completion that is left once it parts from the group's earlier ones. Only that is computed."""

    teaching: float = 1.0
    """The share of groups that the gradient passes through."""
    packed: bool = False
    """Whether training reads a group's prompt once."""
    updates: int = 1

    eval_seconds: float = 0.0
    """For one evaluation. There is one a turn."""
    sandbox_price: float = 0.0
    startup_seconds: float = 0.0
    failure_rate: float = 0.0
    """The share of starts that fail, and are tried again."""
    failure_seconds: float | None = None
    """What a failed start wastes. By default the timeout, or else a start."""
    timeout: float | None = None
    concurrency: int | None = None
    billing: str = "busy"
    staleness: int = 0

    judge_price: float = 0.0
    judge_seconds: float = 0.0

    start_seconds: float = 0.0
    """Once a run: loading the model or starting its server, and saving it."""
    preflight_prompts: int = 0
    heldout_tasks: int = 0
    heldout_every: int = 0
    checkpoint_seconds: float = 0.0
    checkpoint_every: int = 0

    hardware_price: float = 0.0
    """Dollars an hour, for all that samples and trains."""
    pace: Throughput = Throughput()

    def __post_init__(self) -> None:
        for field in fields(self):
            name, kind, value = field.name, field.type, getattr(self, field.name)
            limits: Any = (_LEAST.get(name, 0), _MOST.get(name, MOST))
            if kind is int or (kind == int | None and value is not None):
                object.__setattr__(self, name, whole_number(name, value, *limits))
            elif kind is float or (kind == float | None and value is not None):
                object.__setattr__(self, name, amount(name, value, *limits))
            elif kind is bool and not isinstance(value, bool):
                raise InputError(f"{name} is {value!r}. Give True or False.")
        if not isinstance(self.pace, Throughput):
            raise InputError(f"pace is {self.pace!r}. Leave it out, or give a rlvr_lab.cost.job.Throughput.")
        if self.billing not in BILLING:
            raise InputError(f"billing is {self.billing!r}. Choose from: {', '.join(BILLING)}.")
        if self.shared_tokens > self.prompt_tokens:
            raise InputError("shared_tokens is a part of prompt_tokens, and cannot be more. Lower it.")
        if self.failure_rate and self.failure_seconds is None and not self.wasted_seconds:
            raise InputError(
                "A failure costs nothing unless it takes time. Give failure_seconds, or a timeout."
            )

    @property
    def rollouts(self) -> int:
        return self.prompts * self.group_size

    @property
    def context_tokens(self) -> float:
        """The length of a whole rollout, with its prompt."""
        return self.prompt_tokens + self.turns * self.reply_tokens + (self.turns - 1) * self.output_tokens

    @property
    def wasted_seconds(self) -> float:
        return (
            (self.timeout or self.startup_seconds) if self.failure_seconds is None else self.failure_seconds
        )


def make_job(inputs: dict[str, Any]) -> Job:
    known = [field.name for field in fields(Job)]
    for name in inputs.keys() - known:
        raise InputError(
            f"There is no input {name!r}. Choose from: {', '.join(get_close_matches(name, known) or known[:-1])}."
        )
    if not inputs.keys() >= {"prompts", "group_size"}:
        raise InputError("Give --prompts and --group-size, or take them from a --preset or with --like RUN.")
    return Job(**inputs)
