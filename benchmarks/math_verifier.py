"""Throughput of the math verifier beside TRL's `accuracy_reward`, on the same completions in the same run.

Every measurement runs in a new interpreter, so every cache is cold. The import there is not timed.
Each side is timed twice: from nothing, which counts the start-up of any worker that the set needs, and with
its workers already started on an answer that is in neither set. Exits 1 if either ratio misses its target.
"""

import argparse
import gzip
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

TARGETS = {"gsm8k": 15, "math": 3}
BATCH = 64  # Eight prompts with eight rollouts each.

Row = tuple[str, str, bool]  # Gold, completion, published label.
Grader = Callable[[list[Row]], list[float | None]]


def read(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def gsm8k_rows(datasets: Path) -> list[Row]:
    """The published model solutions, with their last line, `A: 18`, rewritten as a box."""
    rows = []
    for problem in read(datasets / "gsm8k_model_solutions" / "solutions.jsonl.gz"):
        gold = problem["ground_truth"].rpartition("A: ")[2]
        for sample in (value for value in problem.values() if isinstance(value, dict)):
            working, marker, answer = sample["solution"].rpartition("\nA: ")
            completion = f"{working}\nThe answer is $\\boxed{{{answer}}}$." if marker else answer
            rows.append((gold, completion, sample["is_correct"]))
    return rows


def math_rows(datasets: Path) -> list[Row]:
    return [
        (problem["answer"], completion, label)
        for problem in read(datasets / "math_model_solutions" / "solutions.jsonl.gz")
        for completion, label in zip(problem["response"], problem["score"], strict=True)
    ]


def ours() -> Grader:
    from rlvr_lab import MathVerifier, Task

    def grade(rows: list[Row]) -> list[float | None]:
        scores = MathVerifier().batch([row[1] for row in rows], [Task(answer=row[0]) for row in rows])
        return [score.reward for score in scores]

    return grade


def trl() -> Grader:
    from trl.rewards import accuracy_reward

    # The gold goes in $...$, without which TRL skips or misreads bare LaTeX.
    return lambda rows: accuracy_reward(
        [[{"content": row[1]}] for row in rows], [f"${row[0]}$" for row in rows]
    )


def measure(side: Callable[[], Grader], rows: list[Row], started: bool) -> tuple[float, int]:
    """The seconds taken, and how many rewards agree with the published labels."""
    grade = side()
    if started and grade([(r"7\sqrt{11}", r"$\boxed{\sqrt{539}}$", True)]) != [1.0]:
        raise RuntimeError(f"{side.__name__} did not start properly.")
    start = time.perf_counter()
    rewards = [reward for at in range(0, len(rows), BATCH) for reward in grade(rows[at : at + BATCH])]
    seconds = time.perf_counter() - start
    return seconds, sum(reward == row[2] for reward, row in zip(rewards, rows, strict=True))


def compare(rows: list[Row], target: int) -> dict[str, Any]:
    sides: dict[str, dict[str, float]] = {"ours": {}, "trl": {}}
    for key, started in (("seconds", True), ("seconds_with_startup", False)):
        for side in (ours, trl):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
                seconds, agreed = fresh.submit(measure, side, rows, started).result()
            sides[side.__name__] |= {key: seconds, "agrees_with_labels": agreed}
    return {
        "answers": len(rows),
        **sides,
        "ratio": sides["trl"]["seconds"] / sides["ours"]["seconds"],
        "ratio_with_startup": sides["trl"]["seconds_with_startup"] / sides["ours"]["seconds_with_startup"],
        "target": target,
    }


def report(name: str, result: dict[str, Any]) -> None:
    count, mine, theirs = result["answers"], result["ours"], result["trl"]
    print(f"{name}: {count} answers, target {result['target']}x")
    for label, suffix in (("not counted", ""), ("counted", "_with_startup")):
        print(
            f"  worker start-up {label}: ours {count / mine['seconds' + suffix]:,.0f} a second, "
            f"TRL {count / theirs['seconds' + suffix]:,.0f}, ratio {result['ratio' + suffix]:.1f}x"
        )
    print(f"  agree with the labels: ours {mine['agrees_with_labels']}, TRL {theirs['agrees_with_labels']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--datasets", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "datasets"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    try:
        sets = {"gsm8k": gsm8k_rows(options.datasets), "math": math_rows(options.datasets)}
    except FileNotFoundError as error:
        parser.exit(2, f"{error.filename} is missing. Name the data sets' folder with --datasets.\n")
    results = {name: compare(rows, TARGETS[name]) for name, rows in sets.items()}
    if options.json:
        print(json.dumps(results))
    else:
        for name, result in results.items():
            report(name, result)
    return int(any(min(r["ratio"], r["ratio_with_startup"]) < r["target"] for r in results.values()))


if __name__ == "__main__":
    sys.exit(main())
