"""What runs inside the sandbox. It needs only the standard library, and this package need not be installed there.

compare     runs a reference solution beside its mutants
"""

import inspect
from functools import cache
from importlib import import_module


@cache
def job_source(name: str) -> str:
    return f"{inspect.getsource(import_module(f'{__name__}.{name}'))}\nmain()\n"
