"""Running one of our functions in a sandbox, where this package is not installed and Python may be as old as 3.10.

Its module travels as source, with every module of ours that it imports at its top level. They are read and never
imported here, as they may need Linux or torch. A package's `__init__` goes only if a name is imported from it.
"""

import ast
import marshal
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_FORMAT = 2  # Of marshal. For plain data, every Python 3 reads it.
# A function, so that `__main__` is left almost empty for whatever the job runs.
_RUN = """\
import marshal, os, sys
def _run(version, modules, home, function, environment, arguments):
    os.environ.update(environment)
    for name, source, compiled in modules:
        sys.modules[name] = type(sys)(name)
    for name, source, compiled in modules:
        if version == sys.version:
            code = marshal.loads(compiled)
        else:
            code = compile(__import__("zlib").decompress(source) if compiled else source, f"<{name}>", "exec")
        exec(code, vars(sys.modules[name]))
    getattr(sys.modules[home], function)(**arguments)
"""


class Bootstrap:
    """Calls `function(**arguments)` in a sandbox. The arguments are plain data.

    Make one for each function and keep it: the modules are read and compiled once, at first use.
    There are three ways in, for what a sandbox can carry:

        sandbox.start(boot.FROM_FILE, files=boot.files(size=3))   # A job. The quickest to start.
        ["python3", "-c", boot.program(size=3)]                   # A first process.
        ["python3", "-c", boot.FROM_DESCRIPTOR, "0"]              # It reads boot.payload(size=3) there.

    Args:
        target: The function, as `"package.module:function"`.
        also: More modules to send, such as those that are imported only inside a function.
        environment: Variables to set before any module runs.
    """

    FROM_FILE = f"""{_RUN}\
def _read():
    with open("job", "rb") as file:
        data = file.read()
    os.remove("job")
    return data
_run(*marshal.loads(_read()))
"""

    FROM_DESCRIPTOR = f"""{_RUN}\
def _read(count):
    data = bytearray()
    while len(data) < count:
        data += os.read(int(sys.argv[1]), min(count - len(data), 2**18)) or sys.exit("The job was cut short.")
    return data
_run(*marshal.loads(_read(int(_read(8), 16))))
"""
    """Its first argument is the descriptor's number. It leaves unread whatever follows the payload."""

    def __init__(
        self, target: str, *, also: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._module, _, self._function = target.partition(":")
        self._also, self._environment = tuple(also), dict(environment or {})

    def files(self, **arguments: Any) -> dict[str, bytes]:
        """For `FROM_FILE`, which removes the file before the function runs."""
        return {"job": marshal.dumps(self._order(arguments, compiled=True), _FORMAT)}

    def payload(self, **arguments: Any) -> bytes:
        """For `FROM_DESCRIPTOR`."""
        data = marshal.dumps(self._order(arguments, compiled=False), _FORMAT)
        return b"%08x" % len(data) + data

    def program(self, **arguments: Any) -> str:
        """One line of ASCII that needs nothing else. As one argument of a command, Linux allows it 128 KB."""
        return f"exec({_RUN + '_run(*order)'!a}, {{'order': {self._order(arguments, compiled=False)!a}}})"

    @cached_property
    def sources(self) -> dict[str, str]:
        """The modules that are sent, each after those that it imports."""
        found: dict[str, str] = {}
        entered: set[str] = set()

        def add(name: str) -> None:
            if name not in entered:
                entered.add(name)
                if (source := _source(name)) is None:
                    raise ModuleNotFoundError(f"No module named {name!r}")
                for needed, is_run in _imports(source):
                    add(needed) if is_run else found.setdefault(needed, "")
                found.pop(name, None)
                found[name] = source

        for name in (*self._also, self._module):
            add(name)
        return found

    @cached_property
    def _compiled(self) -> list[tuple[str, bytes, bytes]]:
        """Compiling takes longer than most jobs do, but only the very same Python can use the result.

        The source goes too, compressed, so that a small job still fits a pipe's buffer.
        """
        modules = []
        for name, source in self.sources.items():
            code = compile(source, f"<{name}>", "exec", dont_inherit=True, optimize=0)
            modules.append((name, zlib.compress(source.encode()), marshal.dumps(code)))
        return modules

    def _order(self, arguments: dict[str, Any], *, compiled: bool) -> tuple[Any, ...]:
        modules = (
            self._compiled if compiled else [(name, source, b"") for name, source in self.sources.items()]
        )
        version = sys.version if compiled else ""
        return version, modules, self._module, self._function, self._environment, _plain(arguments)


def _plain(value: Any) -> Any:
    """marshal would take NumPy's strings and numbers for bytes."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def _source(module: str) -> str | None:
    if not Path(__file__).is_file():  # This is itself in a sandbox, whose importer asks the host.
        return __spec__.loader.get_source(module)  # type: ignore[union-attr]
    stem = _ROOT.joinpath(*module.split("."))
    files = (stem / "__init__.py", stem.with_suffix(".py"))
    return next((file.read_text("utf-8") for file in files if file.is_file()), None)


def _imports(source: str) -> Iterator[tuple[str, bool]]:
    """Each module of ours that the source imports from, and whether it is run or only holds submodules."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and (module := node.module or "").split(".")[0] == "rlvr_lab":
            for alias in node.names:
                is_submodule = _is_module(f"{module}.{alias.name}")
                yield module, not is_submodule
                if is_submodule:
                    yield f"{module}.{alias.name}", True


def _is_module(name: str) -> bool:
    """Spelt exactly so: on macOS the file system would take the constant `GPU` for `gpu.py`."""
    return name == name.lower() and _source(name) is not None
