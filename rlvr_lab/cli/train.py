"""`rlvr-lab train`. Each flag is the keyword of `rlvr_lab.train` with the same name, type and meaning."""

import argparse
import ast
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import (
    add_agent_access,
    add_examples,
    add_field,
    add_json,
    add_sandbox,
    add_timeout,
    prints_to_stderr,
    timed_verifier,
)

_SHARED_FLAGS = ("fields", "sandbox", "examples", "network", "pass_env")  # As other commands have them.
_PYTHON_ONLY = ("decay", "warmup_steps", "trl_options", "thresholds", "watch")
_BY_TYPE: dict[str, dict[str, Any]] = {
    "int": {"type": int, "metavar": "N"},
    "float": {"type": float, "metavar": "X"},
    "bool": {"action": "store_true"},
}


def _keywords() -> dict[str, tuple[str, str]]:
    """The annotation and the meaning of each of `train`'s keywords.

    They are read from its source. Every command builds this parser, and importing `train` would slow them all.
    """
    source = ast.parse((Path(rlvr_lab.__file__).parent / "training" / "train.py").read_bytes())
    [train] = (node for node in source.body if isinstance(node, ast.FunctionDef) and node.name == "train")
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", ast.get_docstring(train) or "", re.M))
    return {
        keyword.arg: (ast.unparse(keyword.annotation), " ".join(meanings[keyword.arg].split()))
        for keyword in train.args.kwonlyargs
        if keyword.annotation and keyword.arg not in _PYTHON_ONLY
    }


def add_parser(subparsers: Any) -> None:
    about = "Train with GRPO, and leave a loadable model in DIR/model. Repeat the command to resume."
    parser = subparsers.add_parser("train", help=about, description=about)
    parser.add_argument("--out", required=True, metavar="DIR", help="The run folder.")
    keywords = _keywords()
    for name, (annotation, meaning) in keywords.items():
        if name not in _SHARED_FLAGS:
            options = _BY_TYPE.get(annotation.removesuffix(" | None"), {})
            if annotation == "bool | None":
                options = {"action": argparse.BooleanOptionalAction}
            parser.add_argument(f"--{name.replace('_', '-')}", help=meaning, **options)
    add_agent_access(parser)
    add_examples(parser)
    add_field(parser)
    add_sandbox(parser)
    add_timeout(parser)
    add_json(parser)
    parser.set_defaults(run=run, keywords=list(keywords))


def run(arguments: argparse.Namespace) -> int:
    from rlvr_lab.training.progress import summary

    given = {name: value for name in arguments.keywords if (value := getattr(arguments, name)) is not None}
    try:
        with prints_to_stderr():
            given["verifier"] = timed_verifier(arguments)
            done = rlvr_lab.train(arguments.out, **given)
    except (rlvr_lab.CannotLearn, FloatingPointError) as error:
        print("rlvr-lab:", *str(error).splitlines(), file=sys.stderr)
        return 1
    if os.environ.get("RANK", "0") == "0":  # One report, however many processes were launched.
        print(json.dumps(summary(done)) if arguments.json else f"The trained model is in {done.model}")
    return 0
