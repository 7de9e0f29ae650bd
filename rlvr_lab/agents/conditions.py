"""The conditions of a result on agent tasks: everything but the model that can move a score."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlvr_lab.agents.agent import Agent, ScriptedAgent, ShellAgent
from rlvr_lab.agents.shell import EXAMPLE, SHOWN_CHARACTERS, SYSTEM
from rlvr_lab.agents.task import HarborTask
from rlvr_lab.runs.digests import digest
from rlvr_lab.sandbox import Sandbox


def agent_conditions(
    tasks: Sequence[HarborTask],
    agent: Agent,
    sandbox: Sandbox,
    *,
    grading: str,
    network: bool,
    pass_env: Sequence[str] = (),
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Of the variables that were passed it holds the names, and never the values."""
    content = digest(sorted([task.name, task.digest, task.instruction] for task in tasks))
    found: dict[str, Any] = {
        "suite": {"tasks": len(tasks), "content": content, "variables": sorted(set(pass_env))},
        "verifier": {"name": "harbor"},
        "agent": {"name": agent.name},
        "prompt": None,
        "sampling": None,
        "limits": None,
        "sandbox": sandbox.describe(),
        "grading": grading,
        "network": network,
        "libraries": {},
    }
    if isinstance(agent, ScriptedAgent):
        found["agent"]["commands"] = digest(agent.commands)
    if isinstance(agent, ShellAgent):
        found["prompt"] = {
            "system": SYSTEM,
            "examples": [list(turn) for turn in EXAMPLE],
            "chat_template_kwargs": dict(chat_template_kwargs or {}),
        }
        found["sampling"] = {"temperature": agent.temperature}
        found["limits"] = {name: getattr(agent, name) for name in ("max_turns", "max_tokens", "seconds")}
        found["limits"]["output_characters"] = SHOWN_CHARACTERS
    return found
