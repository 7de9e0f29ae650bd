"""The laptop recipe on several seeds: sampled accuracy before and after, strict and lenient.

Lesson 06 measures what the untrained model can do with a better prompt and a longer limit.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from rlvr_lab import LocalPolicy, MathVerifier, Task, train, word_problems

UNSEEN_TASKS = 100


def percent_right(completions: list[str], references: list[str]) -> dict[str, float]:
    tasks = [Task(answer=reference) for reference in references]
    readers = {"strict": MathVerifier(), "lenient": MathVerifier(last_number=True)}
    return {
        name: 100 * sum(s.passed for s in r.batch(completions, tasks)) / len(tasks)
        for name, r in readers.items()
    }


def measure(seed: int, keep: Path | None) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        out = keep / f"seed{seed}" if keep else scratch
        start = time.perf_counter()
        run = train(out, profile="laptop", seed=seed, keep_checkpoints=0)
        minutes = (time.perf_counter() - start) / 60
        before, after = (
            percent_right(list(r["completion"]), list(r["answer"])) for _, r in run.heldout.groupby("step")
        )
        unseen = word_problems(UNSEEN_TASKS, split="unseen")
        how = {name: run.config[name] for name in ("examples", "max_tokens", "seed")}
        completions = LocalPolicy(run.model).sample([task.prompt for task in unseen], **how)
        return {
            "before": before,
            "after": after,
            "gain": {name: after[name] - before[name] for name in before},
            "after, unseen": percent_right(
                [completion.text for [completion] in completions], [task.answer for task in unseen]
            ),
            "minutes": {"train": minutes, "preflight's estimate": run.info["preflight"]["seconds"] / 60},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the run folders, as DIR/seed1 and so on"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {}
    for seed in arguments.seeds:
        results[seed] = measure(seed, arguments.keep)
        if not arguments.json:
            print(f"seed {seed}")
            for name, figures in results[seed].items():
                print(
                    f"  {name:15}" + "  ".join(f"{key} {value:5.1f}" for key, value in figures.items()),
                    flush=True,
                )
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
