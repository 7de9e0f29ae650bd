"""The kernel evaluator, in one run. It needs only the few packages that docs/kernels.md lists for the GPU path.

latency: a small C kernel that has never been built, on warm workers, beside a fresh process that builds the same loop
    with load_inline, checks 5 inputs and times 100 calls. The target is 10 times. Always on the CPU.
noise: each reference against itself, in another process. Its true speed-up is 1, so 95% of the intervals should hold 1.
    Under 90% is a miss.
suite: our honest kernels for the device, with fast_p.

Exits 1 if a target is missed, or an honest kernel fails.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rlvr_lab.kernels import KernelEvaluator, load_problems, shipped_kernel

FRESH = '''
import runpy, sys, timeit, torch
from torch.utils.cpp_extension import load_inline
problem = runpy.run_path(sys.argv[1])
module = load_inline("relu", """
torch::Tensor relu(torch::Tensor x) {
    auto out = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    for (long i = 0, count = x.numel(); i < count; i++) to[i] = from[i] > 0 ? from[i] : 0;
    return out;
}""", functions=["relu"], extra_cflags=["-O3"], build_directory=".")
reference = problem["Model"]()
for _ in range(5):
    [x] = problem["get_inputs"]()
    assert torch.allclose(module.relu(x), reference(x), 1e-4, 1e-4)
for model in (reference, module.relu):
    timeit.timeit(lambda: model(x), number=100)
'''


def latency(options: argparse.Namespace) -> dict[str, Any]:
    def timed(evaluator: KernelEvaluator, mark: int) -> float:
        source = shipped_kernel("c", "relu").read_text().replace("void relu", f"// {mark}\nvoid relu")
        start = time.perf_counter()
        if not (result := evaluator.evaluate("relu", source)).passed:
            raise RuntimeError(result.detail)
        return time.perf_counter() - start

    start = time.perf_counter()
    with KernelEvaluator(sandbox=options.sandbox, device="cpu") as evaluator:
        opening = time.perf_counter() - start
        new, cached = (statistics.median(timed(evaluator, mark) for mark in range(5)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # For ninja.
        command = [sys.executable, "-c", FRESH, str(shipped_kernel("problems", "relu"))]
        fresh = []
        for _ in range(2):  # The second finds its build.
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=os.environ | path, check=True)
            fresh.append(time.perf_counter() - start)
    seconds = {"opening": opening, "new": new, "cached": cached, "fresh": fresh[0], "fresh_cached": fresh[1]}
    return {"seconds": seconds, "ratio": fresh[0] / new, "met": fresh[0] / new >= 10}


def noise(options: argparse.Namespace) -> dict[str, Any]:
    with KernelEvaluator(sandbox=options.sandbox, allow="all") as evaluator:
        results = [
            evaluator.evaluate(problem, problem.source + "\nModelNew = Model\n")
            for problem in load_problems()
            for _ in range(options.repeats)
        ]
    speedups = [result.speedup or 0 for result in results]
    claims = sum(result.counted_speedup != 1 for result in results)
    return {
        "device": results[0].device,
        "speedups": [min(speedups), statistics.median(speedups), max(speedups)],
        "false_claims": claims,
        "of": len(results),
        "met": claims <= 0.1 * len(results),
    }


def suite(options: argparse.Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {"met": True}
    with KernelEvaluator(sandbox=options.sandbox) as evaluator:
        found["machine"] = evaluator.settings()
        for kind in ["c"] if evaluator.device == "cpu" else ["triton", "cuda"]:
            done = evaluator.suite("kernels", shipped_kernel(kind))
            found[kind] = {name: result.speedup or result.detail for name, result in done.results.items()}
            found[kind]["fast_1"] = done.fast_p(1)
            found["met"] &= all(result.outcome == "correct" for result in done.results.values())
    return found


def main() -> int:
    parts = {part.__name__: part for part in (latency, noise, suite)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--sandbox", metavar="B")
    parser.add_argument("--repeats", type=int, default=10, help="of each problem, for the noise")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["RLVR_CACHE"]:
        results = {name: parts[name](options) for name in options.only or parts}
    print(json.dumps(results, indent=1))
    return int(not all(result["met"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
