"""A Harbor task, as it was read from its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlvr_lab.sandbox import Image, Limits
from rlvr_lab.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What one machine is started with."""

    image: Image
    limits: Limits
    cpus: float = 1
    """What it asks for. No back end reserves any, and an evaluation says so."""
    workdir: str | None = None
    """None leaves it to the image."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    network: bool = True
    """Whether the task would have it. The user must allow it too."""
    files: Path | None = None
    """A folder to copy into the working directory, for an image that was built without it."""


@dataclass(frozen=True, kw_only=True, repr=False)
class HarborTask:
    """The agent is shown `instruction`, and works in a machine made from `image`."""

    name: str
    path: Path
    instruction: str
    agent: Setting
    grader: Setting
    agent_seconds: float
    verifier_seconds: float
    artifacts: tuple[str, ...] = ()
    """Paths that reach the grader besides the working directory."""
    own_grader: bool = False
    """The task itself asks for separate grading. It always gets that, on its artifacts alone."""
    reward_key: str | None = None
    """The entry of reward.json that is the reward, where the tests write several."""
    solution_env: Mapping[str, str] = field(default_factory=dict, hash=False)
    unsupported: tuple[str, ...] = ()
    """What the task asks for and we cannot give. Such a task is never run."""
    digest: str = ""
    """Of the files that can move its score."""
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def image(self) -> Image:
        return self.agent.image

    @property
    def limits(self) -> Limits:
        return self.agent.limits

    @property
    def has_solution(self) -> bool:
        return (self.path / "solution" / "solve.sh").is_file()

    def as_task(self) -> Task:
        """What a run folder keeps of it."""
        return Task(self.name, self.instruction, meta={"digest": self.digest})

    def __repr__(self) -> str:
        return f"HarborTask({self.name!r})"
