import argparse
import json
import sys
from typing import Any

import rlvr_lab
from rlvr_lab.cli.common import add_json
from rlvr_lab.errors import InputError


def add_parser(subparsers: Any) -> None:
    about = "The verdict on two evaluations: is the difference signal or noise?"
    parser = subparsers.add_parser("compare", help=about, description=about)
    add = parser.add_argument
    add("first", nargs="?", metavar="BASE", help="an evaluation; or, alone, a training run before and after")
    add("second", nargs="?", metavar="NEW", help="the evaluation that might be better")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "DIR"}
    add("--base", **several, help="in place of BASE: a folder for each training seed")
    add("--new", **several, help="in place of NEW: a folder for each training seed")
    add(
        "--vary",
        action="append",
        default=[],
        metavar="CONDITION",
        help="a condition that is under test, such as prompt (repeatable)",
    )
    add("--gain", type=float, metavar="G", help="say what it takes to find this gain (0.03 is 3 points)")
    add("--comparisons", type=int, default=1, metavar="N", help="correct for making this many comparisons")
    add("--allow-uncountable", action="store_true", help="give a verdict even if the suite failed its audit")
    add("--allow-unscored", action="store_true", help="give a verdict that unscored attempts could change")
    add(
        "--verifier",
        metavar="V",
        help="file.py:function, if the runs must be scored again and it is your own",
    )
    add("--fail-on-worse", action="store_true", help="exit 1 if NEW is worse, or if that cannot be checked")
    add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    named = [folder for folder in (arguments.first, arguments.second) if folder is not None]
    base = arguments.base or named[:1]
    left = named if arguments.base else named[1:]
    if not base or len(left) + bool(arguments.new) > 1:
        raise InputError("Name each side once: BASE or --base DIR..., and NEW or --new DIR...")
    found = rlvr_lab.compare(
        base,
        arguments.new or left or None,
        vary=arguments.vary,
        gain=arguments.gain,
        comparisons=arguments.comparisons,
        allow_uncountable=arguments.allow_uncountable,
        verifier=arguments.verifier,
        allow_unscored=arguments.allow_unscored,
    )
    print(json.dumps(found.to_dict(), allow_nan=False) if arguments.json else found)
    if not arguments.fail_on_worse:
        return 0
    if found.verdict == "worse" or found.noise_band is None:  # A gate that could not look must not open.
        why = "" if found.verdict == "worse" else ", so a loss could not have been found"
        print(f"rlvr-lab: the verdict is {found.verdict}{why}.", file=sys.stderr)
        return 1
    return 0
