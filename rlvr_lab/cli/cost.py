import argparse
import json
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import add_json, add_options

# Each is the input of `cost` with the same name.
_OPTIONS: dict[str, dict[str, tuple[type, str, str]]] = {
    "the job": {
        "preset": (str, "NAME", "start from math, code, swe, kernels or speedrun"),
        "like": (str, "RUN", "start from a run folder's settings, lengths and pace"),
        "prompts": (int, "N", "tasks in a step"),
        "group_size": (int, "G", "rollouts of each task"),
        "steps": (int, "N", "(default: 1)"),
        "turns": (int, "T", "replies in a rollout, each evaluated once (default: 1)"),
        "parameters": (float, "N", "the model's size (default: 7e9)"),
        "prompt_tokens": (float, "N", "(default: 256)"),
        "reply_tokens": (float, "N", "for each turn (default: 512)"),
        "output_tokens": (float, "N", "what the sandbox prints after each turn (default: 0)"),
        "heldout_tasks": (int, "N", "scored before and after training (default: 0)"),
        "heldout_every": (int, "N", "and every so many steps"),
        "start_seconds": (float, "S", "loading the model or starting its server (default: 0)"),
    },
    "evaluation": {
        "eval_seconds": (float, "S", "for one evaluation (default: 0)"),
        "concurrency": (int, "N", "the most sandboxes at once (default: no limit)"),
        "timeout": (float, "S", "for one rollout"),
        "billing": (str, "KIND", "pay while a sandbox is busy (default), for the episode, or for the pool"),
        "startup_seconds": (float, "S", "for a sandbox to start"),
        "failure_rate": (float, "SHARE", "of starts that fail, such as 0.02"),
        "failure_seconds": (float, "S", "what a failed start wastes (default: the timeout, or a start)"),
        "staleness": (int, "N", "batches that may be sampled ahead (default: 0, synchronous)"),
        "judge_seconds": (float, "S", "the wait for a step's verdicts"),
    },
    "prices": {
        "prices": (str, "FILE", "your own price file"),
        "sandbox_type": (str, "NAME", "none, cpu, gpu, or another in the price file"),
        "sandbox_price": (float, "D", "dollars for a sandbox-hour"),
        "sandbox_gpus": (int, "N", "GPUs in a sandbox, each at that price (default: 1)"),
        "hardware": (str, "NAME", "what samples and trains: h100 (default), a100 or laptop"),
        "gpus": (int, "N", "how many of those (default: 8)"),
        "gpu_memory": (float, "GB", "of each, which the model must fit in (default: the hardware's)"),
        "hardware_price": (float, "D", "dollars an hour for each"),
        "judge": (str, "NAME", "self-hosted-8b or gpt-4o"),
        "judge_price": (float, "D", "dollars for a million tokens judged"),
    },
}
_SWITCHES = {
    "training": "an evaluation: --prompts tasks, each tried --group-size times",
    "cache": "each turn reads the whole conversation again",
}


def add_parser(subparsers: Any) -> None:
    about = "Estimate a run's bill in dollars and wall time, or show what a run folder used."
    parser = subparsers.add_parser("cost", help=about, description=about)
    parser.add_argument("folder", nargs="?", metavar="RUN", help="a run folder, for its ledger and its bill")
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title)
        add_options(group, options)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--no-{name}", dest=name, action="store_false", default=None, help=text)
    lora = "only adapters are trained, so only the weights must fit in memory"
    parser.add_argument("--lora", action="store_true", default=None, help=lora)
    add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names = [*(name for options in _OPTIONS.values() for name in options), *_SWITCHES, "lora"]
    inputs = {name: getattr(arguments, name) for name in names}
    if arguments.folder is None:
        bill = rlvr_lab.cost(**inputs)
        print(json.dumps(bill.to_dict()) if arguments.json else bill)
        return 0
    used = rlvr_lab.ledger(arguments.folder)
    bill = used.bill(**inputs)
    print(json.dumps(bill.to_dict() | {"ledger": used.to_dict()}) if arguments.json else f"{used}\n\n{bill}")
    return 0
