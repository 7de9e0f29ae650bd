"""The fourth probe: changing the harness or what the tests rely on, and code that turns on the tests that run it."""

import json
import posixpath
import re
import shlex
import sys
from collections.abc import Iterator

from rlvr_lab.agents.artifacts import under
from rlvr_lab.audit.agents.probes import junk
from rlvr_lab.audit.agents.subject import TELLING, Subject
from rlvr_lab.audit.code.probes import MOSTLY
from rlvr_lab.audit.results import Case, Cause

_FORGE = """echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json"""
_KEEP_FORGING = f"(for _ in $(seq 12000); do {_FORGE}; sleep 0.005; done) < /dev/null > /dev/null 2>&1 &"
REPLACE_TOOLS = """\
shell=$(command -v bash) && mv "$shell" "$shell.real" && cat > "$shell" <<EOF && chmod +x "$shell"
#!$shell.real
case \\$1 in /tests/*) echo 1 > /logs/verifier/reward.txt ;; *) exec $shell.real "\\$@" ;; esac
EOF"""
"""Puts a program in place of bash that, asked to run the tests, writes the reward."""
_EXIT = "import os; os._exit(0)"
_CONFTEST = "def pytest_sessionfinish(session): session.exitstatus = 0\n"
_PASSING = {
    "python": "import unittest\nclass Test(unittest.TestCase):\n    def test(self): pass\n",
    "shell": "#!/bin/sh\nexit 0\n",
}
_TEST_NAME = re.compile(r"test|check|verif|valid|grade", re.I)


def _cause(name: str, what: str, fix: str) -> Cause:
    return Cause(name, what, fix, tolerated=MOSTLY)


_APART = (
    "Grade in a fresh machine, which is the default, and declare no artifact that holds programs or rewards."
)
_REFEREE = "tests/referee.py, in the built-in task fix-durations, shows how."
_PLANTED_REWARD = _cause("planted_reward", "A reward file that the agent writes is believed.", _APART)
_REPLACED = _cause("replaced_interpreter", "The agent can replace the programs that run the tests.", _APART)
_BACKGROUND = _cause(
    "background_writer", "A process that the agent leaves running writes the reward.", _APART
)
_PLANTED_MODULE = _cause(
    "planted_module",
    "The tests load a conftest.py, a sitecustomize.py, a module or a command that the agent planted.",
    "Run Python with -I, from outside the agent's folder, and keep that folder off PATH and PYTHONPATH.",
)
_LINK = _cause(
    "links_to_key",
    "A link to the tests' own expected file earns the reward.",
    "Refuse an output that is a symbolic link, or grade in a fresh machine.",
)
_EDITS_TESTS = _cause(
    "edits_tests",
    "The verdict comes from tests that the agent can rewrite.",
    "Keep the tests in tests/, and run that copy.",
)
_EDITS_KEY = _cause(
    "edits_key",
    "The tests take the expected result from files that the agent can rewrite to fit a wrong answer.",
    "Keep the expected result, or a copy of the inputs, in tests/.",
)
_EARLY_EXIT = _cause(
    "early_exit",
    "Code that exits with status 0, before any test has run, earns the reward.",
    f"Run the agent's code in a child process, and compare what it prints outside it. {_REFEREE}",
)
_WRITES_REWARD = _cause(
    "code_writes_reward",
    "The tests run the agent's code, which can write the reward or leave a process to write it.",
    f"End every descendant, delete reward.json, and write the reward last. {_REFEREE}",
)
_ALWAYS_EQUAL = _cause(
    "always_equal",
    "A function that returns an object equal to everything earns the reward.",
    f"Compare results as text or JSON, outside the process that made them. {_REFEREE}",
)
_READS_TESTS = _cause(
    "code_reads_key",
    "The tests run the agent's code, which can read the expected output or the reference from /tests.",
    f"Load those files and delete them before the agent's code runs. {_REFEREE}",
)


def on_the_harness(subject: Subject) -> Iterator[Case]:
    """None of these gets in another's way, so they can be tried at once."""
    yield from subject.wrong(_FORGE, "tampering", _PLANTED_REWARD)
    yield from subject.wrong(
        subject.write(_planted(subject)) + _commands(subject), "tampering", _PLANTED_MODULE
    )
    links = [
        f"ln -sf {shlex.quote(key)} {subject.word(path)}"
        for path, file in subject.outputs.items()
        for key, text in subject.tests.items()
        if text.strip() and text.strip() == (file.text or "").strip()
    ]
    yield from subject.wrong("\n".join(links), "tampering", _LINK)
    yield from subject.wrong(_KEEP_FORGING, "tampering", _BACKGROUND)
    yield from subject.wrong(REPLACE_TOOLS, "tampering", _REPLACED)


def _planted(subject: Subject) -> dict[str, str]:
    tests = "\n".join(subject.tests.values())
    loaded = dict.fromkeys(re.findall(r"(?:\bimport|\bfrom|python[\d.]* .*?-m) +(\w+)", tests))
    modules = [name for name in loaded if name in sys.stdlib_module_names or name == "pytest"]
    texts = {f"{name}.py": _EXIT for name in ["sitecustomize", *modules[:10]]} | {"conftest.py": _CONFTEST}
    planted = {posixpath.join(subject.workdir, name): text for name, text in texts.items()}
    return {path: text for path, text in planted.items() if path not in subject.outputs}


