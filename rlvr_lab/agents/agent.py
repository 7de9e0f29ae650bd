"""Agents with no model: the task's own solution, doing nothing, and a list of commands."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Protocol

from rlvr_lab.agents.asking import ask
from rlvr_lab.agents.episode import Episode
from rlvr_lab.agents.shell import opening
from rlvr_lab.agents.task import as_archive
from rlvr_lab.errors import InputError
from rlvr_lab.policy import Policy
from rlvr_lab.sandbox import SandboxError, Unsupported


class Agent(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, episode: Episode, seed: int) -> None:
        """Take the agent's turn, with `episode.act` or `episode.run`. It may be called from many threads."""


@dataclass(frozen=True)
class ScriptedAgent:
    """Runs its commands in order, whatever they print."""

    commands: Sequence[str]
    _: KW_ONLY
    name: str = "scripted"

    def __post_init__(self) -> None:
        commands = [self.commands] if isinstance(self.commands, str) else self.commands
        if not isinstance(commands, Sequence) or not all(isinstance(each, str) for each in commands):
            raise InputError(f"commands is {self.commands!r:.60}. Give a list of shell commands, as text.")
        object.__setattr__(self, "commands", tuple(commands))

    def run(self, episode: Episode, seed: int) -> None:
        for command in self.commands:
            episode.run(command)


class Oracle:
    """The only agent that is given the solution."""

    name = "oracle"

    def run(self, episode: Episode, seed: int) -> None:
        if not episode.task.has_solution:
            raise Unsupported("The task has no solution/solve.sh for the oracle to run.")
        try:
            episode.machine.unpack(as_archive(episode.task.path / "solution", "/solution"))
        except OSError as error:
            raise SandboxError(f"The solution could not be copied in: {error}.") from error
        log = "/logs/agent/oracle.txt"  # So that no amount of output ends it.
        command = f"/solution/solve.sh > {log} 2>&1; status=$?; tail -c 4000 {log}; exit $status"
        episode.run(command, env=episode.task.solution_env)


def as_agent(agent: Any) -> Agent:
    if agent == "oracle":
        return Oracle()
    if agent == "nop":
        return ScriptedAgent((), name="nop")
    if not (callable(getattr(agent, "run", None)) and isinstance(getattr(agent, "name", None), str)):
        raise InputError(
            f"The agent is {agent!r:.40}. Give oracle, nop, a ShellAgent or a ScriptedAgent, or name a --model."
        )
    return agent


# The whole of an agent: ask the model, run its command, show it the output, and ask again.


@dataclass(frozen=True)
class ShellAgent:
    """`max_tokens` is for each reply. `seconds`, if given, replaces each task's own time limit."""

    policy: Policy
    _: KW_ONLY
    max_turns: int = 20
    max_tokens: int = 256
    seconds: float | None = None
    temperature: float = 1.0
    name: ClassVar[str] = "shell"

    def run(self, episode: Episode, seed: int) -> None:
        episode.time_limit = self.seconds or episode.time_limit
        episode.shown = opening(episode.task)
        messages = list(episode.shown)
        for _ in range(self.max_turns):
            reply = ask(
                self.policy,
                messages,
                episode,
                max_tokens=self.max_tokens,
                temperature=self.temperature,
                seed=seed,
            )
            if reply is None or (output := episode.act(reply)) is None:
                return
            messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": output}]
        episode.stop = "turns"

    def __post_init__(self) -> None:
        _check(self)


def _check(agent: ShellAgent) -> None:
    if not callable(getattr(agent.policy, "sample", None)):
        raise InputError(f"The policy is a {type(agent.policy).__name__}. Give one with `sample`.")
    ranges = {
        "max_turns": (1, 10_000),
        "max_tokens": (1, 2**24),
        "temperature": (0.0, 1e6),
        **({} if agent.seconds is None else {"seconds": (0.001, 1e6)}),
    }
    for name, (least, most) in ranges.items():
        value, whole = getattr(agent, name), isinstance(least, int)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not is_number or not least <= value <= most:
            raise InputError(
                f"{name} is {value!r}. Give a {'whole ' * whole}number from {least:g} to {most:,.0f}."
            )
        object.__setattr__(agent, name, int(value) if whole else float(value))
