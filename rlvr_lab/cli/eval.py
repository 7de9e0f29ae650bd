import argparse
import json
import sys
import warnings
from dataclasses import asdict
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import (
    SAMPLING,
    SOURCES,
    VERIFIERS,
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

# Each is the argument of `evaluate` with the same name.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "model": (str, "M", "a hub id, a model or LoRA folder, a training run, or a name on the server"),
    "endpoint": (str, "URL", "an OpenAI-compatible server"),
    "api_key_env": (str, "NAME", "the variable that holds its key (OPENAI_API_KEY goes only to OpenAI)"),
    "answers_as": (str, "NAME", "another name under which the server may answer for the model"),
    "request_timeout": (float, "SECONDS", "for a request (default: 600, or a tenth of --max-tokens if more)"),
    **SAMPLING,
    "verifier": (str, "V", f"{VERIFIERS} (default: as in the model's training, or math)"),
    "runs": (int, "N", "independent attempts at each task (default: 5, or 1 at temperature 0)"),
    "limit": (int, "K", "only the first K tasks"),
    "holdout": (float, "FRACTION", "only the tasks that `train --holdout` keeps out"),
    "temperature": (float, "T", "of sampling (default: 1)"),
    "max_tokens": (int, "N", "the longest completion (default: as in the model's training, or 256)"),
    "seed": (int, "S", "the seed of sampling"),
    "concurrency": (int, "N", "the most requests to the server, or agent trials (default: 4), at once"),
    "baseline": (str, "DIR", "also score the base model, under the same conditions, into this folder"),
    "base_model": (str, "M", "that base model, when no training record names it"),
    "add_to": (str, "RUN", "add the result to this training run's curves"),
    "agent": (
        str,
        "A",
        "for agent tasks, in place of a model: oracle (the task's solution) or nop (nothing)",
    ),
    "grading": (
        str,
        "MODE",
        "for agent tasks: separate (the default), or shared, in the agent's own machine",
    ),
    "max_turns": (int, "N", "the most replies in an agent's trial (default: 20)"),
    "agent_seconds": (float, "S", "the agent's time in a trial (default: each task's own)"),
}


def add_parser(subparsers: Any) -> None:
    about = "Score a model on held-out tasks, several times over. Repeat the command to resume."
    parser = subparsers.add_parser("eval", help=about, description=about)
    parser.add_argument(
        "--tasks",
        required=True,
        metavar="SRC",
        help=SOURCES,
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder")
    add_options(parser, _OPTIONS)
    parser.add_argument("--allow-overlap", action="store_true", help="score tasks that the model trained on")
    parser.add_argument(
        "--accept-unscored",
        action="store_true",
        help="finish even if a passing fault leaves attempts unscored",
    )
    add_agent_access(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="show the config, checks and time; start nothing"
    )
    parser.add_argument(
        "--audit",
        action=argparse.BooleanOptionalAction,
        help="audit the verifier afresh, or not at all (default: unless that would cost money)",
    )
    for add in (add_examples, add_field, add_sandbox, add_timeout, add_json):
        add(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names: tuple[str, ...] = (
        *_OPTIONS,
        "tasks",
        "examples",
        "fields",
        "sandbox",
        "allow_overlap",
        "accept_unscored",
        "audit",
        "dry_run",
    )
    names += ("network", "pass_env")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    with prints_to_stderr(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print("WARNING ", message, file=sys.stderr)
        given["verifier"] = timed_verifier(arguments)
        done = rlvr_lab.evaluate(arguments.out, **given)
    if arguments.dry_run:
        print(json.dumps({"dry_run": True, **asdict(done)}) if arguments.json else done)
        return int(bool(done.problems))
    if arguments.json:
        print(json.dumps(_report(done) | ({"baseline": _report(done.baseline)} if done.baseline else {})))
        print(done, file=sys.stderr)
    else:
        for each in filter(None, (done.baseline, done)):
            print(f"{each.config['model']}, in {each.path}\n{each}")
    return 0


def _report(evaluation: Any) -> dict[str, Any]:
    tasks = json.loads(evaluation.per_task.to_json(orient="records", double_precision=15))
    audited = {"countable": evaluation.audit and evaluation.audit["countable"], "floor": evaluation.floor}
    return {"out": str(evaluation.path), **evaluation.summary, **audited, "per_task": tasks}
