"""Agent tasks in Harbor's format: a shell for many turns, and then the task's own tests."""

from rlvr_lab.agents.agent import Agent, ScriptedAgent, ShellAgent, oracle_fault, run_trial
from rlvr_lab.agents.environment import Trial
from rlvr_lab.agents.episode import Episode
from rlvr_lab.agents.load import is_harbor_source, load_harbor_tasks
from rlvr_lab.agents.task import HarborTask

__all__ = [
    "Agent",
    "Episode",
    "HarborTask",
    "ScriptedAgent",
    "ShellAgent",
    "Trial",
    "is_harbor_source",
    "load_harbor_tasks",
    "oracle_fault",
    "run_trial",
]
