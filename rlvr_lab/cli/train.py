import argparse
import json
import os
import sys
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import (
    SAMPLING,
    SOURCES,
    add_agent_access,
    add_examples,
    add_field,
    add_json,
    add_options,
    add_sandbox,
    add_timeout,
    prints_to_stderr,
    timed_verifier,
)

# Each is the argument of `train` with the same name. Left out, it comes from the profile.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "profile": (str, "P", "smoke, laptop or gpu (default: RLVR_PROFILE, or laptop)"),
    "tasks": (str, "SRC", SOURCES),
    **SAMPLING,
    "model": (str, "M", "a hub id or a folder"),
    "steps": (int, "N", "how many batches of rollouts to learn from"),
    "seed": (int, "S", "the seed of task order and sampling"),
    "holdout": (float, "FRACTION", "keep this share of the tasks out of training, and test on them"),
    "heldout": (str, "SRC", "test on these tasks before and after training"),
    "eval_every": (int, "N", "also test after every N steps"),
    "prompts_per_step": (int, "N", "tasks in each batch"),
    "group_size": (int, "G", "rollouts of each task"),
    "updates_per_batch": (int, "N", "cut each batch into N minibatches, with an update for each"),
    "passes": (int, "N", "go through each batch N times"),
    "max_tokens": (int, "N", "the longest reply"),
    "temperature": (float, "T", "of sampling"),
    "learning_rate": (float, "R", "of AdamW"),
    "loss": (str, "L", "grpo, dr_grpo, dapo or gspo"),
    "beta": (float, "B", "the weight of the KL penalty"),
    "lora_rank": (int, "R", "train a LoRA adapter of this rank, and merge it at the end"),
    "checkpoint_every": (int, "N", "steps between checkpoints"),
    "keep_checkpoints": (int, "N", "how many of the newest checkpoints to keep"),
    "engine": (str, "E", "auto, or trl for stock TRL"),
    "micro_batch": (int, "N", "the most rollouts in one of stock TRL's forward passes"),
    "processes": (int, "N", "share each batch among this many processes, with a GPU each if there are any"),
    "vllm": (str, "MODE", "draw rollouts from vLLM: colocate, server or none"),
    "report_to": (str, "NAME", "also log to tensorboard, wandb or another of TRL's trackers"),
    "max_turns": (int, "N", "for agent tasks: the most replies in an episode"),
    "grading": (str, "MODE", "for agent tasks: separate (the default), or shared"),
    "concurrency": (int, "N", "for agent tasks: the most episodes at once (default: 16)"),
}


def add_parser(subparsers: Any) -> None:
    about = "Train with GRPO, and leave a loadable model in DIR/model. Repeat the command to resume."
    parser = subparsers.add_parser("train", help=about, description=about)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder")
    add_options(parser, _OPTIONS)
    add_agent_access(parser)
    add_examples(parser)
    parser.add_argument("--strict", action="store_true", help="exit 1 if preflight finds no signal")
    parser.add_argument(
        "--allow-overlap", action="store_true", help="hold out tasks that the model has trained on before"
    )
    parser.add_argument(
        "--audit", action=argparse.BooleanOptionalAction, help="audit the verifier always, or never"
    )
    parser.add_argument(
        "--accept-unscored", action="store_true", help="go on through an outage of the reward"
    )
    add_field(parser)
    add_sandbox(parser)
    add_timeout(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rlvr_lab.training.progress import summary

    given = {
        name: value
        for name in (
            *_OPTIONS,
            "examples",
            "sandbox",
            "network",
            "pass_env",
            "allow_overlap",
            "audit",
            "accept_unscored",
        )
        if (value := getattr(arguments, name)) is not None
    }
    try:
        with prints_to_stderr():
            given["verifier"] = timed_verifier(arguments)
            done = rlvr_lab.train(arguments.out, fields=arguments.fields, strict=arguments.strict, **given)
    except (rlvr_lab.CannotLearn, FloatingPointError) as error:
        print("rlvr-lab:", *str(error).splitlines(), file=sys.stderr)
        return 1
    if os.environ.get("RANK", "0") == "0":  # One report, however many processes were launched.
        print(json.dumps(summary(done)) if arguments.json else f"The trained model is in {done.model}")
    return 0
