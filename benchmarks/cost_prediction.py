"""Calibrate the cost model on three steps, predict three other real runs, then make them and print the errors.

Each run is a fresh process, timed from outside. A run with other tasks or another verifier is described by its
preflight, which trains nothing. Its throughput still comes from the three steps.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rlvr_lab import cost, ledger, preflight, train
from rlvr_lab.tasks import load_tasks

CALIBRATION: dict[str, Any] = {"steps": 3, "prompts_per_step": 8, "group_size": 8, "heldout": 16}
RUNS: dict[str, dict[str, Any]] = {
    "math": {"steps": 12, "prompts_per_step": 8, "group_size": 4, "heldout": 64},
    "match": {"steps": 5, "prompts_per_step": 6, "group_size": 16, "heldout": 32, "verifier": "match"},
    "code": {"steps": 8, "prompts_per_step": 4, "group_size": 6, "heldout": 16, "verifier": "code"},
}


def arguments_of(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    source = "functions" if settings.get("verifier") == "code" else "word_problems"
    heldout = load_tasks(source, split="test", limit=settings["heldout"])
    return settings | {"profile": "laptop", "tasks": source, "heldout": heldout, "seed": seed}


def timed(name: str, out: Path, seed: int) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, __file__, "--train", name, str(out), "--seed", str(seed)], check=True)
    return time.perf_counter() - began


def predict(settings: dict[str, Any], short: Path, seed: int) -> float:
    if "verifier" in settings:
        return preflight(**arguments_of(settings, seed)).bill(like=short).seconds
    sizes = {"prompts": settings["prompts_per_step"], "heldout_tasks": settings["heldout"]}
    return cost(like=short, steps=settings["steps"], group_size=settings["group_size"], **sizes).seconds


def measure(folder: Path, seed: int) -> dict[str, Any]:
    short = folder / "calibration"
    calibration = timed("calibration", short, seed)
    predicted = {name: predict(settings, short, seed + 1) for name, settings in RUNS.items()}
    rows = []
    for name, seconds in predicted.items():
        wall = timed(name, folder / name, seed + 1)
        booked = ledger(folder / name).total_seconds
        rows.append(
            {"run": name, "predicted": seconds, "wall": wall, "ledger": booked, "error": seconds / wall - 1}
        )
    return {"calibration_seconds": calibration, "runs": rows, "worst": max(abs(row["error"]) for row in rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        name, out = arguments.train
        train(out, **arguments_of(RUNS.get(name, CALIBRATION), arguments.seed))
        return
    with tempfile.TemporaryDirectory() as folder:
        result = measure(arguments.out or Path(folder), arguments.seed)
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"Calibrated on 3 steps of 8 x 8, in {result['calibration_seconds']:.0f} s.")
    for row, its in zip(result["runs"], RUNS.values(), strict=True):
        print(
            f"{row['run']:6}{its['steps']:3} steps of {its['prompts_per_step']} x {its['group_size']:<3}"
            f" predicted {row['predicted']:4.0f} s, took {row['wall']:4.0f} s"
            f" ({row['ledger']:.0f} s in its ledger): {row['error']:+.1%}"
        )


if __name__ == "__main__":
    main()
