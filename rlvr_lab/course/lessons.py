"""The lessons: finding them, reading their parameters, and running them through papermill."""

import ast
import contextlib
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.installation import shipped
from rlvr_lab.profiles import choose_profile
from rlvr_lab.stills import keep_stills


@dataclass(frozen=True)
class LessonResult:
    lesson: str
    notebook: Path
    """The executed copy, which is kept as far as it got if the lesson failed."""
    seconds: float
    error: str | None = None
    """Which cell failed, and how."""
    summary: str = ""
    """The output of the cell tagged `summary`, if the lesson has one."""

    @property
    def passed(self) -> bool:
        return self.error is None


def run_lessons(
    *lessons: str | os.PathLike[str],
    profile: str | None = None,
    out: str | os.PathLike[str] = "runs/lessons",
    parameters: Mapping[str, object] | None = None,
) -> list[LessonResult]:
    """Run lessons without a browser, each in a fresh kernel. One that fails does not stop the others.

    Args:
        *lessons: Each is a number such as "01", a full name, or the path of a notebook. With none, all run.
        profile: "smoke", "laptop" or "gpu". The default is `RLVR_PROFILE`, or else "laptop".
        out: The folder for the executed notebooks, which is also the kernels' working directory.
        parameters: Values for the names in the lessons' `parameters` cells. Each reaches the lessons that
            declare it.
    """
    given: dict[str, Any] = dict(parameters or {})
    asked = given.pop("PROFILE", profile)
    if profile and asked != profile:
        raise InputError(f"The profile is given as both {profile} and {asked}. Give one.")
    profile = choose_profile(asked)
    paths = find_lessons(lessons)
    values = _parameters_by_lesson(paths, given, profile)
    folder = _make_output_folder(Path(out), paths)

    results = []
    for number, path in enumerate(paths, 1):
        print(f"[{number}/{len(paths)}] Running {path.stem} at {profile}", file=sys.stderr, flush=True)
        start = time.monotonic()
        error = _execute(path, folder / path.name, values[path])
        _replace_widgets_with_stills(folder / path.name)
        seconds, summary = time.monotonic() - start, "" if error else _summary(folder / path.name)
        results.append(LessonResult(path.stem, Path(out) / path.name, seconds, error, summary))
    return results


def find_lessons(names: Sequence[str | os.PathLike[str]] = ()) -> list[Path]:
    """Lessons by number, by full name or by the path of a notebook. With no names, all of them in order."""
    course = sorted(shipped("notebooks").glob("*.ipynb"))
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


def _parameters_by_lesson(
    paths: Sequence[Path], given: dict[str, Any], profile: str
) -> dict[Path, dict[str, Any]]:
    declared = {path: declared_parameters(path) for path in paths}
    known = dict.fromkeys(name for names in declared.values() for name in names)
    for name in given:
        if name not in known:
            raise InputError(f"No chosen lesson has a parameter {name!r}. Choose from: {', '.join(known)}.")
    return {
        path: {
            name: parameter_value(name, v, defaults[name]) for name, v in given.items() if name in defaults
        }
        | ({"PROFILE": profile} if "PROFILE" in defaults else {})
        for path, defaults in declared.items()
    }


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
                f"The parameters cell of {path} is not plain Python ({error}). Fix it."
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


def _make_output_folder(out: Path, paths: Sequence[Path]) -> Path:
    """Only an earlier run's copy may be replaced, never a notebook that someone wrote."""
    if len({path.name for path in paths}) < len(paths):
        raise InputError("Two of the notebooks have the same name. Run them into different folders.")
    for path in paths:
        target = out / path.name
        if target.exists() and (target.samefile(path) or "papermill" not in read_notebook(target).metadata):
            raise InputError(f"Running would overwrite your notebook {target}. Choose another output folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out} ({error.strerror}). Choose another.") from None
    return out.resolve()


def _execute(path: Path, target: Path, parameters: dict[str, Any]) -> str | None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    from rlvr_lab.course.kernel import OwnKernel

    # papermill warns about the `import os` in every parameters cell, and about having no code formatter.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        papermill.execute_notebook(
            _literal(path),
            _literal(target),
            parameters,
            kernel_name="python3",
            language="python",
            kernel_manager_class=OwnKernel,
            cwd=target.parent,
            progress_bar=sys.stderr.isatty(),
        )
    except papermill.PapermillExecutionError as error:
        reason = " ".join(error.evalue.split())[:300]
        return f"{_name_cell(error.exec_count, error.source)}: {error.ename}: {reason}"
    except DeadKernelError:
        cells = [cell for cell in read_notebook(target).cells if cell.cell_type == "code"]
        begun = [cell for cell in cells if cell.metadata.papermill.get("start_time") and cell.source.strip()]
        cell = _name_cell(len(begun), begun[-1].source) if begun else "before the first cell"
        return f"{cell}: the kernel died, most often for want of memory"
    except RuntimeError as error:
        return f"the kernel did not start ({error}). Run `rlvr-lab doctor`."
    return None


def _replace_widgets_with_stills(executed: Path) -> None:
    """With no kernel behind them, the widgets' controls would do nothing."""
    import nbformat

    if executed.exists():
        keep_stills(notebook := read_notebook(executed))
        nbformat.write(notebook, executed)


def _summary(executed: Path) -> str:
    cells = [cell for cell in read_notebook(executed).cells if "summary" in cell.metadata.get("tags", ())]
    outputs = [
        output for cell in cells for output in cell.get("outputs", ()) if output.get("name") != "stderr"
    ]
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs).strip()


def _name_cell(count: int, source: str) -> str:
    first_line = source.strip().partition("\n")[0]
    return f"cell [{count}] `{first_line[:60]}`"


def _literal(path: Path) -> str:
    """papermill reads a path as a template."""
    return str(path).replace("{", "{{").replace("}", "}}")
