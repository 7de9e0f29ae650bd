"""Opening the lessons in JupyterLab."""

import os
import sys
from pathlib import Path
from typing import Any

from rlvr_lab.course.copies import START, copy_course
from rlvr_lab.course.lessons import lessons_folder
from rlvr_lab.errors import InputError


def open_lab(
    folder: str | os.PathLike[str] = "rlvr-lessons", *, port: int | None = None, browser: bool = True
) -> None:
    """Copy the lessons into `folder` and serve it with JupyterLab, to this machine only, until Ctrl-C."""
    if port is not None and not 0 < port < 65536:
        raise InputError(f"There is no port {port}. Give a number from 1 to 65535.")
    root = Path(folder).expanduser().resolve()
    if root == lessons_folder().resolve():  # An author, editing the originals. Their links lead up a level.
        root, start = root.parent, f"{root.name}/{START}"
    else:
        _copy(root)
        start = START

    # This environment's kernel, before any that the user registered.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    from jupyterlab.labapp import LabApp

    from rlvr_lab.course.kernel import SHUTDOWN_SECONDS

    server = LabApp.initialize_server(
        [
            f"--ServerApp.root_dir={root}",
            "--ServerApp.ip=127.0.0.1",
            "--ServerApp.allow_root=True",  # In a container there is often no other user.
            "--ServerApp.jpserver_extensions=rlvr_lab.stills=True",
            f"--KernelManager.shutdown_wait_time={SHUTDOWN_SECONDS}",
            f"--LabApp.default_url=/lab/tree/{start}",
            f"--LabApp.app_settings_dir={Path(__file__).with_name('settings')}",  # Markdown opens rendered.
            # These three would each call out to the internet.
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            *([] if port is None else [f"--ServerApp.port={port}"]),
            *([] if browser else ["--no-browser"]),
        ]
    )
    server.web_app.settings["page_config_hook"] = _without_announcements
    server.start()


def _copy(folder: Path) -> None:
    copied = copy_course(folder)
    said = {
        f"Copied to {folder}": copied.new,
        "Updated, as you had not changed them": copied.updated,
        "These have a newer version. Yours are kept: rename one and start again to get it": copied.outdated,
    }
    for what, places in said.items():
        if lessons := [place for place in places if place.endswith(".ipynb")]:
            print(f"{what}: {', '.join(lessons)}", file=sys.stderr)


def _without_announcements(handler: object, page: dict[str, Any]) -> dict[str, Any]:
    """With the news turned off, a notice that offers it would still cover a corner of the lesson."""
    plugins = [*page.get("disabledExtensions", ()), "@jupyterlab/apputils-extension:announcements"]
    return page | {"disabledExtensions": plugins}
