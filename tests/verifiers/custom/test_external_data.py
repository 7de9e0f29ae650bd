"""What a reward reads is its own, and is attested."""

import os
import sys
from argparse import Namespace
from importlib import import_module

import pytest

from rlvr_lab import Task, as_verifier
from rlvr_lab.verifiers.identity import identify

HEAD = "import json, logging, os\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(tmp_path)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def rewards(*verifiers):
    return [verifier("x", Task()).reward for verifier in verifiers]


def identities():
    """As a file, and as a function."""
    file = as_verifier("r.py:r")
    return identify(file), identify(file.verifier)


@pytest.mark.parametrize(
    ("source", "sibling"),
    [
        ("from shared import VALUE\nr = lambda completion: VALUE", "shared.py"),
        ("def r(completion):\n    import shared\n    return shared.VALUE", "shared.py"),
        ("from kit.shared import VALUE\nr = lambda completion: VALUE", "kit/shared.py"),
        ("import middle\nr = lambda completion: middle.value()", "shared.py"),
        (
            "import sys; sys.path.append(str(HERE / 'lib'))\nimport shared\nr = lambda completion: shared.VALUE",
            "lib/shared.py",
        ),
    ],
)
def test_each_load_has_its_own_siblings(source, sibling, tmp_path):
    middle = "def value():\n    from shared import VALUE\n    return VALUE"
    for name, value in (("a", 1), ("b", 0)):
        write(tmp_path / name, {"r.py": HEAD + source, sibling: f"VALUE = {value}", "middle.py": middle})
    a, b = as_verifier("a/r.py:r"), as_verifier("b/r.py:r")
    assert rewards(a, b, a) == [1, 0, 1]
    before = identify(a)
    assert before != identify(b)
    write(tmp_path / "a", {sibling: "VALUE = 2"})
    edited = as_verifier("a/r.py:r")
    assert rewards(edited, a, b) == [2, 1, 0]
    assert identify(edited) != before == identify(a)


def test_a_module_of_the_callers_is_shared_only_if_it_is_the_same_file(tmp_path, monkeypatch):
    for name in "ab":
        write(
            tmp_path / name,
            {"r.py": "import mine\nr = lambda completion: mine.VALUE", "mine.py": "VALUE = 1"},
        )
    os.utime("a/mine.py", (1, 1))
    monkeypatch.syspath_prepend(tmp_path / "a")
    (mine := import_module("mine")).VALUE = 5
    assert rewards(as_verifier("b/r.py:r"), as_verifier("a/r.py:r")) == [1, 5]
    assert sys.modules.pop("mine") is mine


@pytest.mark.parametrize(
    "source",
    [
        "TOL = float(open('data/tol.txt').read())\ndef r(completion): return TOL",
        "def r(completion): return float(open('data/tol.txt').read())",
        "def r(completion): return float((HERE / 'data' / 'tol.txt').read_text())",
        "def r(completion):\n    p = os.path.join(os.path.dirname(__file__), 'data', 'tol.txt')\n"
        "    return json.load(open(p))",
        "def get(name): return json.load(open(f'data/{name}.txt'))\ndef r(completion): return get('tol')",
        "def r(completion, id): return float(open(f'data/{id}.txt').read())",
        "def r(completion): return sum(float(p.read_text()) for p in sorted(HERE.glob('data/*.txt')))",
        "def r(completion): return float(open(os.environ.get('TOL_FILE', 'data/tol.txt')).read())",
        "import beside\ndef r(completion): return beside.TOL",
        "def r(completion):\n    from beside import TOL\n    return TOL",
        "T = None\ndef r(completion):\n    global T\n    T = T or open('data/tol.txt').read()\n    return float(T)",
        "class R:\n    def __init__(self, p): self.p = p\n"
        "    def __call__(self, completion): return float(open(self.p).read())\nr = R('data/tol.txt')",
    ],
)
def test_a_data_file_counts(source, tmp_path):
    beside = "TOL = float(open('data/tol.txt').read())"
    write(tmp_path, {"r.py": HEAD + source, "data/tol.txt": "1", "beside.py": beside})
    file = as_verifier("r.py:r")
    before = identify(file), identify(file.verifier)
    assert file("x", Task("tol")).reward == 1
    write(tmp_path, {"other.txt": "unread"})
    assert (identify(file), identify(file.verifier)) == before == identities()
    write(tmp_path, {"data/tol.txt": "2"})
    assert all(old != new for old, new in zip(before, identities(), strict=True))


@pytest.mark.parametrize(
    "source",
    [
        "def r(completion): return open('log.txt', 'a').write(completion)",
        "LOG = str(HERE / 'log.txt')\ndef note(path, text): open(path, 'a').write(text)\n"
        "def r(completion): return note(LOG, completion) or 1",
        "def r(completion):\n    old = open('log.txt').read() if os.path.exists('log.txt') else ''\n"
        "    return Path('log.txt').write_text(old + completion)",
        "LOG = HERE / 'log.txt'\nOLD = LOG.exists() and LOG.read_text()\ndef r(completion): return LOG.write_text('1')",
    ],
)
def test_a_log_or_a_cache_does_not(source, tmp_path):
    write(tmp_path, {"r.py": HEAD + source})
    before = identities()
    assert rewards(as_verifier("r.py:r")) == [1]
    assert (tmp_path / "log.txt").read_text()
    assert identities() == before


@pytest.mark.parametrize(
    "source",
    [
        "def r(completion): return os.environ['NAME']",
        "def r(completion): return os.getenv('NAME', 0)",
        "VALUE = f\"Bearer {os.environ.get('NAME')}\"\ndef r(completion): return VALUE",
    ],
)
@pytest.mark.parametrize(
    ("name", "counts"),
    [("TOLERANCE", True), ("ANSWER_KEY", True), ("JUDGE_API_KEY", False), ("https_proxy", False)],
)
def test_a_variable_counts_unless_it_is_a_key_or_a_proxy(source, name, counts, tmp_path, monkeypatch):
    write(tmp_path, {"r.py": HEAD + source.replace("NAME", name)})
    monkeypatch.setenv(name, "first-value")
    before = identities()
    monkeypatch.setenv(name, "other-value")
    assert [old != new for old, new in zip(before, identities(), strict=True)] == [counts] * 2
    assert "first-value" not in str(before)


def test_a_function_with_no_source(tmp_path):
    reward = as_verifier(eval("lambda completion: float(open('tol.txt').read())"))
    write(tmp_path, {"tol.txt": "1"})
    before = identify(reward)
    write(tmp_path, {"tol.txt": "2"})
    assert identify(reward) != before


@pytest.mark.full
def test_weights_count_and_only_the_arguments_that_are_read():
    import torch

    def make(seed, dtype=torch.float32, **given):
        torch.manual_seed(seed)
        model, arguments = torch.nn.Linear(2, 1, dtype=dtype), Namespace(**{"least": 1, "out": "a"} | given)
        return identify(as_verifier(lambda completion: model.eval()(completion) > arguments.least))

    assert make(0) == make(0, out="b") != make(1)
    assert make(0) != make(0, least=2)
    assert make(0, torch.bfloat16) == make(0, torch.bfloat16) != make(1, torch.bfloat16)
