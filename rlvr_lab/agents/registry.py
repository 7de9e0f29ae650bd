"""Tasks from Harbor's registry. Harbor's own command downloads them, once, into our cache."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

from rlvr_lab.errors import InputError
from rlvr_lab.installation import cache_folder
from rlvr_lab.tasks.load import holds_harbor_tasks

_QUIET = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "NO_COLOR": "1", "COLUMNS": "400"}
_QUOTED_CHARACTERS = 300


def fetch_tasks(name: str) -> Path:
    """The folder of the data set or task `name`. The first copy is kept, so that a run can resume on it."""
    folder = cache_folder("harbor").absolute() / quote(name, safe="@")
    if not folder.is_dir():
        try:
            _download(name, folder)
        except OSError as error:
            raise InputError(f"Cannot fetch {name}: {error}. Mend that, or name a folder of tasks.") from None
    elif name.partition("@")[2] in ("", "latest", "head"):
        print(f"{name} is the copy in {folder}. Delete that to fetch the newest.", file=sys.stderr)
    return folder / name.partition("@")[0].rpartition("/")[2]


def _download(name: str, folder: Path) -> None:
    harbor = shutil.which("harbor") or shutil.which("harbor", path=Path(sys.executable).parent)
    if harbor is None:
        raise InputError(
            f"{name} is no folder here. As a name in Harbor's registry it needs the `harbor` command: "
            "install that with `uv tool install --python 3.12 harbor`, or name a folder of tasks."
        )
    print(f"Harbor is downloading {name}.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as draft:
        into = Path(draft, "tasks")
        done = subprocess.run(
            [harbor, "download", name, "--export", "--output-dir", str(into)],
            env=os.environ | _QUIET,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode or not any(map(holds_harbor_tasks, into.glob("*"))):
            said = " ".join("".join(c if c.isprintable() else " " for c in done.stdout).split())
            raise InputError(
                f'{name} is no folder here, and Harbor did not supply it: "{said[-_QUOTED_CHARACTERS:]}". '
                "Check the network, and the name with `harbor datasets list`."
            )
        try:
            into.rename(folder)
        except OSError:
            if not folder.is_dir():  # Or else another process has fetched it meanwhile.
                raise
