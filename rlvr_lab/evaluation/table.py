"""An evaluation's rollouts.jsonl while it is being written: which attempts are settled, and which were lost."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.printed import printable
from rlvr_lab.runs import RunWriter
from rlvr_lab.runs.folder import read_rows

Row = dict[str, Any]
Place = tuple[int, int]
"""An attempt: the index of its task, and its run."""


class RolloutTable:
    """Rows are appended as they come, and put in order at the end. A later row replaces one marked `retry`."""

    def __init__(self, writer: RunWriter, ids: Sequence[str], runs: int) -> None:
        writer.drop_torn_lines()
        self.writer, self.file = writer, writer.path / "rollouts.jsonl"
        self.places = [(task, run) for task in range(len(ids)) for run in range(runs)]
        self.settled: set[Place] = set()
        self.lost: dict[Place, Row] = {}
        self._index = {str(name): task for task, name in enumerate(ids)}
        for number, (row, _) in enumerate(read_rows(self.file), start=1):
            is_known = str(row.get("id")) in self._index and row.get("run") in range(runs)
            if not is_known or self._place(row) in self.settled:
                raise InputError(
                    f"{self.file}, row {number} does not belong there. Restore the file, or name another "
                    "output folder."
                )
            self._count(row)

    def missing(self) -> list[Place]:
        """The attempts that have no row."""
        return [place for place in self.places if place not in self.settled and place not in self.lost]

    def add(self, rows: Sequence[Row]) -> None:
        self.writer.append("rollouts", rows)
        for row in rows:
            self._count(row)

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in read_rows(self.file))

    def put_in_order(self) -> None:
        """Task by task, and within that run by run. Only offsets are held, as the file may be large."""
        starts: dict[Place, int] = {}
        start = count = 0
        for row, end in read_rows(self.file):
            starts[self._place(row)], start, count = start, end, count + 1
        if count == len(starts) and list(starts) == sorted(starts):
            return

        def ordered() -> Iterator[Row]:
            with self.file.open("rb") as lines:
                for place in sorted(starts):
                    lines.seek(starts[place])
                    yield json.loads(next(filter(bytes.strip, lines)))

        self.writer.write("rollouts", ordered())

    def check_complete(self, outage: Exception | None) -> None:
        """Leave the run unfinished if a passing fault cost it any attempt."""
        if not (left := len(self.places) - len(self.settled)):
            return
        cause = outage or Counter(row["detail"] for row in self.lost.values()).most_common(1)[0][0]
        raise InputError(
            f"{self.writer.path} is unfinished: {left} of {len(self.places)} attempts have no score, through a "
            f"fault that may pass ({printable(' '.join(str(cause).split()).rstrip('.'))}). Repeat the command "
            "to try just those again, or add --accept-unscored to finish without them."
        )

    def _place(self, row: Row) -> Place:
        return self._index[str(row["id"])], row["run"]

    def _count(self, row: Row) -> None:
        place = self._place(row)
        if row.get("retry"):
            self.lost[place] = row
        else:
            self.lost.pop(place, None)
            self.settled.add(place)
