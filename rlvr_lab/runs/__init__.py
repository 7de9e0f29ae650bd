"""The run folder: the one thing that users store."""

from pathlib import Path

from rlvr_lab.runs.folder import FORMAT, Run, read_run
from rlvr_lab.runs.harbor import find_job, load_job
from rlvr_lab.runs.writer import RunWriter

__all__ = ["FORMAT", "Run", "RunWriter", "as_run", "load_run"]


def load_run(path: str | Path) -> Run:
    """Open a run folder, or a job folder that Harbor wrote. Its tables are pandas DataFrames.

    Args:
        path: The folder. Of a Harbor job, `JOB:AGENT` picks one of several agents or models, and `JOB#NAME` one of
            its named rewards.
    """
    folder = Path(path).expanduser()
    return load_job(*job) if (job := find_job(folder)) else read_run(folder)


def as_run(run: Run | str | Path) -> Run:
    """The folder as it is now, however it is named."""
    return load_run(run._address if isinstance(run, Run) else run)
