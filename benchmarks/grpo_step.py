"""Seconds a GRPO step: the fast path beside stock TRL, in turn, each in a process of its own.

Both start from SmolLM2-135M-Instruct on word problems: 4 prompts x 8 rollouts, 32 tokens, a one-line
instruction, and a reward of 0.9 for the last number and 0.1 for marking it. Lesson 06's worked example is left
out, because the fast path reads it once a batch and stock TRL once a rollout, which would flatter us.
The learning rate is 0, so completions stay as long and as varied as an untrained model's. The optimiser does the
same work at any rate. Run it on an idle machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import nullcontext
from typing import Any

PHASES = ("sample", "reward", "gradient", "optimiser")
CASES: dict[str, dict[str, Any]] = {
    "fast": {},
    "fast, no uniform groups": {"mixed": True},
    "fast, ten times the batch": {"mixed": True, "scale": 10},
}


def noise(completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def peak_flops() -> float:
    import torch

    from rlvr_lab.policy.matmul import matmul

    matrix, times = torch.rand(2048, 2048), []
    for _ in range(6):
        start = time.perf_counter()
        matmul(matrix, matrix)
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def floor_seconds(run: Any, steps: Any) -> dict[str, float]:
    """A step's matrix products alone, at the peak rate: each prompt once, and each completion token once.

    Sampling is the forward pass, so the gradient's floor is the backward pass alone.
    """
    from rlvr_lab import LocalPolicy
    from rlvr_lab.policy.prompts import as_messages

    policy, rows = LocalPolicy(run.config["model"]), run.rollouts[run.rollouts["step"].isin(steps)]
    weights = policy.model.num_parameters()
    body = weights - policy.model.get_output_embeddings().weight.numel()

    def forward(rows: Any) -> float:
        prompts = rows.drop_duplicates(["step", "group"])["prompt"]
        read = sum(
            len(policy.encode(policy.render(as_messages(p, template=run.config["template"]))))
            for p in prompts
        )
        return 2 * (body * read + weights * rows["tokens"].sum()) / flops / len(steps)

    flops = peak_flops()
    return {"sample": forward(rows), "gradient": 2 * forward(rows[rows["advantage"] != 0])}


def measure(
    steps: int, mixed: bool = False, scale: int = 1, tuned: bool = False, **settings: Any
) -> dict[str, Any]:
    import rlvr_lab
    from rlvr_lab.policy.device import reusing_memory
    from rlvr_lab.training import preflight
    from rlvr_lab.training.recipes import ANSWER_TEMPLATE

    preflight.GROUPS = 1  # Preflight is not being timed.
    lenient = rlvr_lab.MathVerifier(last_number=True)
    reward = rlvr_lab.weighted(
        {"correct": (lenient, 0.9), "format": (lambda completion: "Answer:" in completion, 0.1)}
    )
    with tempfile.TemporaryDirectory() as out, reusing_memory() if tuned else nullcontext():
        run = rlvr_lab.train(
            out,
            profile="laptop",
            device="cpu",
            steps=1 + steps if scale == 1 else 1,
            prompts_per_step=4 * scale,
            group_size=8,
            max_tokens=32,
            verifier=noise if mixed else reward,
            template=ANSWER_TEMPLATE,
            learning_rate=0,
            heldout=[],
            watch=lambda run: None,
            **settings,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        timed = run.metrics.tail(steps)  # Without the first step, in which memory is first touched.
        means = timed.mean(numeric_only=True)
        return {
            "seconds": means["seconds"],
            "peak_gb": peak / 1e9,
            "uniform_groups": means["uniform_groups"],
            "length": means["length"],
            "phases": {phase: means[f"seconds/{phase}"] for phase in PHASES},
            "floor": floor_seconds(run, timed["step"]),
        }


def in_a_fresh_process(name: str, **options: Any) -> dict[str, Any]:
    print(f"{name} ...", file=sys.stderr)
    command = [sys.executable, __file__, "--one", json.dumps(options)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="steps to time, after one to warm up")
    parser.add_argument(
        "--micro-batches", type=int, nargs="+", default=[8, 16, 32], help="to try for stock TRL"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(**json.loads(arguments.one))))
        return

    stock = {f"stock, micro-batch {n}": {"engine": "trl", "micro_batch": n} for n in arguments.micro_batches}
    results = {
        name: in_a_fresh_process(name, steps=arguments.steps, **case)
        for name, case in (CASES | stock).items()
    }
    best = min(stock, key=lambda name: results[name]["seconds"])
    tuned = f"{best}, our allocator setting"
    results[tuned] = in_a_fresh_process(tuned, steps=arguments.steps, tuned=True, **stock[best])
    summary = {
        "speedup": results[best]["seconds"] / results["fast"]["seconds"],
        "peak_gb": results["fast"]["peak_gb"],
        "speedup_no_uniform_groups": results[best]["seconds"] / results["fast, no uniform groups"]["seconds"],
        "speedup_over_tuned": results[tuned]["seconds"] / results["fast"]["seconds"],
    }
    if arguments.json:
        print(json.dumps(summary | {"baseline": best, "cases": results}))
        return
    print(f"{'':46}{'s/step':>7}{'GB':>6}{'uniform':>9}  phases in seconds (times their floor)")
    for name, r in results.items():
        phases = "  ".join(
            f"{phase} {spent:.1f}" + (f" ({spent / r['floor'][phase]:.1f}x)" if r["floor"].get(phase) else "")
            for phase, spent in r["phases"].items()
        )
        print(f"{name:46}{r['seconds']:7.1f}{r['peak_gb']:6.1f}{r['uniform_groups']:9.0%}  {phases}")
    print(", ".join(f"{name} {value:.2f}" for name, value in summary.items()))


if __name__ == "__main__":
    main()
