"""Where the lessons are, and which parameters each one takes."""

import ast
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.installation import shipped


def lessons_folder() -> Path:
    return shipped("notebooks")


def find_lessons(names: Sequence[str | os.PathLike[str]] = ()) -> list[Path]:
    """Lessons by number, by full name or by the path of a notebook. With no names, all of them in order."""
    course = sorted(lessons_folder().glob("*.ipynb"))
    found = []
    for name in map(str, names):
        matches = [path for path in course if name.zfill(2) in (path.name, path.stem, path.stem[:2])]
        if name.endswith(".ipynb") and Path(name).is_file():
            matches = [Path(name).resolve()]
        if not matches:
            raise InputError(
                f"There is no lesson {name!r}. Choose from: {', '.join(p.stem for p in course)}."
            )
        found.append(matches[0])
    return list(dict.fromkeys(found)) or course


def read_notebook(path: Path) -> Any:
    import nbformat

    try:
        return nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(
            f"{path} is not a readable notebook ({error}). Replace it with a whole one."
        ) from None


def declared_parameters(path: Path) -> dict[str, Any]:
    """The names that a lesson's `parameters` cell sets, each with its default if that is a literal."""
    declared: dict[str, Any] = {}
    for cell in read_notebook(path).cells:
        if "parameters" not in cell.metadata.get("tags", ()):
            continue
        try:
            statements = ast.parse(cell.source).body
        except SyntaxError as error:
            raise InputError(
                f"The parameters cell of {path} is not plain Python ({error}). Mend it."
            ) from None
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    declared[name] = None
                    with contextlib.suppress(ValueError):
                        declared[name] = ast.literal_eval(value)
    return declared


def parameter_value(name: str, value: Any, default: Any) -> Any:
    """Read typed text as the kind of value that the lesson's own default is."""
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if not isinstance(value, str):
        return value
    if not isinstance(default, str):
        words = {"true": True, "false": False, "none": None}
        with contextlib.suppress(ValueError, SyntaxError):
            value = words[value.lower()] if value.lower() in words else ast.literal_eval(value)
        if isinstance(default, int | float) and not isinstance(value, int | float | None):
            raise InputError(f"{name} cannot be {value!r}. Give a value like its default, {default!r}.")
    if isinstance(value, str):
        # The lesson runs in the output folder, where a path typed here would lead nowhere.
        path = value.partition(":")[0]
        # A bare word is a folder only if that is a model.
        files = (path, f"{path}/config.json", f"{path}/run.json")
        if any(map(os.path.isfile, files)) or ("/" in path and os.path.isdir(path)):  # noqa: PTH112 - never raise
            return str(Path(path).absolute()) + value.removeprefix(path)
    return value
