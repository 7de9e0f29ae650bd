"""A lesson's experiments, run in a sandbox, or recalled from a recording on a machine that has none."""

import copy
import json
from collections.abc import Callable
from typing import Any

from IPython.display import HTML, display

from rlvr_lab.display.recorded import recorded
from rlvr_lab.display.style import ORANGE
from rlvr_lab.display.widgets import as_text, callout
from rlvr_lab.sandbox import NoSandbox, Sandbox, SandboxError, open_sandbox


class Replay:
    """`replay(experiment)` gives what the function returns, which must be JSON. A recording is found by its name."""

    def __init__(self, recording: str, opener: Callable[[], Sandbox] = open_sandbox) -> None:
        self.file = recorded(recording)
        self.results: dict[str, Any] = {}
        self.sandbox: Sandbox | None = None
        try:
            self.sandbox = opener()
        except (NoSandbox, SandboxError) as error:
            print(f"{error}\nUntil then, cells that need a sandbox show recorded results, and say so.")

    def __call__(self, experiment: Callable[[], Any]) -> Any:
        if self.sandbox:
            self.results[experiment.__name__] = experiment()
            return copy.deepcopy(self.results[experiment.__name__])  # The lesson may change what it gets.
        recording = json.loads(self.file.read_bytes())
        label = as_text(f"not run here, as there is no sandbox. Made on {recording['hardware']}.")
        display(HTML(callout(f"<b>recorded</b>: {label}", ORANGE)))
        return recording["results"][experiment.__name__]

    def save(self, *, command: str, hardware: str) -> None:
        about = {
            "command": command,
            "hardware": hardware,
            "sandbox": self.sandbox and self.sandbox.describe(),
        }
        self.file.write_text(json.dumps({**about, "results": self.results}) + "\n")
