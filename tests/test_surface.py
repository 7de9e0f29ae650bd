"""What the README, the manual and the lessons have shown keeps working.

`surface.json` was read from commit 45436b8: each module and name that those show, with its parameters and the
attributes that they mention, and each command's flags. Add to it, and take nothing away.
A parameter written `_` has only ever been shown by position, so its name is free.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pytest

from rlvr_lab.cli import COMMANDS

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text("utf-8"))


@pytest.mark.parametrize("module", SURFACE["modules"])
def test_each_name_is_at_its_path_and_takes_its_arguments(module):
    home = importlib.import_module(module)
    for name, shown in SURFACE["modules"][module].items():
        found = getattr(home, name)
        positional, keywords, attributes = (
            shown.get(part, "").split() for part in ("positional", "keywords", "attributes")
        )
        if positional or keywords:
            signature = inspect.signature(found)
            for pinned, actual in zip(positional, list(signature.parameters)[: len(positional)], strict=True):
                assert pinned in ("_", actual), name
            signature.bind_partial(*positional, **dict.fromkeys(keywords))
        assert set(attributes) <= {*dir(found), *getattr(found, "__dataclass_fields__", ())}, name


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_each_command_has_its_flags(command):
    COMMANDS[command].add_flags(parser := argparse.ArgumentParser())
    flags = {flag for action in parser._actions for flag in action.option_strings}
    assert set(SURFACE["commands"][command].split()) <= flags
