"""Running lessons through papermill."""

import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_lab.course.lessons import declared_parameters, find_lessons, parameter_value, read_notebook
from rlvr_lab.errors import InputError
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
    parameters: Mapping[str, Any] | None = None,
) -> list[LessonResult]:
    """Run the named lessons, or all, each in a fresh kernel whose working directory is `out`.

    A parameter reaches the lessons that declare it. A lesson that fails does not stop the others.
    """
    parameters = dict(parameters or {})
    asked = parameters.pop("PROFILE", profile)
    if profile and asked != profile:
        raise InputError(f"The profile is given as both {profile} and {asked}. Give one.")
    profile = choose_profile(asked)
    paths = find_lessons(lessons)
    values = _share_out(paths, parameters, profile)
    folder = _prepare(Path(out), paths)

    results = []
    for number, path in enumerate(paths, 1):
        print(f"[{number}/{len(paths)}] Running {path.stem} at {profile}", file=sys.stderr, flush=True)
        start = time.monotonic()
        error = _execute(path, folder / path.name, values[path])
        _leave_stills(folder / path.name)
        seconds, summary = time.monotonic() - start, "" if error else _summary(folder / path.name)
        results.append(LessonResult(path.stem, Path(out) / path.name, seconds, error, summary))
    return results


def _share_out(paths: Sequence[Path], given: dict[str, Any], profile: str) -> dict[Path, dict[str, Any]]:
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


def _prepare(out: Path, paths: Sequence[Path]) -> Path:
    """Make the folder. Only an earlier run's copy may be replaced, never a notebook that someone wrote."""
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


def _leave_stills(executed: Path) -> None:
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
