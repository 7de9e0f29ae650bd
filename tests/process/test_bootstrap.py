import ast
import marshal
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rlvr_lab.process import Bootstrap, bootstrap, channel
from rlvr_lab.process.channel import frame

FILES = {
    "__init__.py": "raise SystemExit('the top package was run')",
    "heavy/__init__.py": "raise SystemExit('a package was run for its submodule')",
    "heavy/first.py": "import os\nSEEN = os.environ['EARLY']",
    "light/__init__.py": "NAME = 'light'",
    "light/late.py": "LATE = 'late'",
    "light/job.py": """
import os
from OURS.heavy import first
from OURS.light import NAME
from OURS.process.channel import Channel

def main(text, data):
    from OURS.light.late import LATE
    channel = Channel.from_stdio()
    print("noise")
    channel.send(repr([first.SEEN, NAME, LATE, text, data, channel.receive(), os.listdir()]).encode())
""",
    "process/channel.py": Path(channel.__file__).read_text("utf-8"),
}
ARGUMENTS = {"text": "é\n'", "data": b"\xff"}


@pytest.fixture
def boot(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (file := tmp_path / "root" / "rlvr_lab" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source.replace("OURS", "rlvr_lab"), "utf-8")
    monkeypatch.setattr(bootstrap, "_ROOT", tmp_path / "root")
    boot = Bootstrap("rlvr_lab.light.job:main", also=["rlvr_lab.light.late"], environment={"EARLY": "early"})
    assert boot.sources
    shutil.rmtree(tmp_path / "root")
    return boot


@pytest.mark.parametrize("way", ["file", "file for another Python", "descriptor", "program"])
def test_a_function_runs_where_the_package_is_not_installed(boot, tmp_path, way):
    command, stdin = [boot.FROM_FILE], frame(b"input")
    if way == "file":
        (tmp_path / "job").write_bytes(boot.files(**ARGUMENTS)["job"])
    elif way == "file for another Python":
        _, modules, *rest = marshal.loads(boot.files(**ARGUMENTS)["job"])
        foreign = [(name, source, b"other bytecode") for name, source, _ in modules]
        (tmp_path / "job").write_bytes(marshal.dumps(("3.0", foreign, *rest)))
    elif way == "descriptor":
        command, stdin = [boot.FROM_DESCRIPTOR, "0"], boot.payload(**ARGUMENTS) + stdin
    else:
        command = [boot.program(**ARGUMENTS)]
        assert command[0].isascii()
        assert "\n" not in command[0]
    done = subprocess.run([sys.executable, "-ISc", *command], input=stdin, capture_output=True, cwd=tmp_path)
    expected = ["early", "light", "late", *ARGUMENTS.values(), b"input", []]
    assert (done.stdout, done.stderr) == (frame(repr(expected).encode()), b"")


def test_a_payload_that_is_cut_short_ends_the_job(boot):
    command = [sys.executable, "-ISc", boot.FROM_DESCRIPTOR, "0"]
    done = subprocess.run(command, input=boot.payload()[:-1], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"The job was cut short.\n")


def test_what_runs_in_a_sandbox_needs_only_an_old_standard_library():
    sources = Bootstrap("rlvr_lab.process.unix:main").sources
    assert list(sources) == ["rlvr_lab.process.channel", "rlvr_lab.process.unix"]
    for source in (*sources.values(), Bootstrap.FROM_FILE, Bootstrap.FROM_DESCRIPTOR):
        for node in ast.walk(ast.parse(source, feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                assert module in sources or module.partition(".")[0] in sys.stdlib_module_names


def test_numpys_strings_and_numbers_arrive_as_pythons(boot):
    given = {"texts": [np.str_("a")], "sizes": {np.str_("n"): (np.int64(2), np.float64(0.5))}}
    *_, arguments = marshal.loads(boot.files(**given)["job"])
    assert repr(arguments) == repr({"texts": ["a"], "sizes": {"n": (2, 0.5)}})
