import argparse
import json
import sys
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import add_json, add_options, add_sandbox, add_sizes

# Each is the argument of `KernelEvaluator` with the same name.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "device": (str, "D", "cpu, cuda or cuda:N (default: the first GPU, if there is one)"),
    "gpu": (str, "NAME", "with --sandbox modal, the GPU to rent, such as H100"),
    "tolerance": (float, "T", "the relative error that is allowed (default: 1e-4 for float32)"),
    "iterations": (int, "N", "how many calls are timed (default: 100)"),
    "timeout": (float, "SECONDS", "for all the candidate's calls together (default: 30)"),
    "build_timeout": (float, "SECONDS", "for each compilation (default: 600)"),
    "memory_mb": (int, "MB", "for the reference, and for the candidate (default: 4096)"),
}


def add_parser(subparsers: Any) -> None:
    about = "Compile, check and time a kernel against its PyTorch reference. Exits 1 unless it is right."
    parser = subparsers.add_parser("kernel", help=about, description=about)
    problem = "a file in KernelBench's convention, or a built-in name. For a suite: a folder, or `kernels`"
    parser.add_argument("problem", metavar="PROBLEM", help=problem)
    candidate = "a file that defines ModelNew. For a suite: a folder of them, named as the problems are"
    parser.add_argument("candidate", metavar="CANDIDATE", help=candidate)
    add_sizes(parser)
    allow = "let it use this PyTorch operator or library, or `all` (repeatable)"
    parser.add_argument("--allow", action="append", metavar="NAME", help=allow)
    vary = "use only the problem's own inputs, with no change of sign or scale"
    parser.add_argument("--no-vary", dest="vary", action="store_false", help=vary)
    add_options(parser, _OPTIONS)
    parser.add_argument(
        "--out", metavar="DIR", help="also write a run folder, which repeating the command resumes"
    )
    add_sandbox(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names = (*_OPTIONS, "sizes", "max_size", "allow", "vary", "sandbox", "out")
    result = rlvr_lab.evaluate_kernel(
        arguments.problem,
        arguments.candidate,
        on_result=lambda name, result: print(f"{name}: {result.status}", file=sys.stderr),
        **{name: value for name in names if (value := getattr(arguments, name)) is not None},
    )
    print(json.dumps(result.to_dict()) if arguments.json else result)
    if hasattr(result, "results"):
        return int(any(each.retry for each in result.results.values()))
    return 0 if result.passed else 1
