"""This install: its version, its folders, and whether it is whole or for grading (`grading/pyproject.toml`)."""

import os
from pathlib import Path

VERSION = "0.1.0"

WHOLE_INSTALL = (
    "For everything, run `pip install .` in a clone of rlvr-lab, outside any trainer's environment."
)
# Grading can use each of these by itself: for a hub data set, a judge, and kernels.
_OPTIONAL = {"datasets": "datasets>=4", "openai": "openai>=3,<4", "torch": "torch>=2.8,<3"}


def is_grading_install() -> bool:
    from importlib import metadata  # Slow enough to be felt in `--help`.

    try:
        return metadata.version("rlvr-lab").endswith("+grading")
    except metadata.PackageNotFoundError:
        return False


def missing_from_grading(module: str) -> str:
    """What to do about a module that the grading install lacks."""
    remedy = f'Run: pip install "{_OPTIONAL[module]}"' if module in _OPTIONAL else WHOLE_INSTALL
    return f"This needs {module}, which the grading install leaves out. {remedy}"


def shipped(name: str) -> Path:
    """A folder that comes with the library. A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    return (package if (package / name).is_dir() else package.parent) / name


def cache_folder(name: str) -> Path:
    """Where we keep what can be made or fetched again. It may not exist yet."""
    root = os.environ.get("RLVR_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlvr-lab")
    return Path(root, name).expanduser()
