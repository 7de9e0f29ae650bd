"""A trial: one agent, one task, from start-up to the grade."""

from dataclasses import dataclass, replace
from typing import Any

from rlvr_lab.agents.agent import Agent, as_agent
from rlvr_lab.agents.asking import NoReply
from rlvr_lab.agents.episode import Episode, Turn, is_passing
from rlvr_lab.agents.task import HarborTask
from rlvr_lab.printed import Printed
from rlvr_lab.sandbox import Sandbox, SandboxError, Snapshot, Unsupported
from rlvr_lab.verifiers import Score

_QUOTED_CHARACTERS = 300


@dataclass(frozen=True, repr=False)
class Trial(Printed):
    score: Score
    trajectory: dict[str, Any]
    """In ATIF."""
    seconds: dict[str, float]
    """By phase: `startup`, `model`, `commands` and `grading`."""
    sandbox_seconds: float
    turns: tuple[Turn, ...]
    stop: str | None
    test_output: str
    """Its last few thousand characters."""

    def __repr__(self) -> str:
        return f"Trial({self.score.status}, reward {self.score.reward}, {len(self.turns)} turns)"


def run_trial(
    task: HarborTask,
    agent: Agent | str,
    *,
    sandbox: Sandbox | str | None = None,
    grading: str = "separate",
    network: bool = False,
    start: Snapshot | None = None,
    seed: int = 0,
) -> Trial:
    """Let `agent` attempt `task`, and grade it. A fault of the sandbox or the model's server is an `error`."""
    actor = as_agent(agent)
    episode = Episode(task, sandbox=sandbox, grading=grading, network=network, start=start)
    try:
        with episode:
            actor.run(episode, seed)
            episode.grade()
    except (SandboxError, Unsupported, NoReply) as error:
        retry = error.retry if isinstance(error, NoReply) else is_passing(error)
        episode.score = episode.score or Score(None, "error", detail=str(error), retry=retry)
    return as_trial(episode, actor.name)


def as_trial(episode: Episode, agent: str) -> Trial:
    """Of an episode that has ended."""
    return Trial(
        episode.grade(),
        episode.trajectory(agent),
        dict(episode.seconds),
        episode.sandbox_seconds,
        tuple(episode.turns),
        episode.stop,
        episode.test_output,
    )


def unscored(trial: Trial, why: str) -> Trial:
    score = Score(None, "error", trial.score.extracted, why, retry=trial.score.retry)
    extra = {key: value for key, value in trial.trajectory["extra"].items() if key != "parts"}
    return replace(trial, score=score, trajectory=trial.trajectory | {"extra": extra | score.to_dict()})


def oracle_fault(
    task: HarborTask,
    *,
    sandbox: Sandbox | str | None = None,
    grading: str = "separate",
    network: bool = False,
) -> str | None:
    """Why no agent can be scored on `task` here. None if its solution passes, or it has none to try."""
    if not task.has_solution:
        return None
    trial = run_trial(task, "oracle", sandbox=sandbox, grading=grading, network=network)
    return solution_fault(trial, task, grading, network)


def solution_fault(oracle: Trial, task: HarborTask, grading: str, network: bool) -> str | None:
    """What a trial of the oracle shows to be wrong with its task."""
    if oracle.score.passed or oracle.score.reward is None:
        return None if oracle.score.passed else oracle.score.detail
    said = [f"The task's own solution does not pass here. {oracle.score.detail}"]
    if not (solved := oracle.turns[-1].observation or "").endswith("[exit status 0]"):
        said.append(f'solve.sh ended: "{_end_of(solved)}".')
    if oracle.test_output.strip():
        said.append(f'test.sh ended: "{_end_of(oracle.test_output)}".')
    if not network and (task.agent.network or task.grader.network):
        said.append("If it downloads anything, it needs --allow-network.")
    if grading == "separate" and not task.own_grader:
        said.append("If it needs more than its working directory, declare artifacts or use --grading shared.")
    return " ".join(said)


def _end_of(output: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in output).split())[-_QUOTED_CHARACTERS:]
