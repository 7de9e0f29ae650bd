"""Run lessons at the `laptop` profile and write their outputs back into notebooks/."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat

from rlvr_lab import InputError, run_lessons
from rlvr_lab.course.lessons import find_lessons, read_notebook
from rlvr_lab.stills import STILL, WIDGET_MIME

MAX_BYTES = 1_000_000
# /opt/fixtures is in the image of lesson 09's leaky task.
LOCAL_PATH = re.compile(
    r"(?<![\w./<])/(?:home|Users|root|tmp|private|var|opt|usr|mnt)/(?!fixtures/)[\w.-]+|site-packages|\b[A-Z]:\\Users\\|"
    + re.escape(str(Path(__file__).resolve().parent.parent) + "/")
)


def own_cells(executed: Any) -> list[Any]:
    added = {"injected-parameters", "papermill-error-cell-tag"}
    return [cell for cell in executed.cells if not added.intersection(cell.metadata.get("tags", ()))]


def with_outputs(source: Any, executed: Any) -> Any:
    """`source` with the outputs of `executed`. Timings, widget state and all else stay behind."""
    ran = own_cells(executed)
    if [cell.source for cell in source.cells] != [cell.source for cell in ran]:
        raise InputError("its cells have changed since it was run")
    if executed.metadata.get("papermill", {}).get("parameters", {}) not in ({}, {"PROFILE": "laptop"}):
        raise InputError(
            f"it was run with {dict(executed.metadata.papermill.parameters)}, not as a reader would"
        )
    pairs = [(cell, done) for cell, done in zip(source.cells, ran, strict=True) if cell.cell_type == "code"]
    for count, (cell, done) in enumerate(pairs, 1):
        cell.execution_count = count if done.execution_count else None
        cell.outputs = []
        for output in done.outputs:
            if "execution_count" in output:
                output.execution_count = count
            output.get("metadata", {}).pop(STILL, None)
            was_widget = output.get("data", {}).pop(WIDGET_MIME, None)
            if was_widget and set(output.data) <= {"text/plain"}:
                continue  # A progress bar, say, which has no still.
            if output.get("name") == "stdout" and cell.outputs and cell.outputs[-1].get("name") == "stdout":
                cell.outputs[-1].text += output.text  # Where a stream is cut depends on timing.
            else:
                cell.outputs.append(output)
    return source


def faults(notebook: Any) -> list[str]:
    """Everything that should keep a notebook from being committed as it is."""
    found = [f"has {key} metadata" for key in ("papermill", "widgets") if key in notebook.metadata]
    if len(nbformat.writes(notebook).encode()) >= MAX_BYTES:
        found.append("is 1 MB or more")
    for number, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        problems = [f"has {key} metadata" for key in ("papermill", "execution") if key in cell.metadata]
        if cell.execution_count != number:
            problems.append("was not run in order")
        for output in cell.outputs:
            data = output.get("data", {})
            texts = [output.get("text", ""), *(v for mime, v in data.items() if mime.startswith("text/"))]
            if output.output_type == "error":
                problems.append(f"raised {output.ename}")
            if output.get("name") == "stderr":
                problems.append(f"wrote to stderr: {json.dumps(output.text[:100])}")
            if "\r" in output.get("text", ""):
                problems.append("holds progress-bar debris")
            if WIDGET_MIME in data:
                problems.append("refers to a live widget")
            if path := LOCAL_PATH.search("\n".join(texts)):
                problems.append(f"shows a local path: {path[0]}")
        found += [f"cell [{number}] {problem}" for problem in problems]
    return found


def refresh(path: Path, executed: Path) -> bool:
    """Write the outputs back, or say why not and leave the lesson as it was."""
    try:
        notebook = with_outputs(read_notebook(path), read_notebook(executed))
        problems = faults(notebook)
    except InputError as error:
        problems = [str(error)]
    if not problems:
        nbformat.write(notebook, path)
    for line in problems or ["refreshed"]:
        print(f"{path.stem}: {line}")
    return not problems


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="01 or a full name (default: all)")
    parser.add_argument(
        "--from", dest="folder", type=Path, metavar="DIR", help="take executed notebooks from DIR"
    )
    arguments = parser.parse_args(argv)
    paths = find_lessons(arguments.lessons)
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.folder:
            for result in run_lessons(*paths, profile="laptop", out=scratch):
                if result.error:
                    print(f"{result.lesson}: {result.error}")
        done = [refresh(path, (arguments.folder or Path(scratch)) / path.name) for path in paths]
    return 0 if all(done) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
