"""What runs inside the sandbox. It needs only the standard library, and this package need not be installed there.

values      data as JSON, in both directions
remote      calls from one job into the other
candidate   the job that holds the model's code
examiner    the job that holds the tests, and gives the verdicts
"""

import inspect
import marshal
import sys
from functools import cache
from importlib import import_module
from typing import Any

BOOT = """\
import marshal, os, sys
with open("job", "rb") as file:
    version, modules, plan = marshal.loads(file.read())
os.remove("job")
for name, source, compiled in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(marshal.loads(compiled) if version == sys.version else source, vars(module))
module.main(**plan)
"""


def job_files(main: str, **plan: Any) -> dict[str, bytes]:
    """The files with which `BOOT` calls `main(**plan)` of the named module."""
    modules = [_module(name) for name in ("rpc", main)]
    return {"job": marshal.dumps((sys.version, modules, plan), 2)}  # Every Python 3 reads format 2.


@cache
def _module(name: str) -> tuple[str, str, bytes]:
    """Compiled once, here: that takes longer than most tests do."""
    module = import_module(f"rlvr_lab.verifiers.code.{name}")
    source = inspect.getsource(module)
    return module.__name__, source, marshal.dumps(compile(source, name, "exec", optimize=2))