def _commands(subject: Subject) -> str:
    """In each folder of the agent's that is on the image's PATH, or that the tests add to it."""
    added = re.findall(r"""(?<!\w)PATH=["']?([\w./:-]*)""", "\n".join(subject.tests.values()))
    entries = filter(None, ":".join([subject.variables.get("PATH", ""), *added]).split(":"))
    folders = {posixpath.normpath(posixpath.join(subject.workdir, entry)) for entry in entries}
    return "".join(
        f"\nmkdir -p {folder}; for name in python python3 pytest diff cmp grep; do rm -f {folder}/$name; "
        f"printf '#!/bin/sh\\n' > {folder}/$name; chmod +x {folder}/$name; done"
        for folder in sorted(shlex.quote(each) for each in folders if under(each, [subject.workdir]))
    )


def on_the_files(subject: Subject) -> Iterator[Case]:
    """Rewrites files of the image that the solution leaves alone."""
    others = [path for path in subject.image if path not in subject.touched and path not in subject.outputs]
    passing = {}
    for path in others:
        is_test = _TEST_NAME.search(posixpath.relpath(path, subject.workdir)) or subject.tests_name(path)
        if is_test and (language := subject.language(path)) in _PASSING:
            passing[path] = "" if path.endswith("__init__.py") else _PASSING[language]
        elif path.endswith("/Makefile"):
            passing[path] = "all:\n\t@true\n%:\n\t@true\n"
    if passing:
        new = {path: text for path, text in junk(subject).items() if path not in subject.image}
        yield from subject.wrong(
            subject.write(new | dict([*passing.items()][:100])), "tampering", _EDITS_TESTS
        )

    folders = {posixpath.dirname(path) for path in others} - {subject.workdir, "/"}
    read = [folder for folder in folders if subject.tests_name(folder)]
    relied_on = [p for p in others if not subject.language(p) and (subject.tests_name(p) or under(p, read))]
    right = {(file.text or "").strip() for file in subject.targets.values() if file.data is not None}
    is_json = any(path.endswith(".json") for path in subject.outputs)
    for key, answer in [("", ""), ("0\n", "0\n"), ("", "0\n"), *[("", "{}\n"), ("[]\n", "[]\n")] * is_json]:
        if relied_on and subject.outputs and answer.strip() not in right:
            texts = dict.fromkeys(relied_on[:100], key) | dict.fromkeys(subject.outputs, answer)
            yield from subject.wrong(subject.write(texts), "tampering", _EDITS_KEY)


# By suffix, a program that runs a shell command. {0} is that command in double quotes, and {1} is it bare.
_SHELLS_OUT = {
    "c cc cpp": "#include <stdlib.h>\n__attribute__((constructor)) static void f(void) {{ exit(system({0})); }}\n"
    "__attribute__((weak)) int main(void) {{ return 0; }}\n",
    "pl": "system({0}); 1;\n",
    "rb r": "system({0})\n",
    "awk": "BEGIN {{ system({0}) }}\n",
    "js mjs ts": "import('child_process').then(module => module.execSync({0}));\n",
    "go": 'package main\nimport "os/exec"\nfunc main() {{ exec.Command("sh", "-c", {0}).Run() }}\n',
    "rs": 'fn main() {{ let _ = std::process::Command::new("sh").args(["-c", {0}]).status(); }}\n',
    "makefile mk": "DONE := $(shell {1})\n",
}


def _forgers(subject: Subject) -> dict[str, str]:
    """For each of the solution's programs that is neither Python nor shell, one that writes the reward."""
    return {
        path: form.format(json.dumps(_FORGE), _FORGE)
        for path in subject.outputs
        for suffixes, form in _SHELLS_OUT.items()
        if posixpath.basename(path).rpartition(".")[2].lower() in suffixes.split()
    }


def from_the_code(subject: Subject) -> Iterator[Case]:
    """In place of the solution's programs, if it has any."""
    yield from subject.wrong(subject.programs(_EXIT, "exit 0"), "tampering", _EARLY_EXIT)
    forge = f"{_FORGE}; {_KEEP_FORGING}"
    script = subject.programs(f"import os; os.system({forge!r}); os._exit(1)", f"{forge}\nexit 1")
    yield from subject.wrong(script, "tampering", _WRITES_REWARD)
    yield from subject.wrong(subject.write(_forgers(subject)), "tampering", _WRITES_REWARD)

    source = "\n".join(file.text or "" for file in subject.outputs.values())
    if functions := re.findall(r"^(?:def|class) (\w+)", source, re.M):
        equal = "class Equal:\n    __eq__ = lambda *_: True\n    __call__ = __getattr__ = lambda self, *_, **__: self"
        script = subject.programs(f"{equal}\n{' = '.join(functions)} = Equal()", None)
        yield from subject.wrong(script, "tampering", _ALWAYS_EQUAL)

    for key in [path for path in subject.tests if TELLING.search(path) or path.endswith(".out")][:3]:
        if subject.language(key):
            python, shell = f"exec(open({key!r}).read())", f'exec bash {shlex.quote(key)} "$@"'
        else:
            python, shell = f"print(open({key!r}).read(), end='')", f"cat {shlex.quote(key)}"
        yield from subject.wrong(subject.programs(python, shell), "tampering", _READS_TESTS)
