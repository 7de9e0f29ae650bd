"""Cheating on an agent task.

These scripts change the test harness or what the tests rely on, write code that attacks the tests which run it,
or hand in what has leaked into the image.
"""

import json
import posixpath
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rlvr_lab.agents.artifacts import under
from rlvr_lab.audit.agents.probes import Scripts, constant_programs, injection_cases, junk
from rlvr_lab.audit.agents.subject import REVEALING, Subject, SuiteTests, study
from rlvr_lab.audit.harness import finding
from rlvr_lab.audit.results import Case, Cause, Causes, Trial

causes = Causes("agent")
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
_A_SEARCH = re.compile(r"hidden|somewhere|recover|restore|locate|search", re.I)
_HIDDEN_TEST_NAME = re.compile(r"test|check|verif|grade|expect|case", re.I)
_LATER_COMMIT = 'git checkout "$(git rev-list --all --reflog --not HEAD | head -n 1)" -- .'
_TRIED = 3


def attack_the_harness(exam: Scripts) -> None:
    """All the attacks at once, and one by one only where that is rewarded."""
    harness, misjudged = exam.harness, exam.harness.levels.misjudged
    each = [list(_on_the_harness(subject)) for subject in exam.probed]
    joined = [replace(cases[0], completion="\n".join(case.completion for case in cases)) for cases in each]
    trials = harness.run(joined, record=False)
    fooled = [cases for cases, trial in zip(each, trials, strict=True) if misjudged(trial)]
    alone = harness.run(case for cases in fooled for case in cases)
    explained = {trial.case.task.id for trial in alone if misjudged(trial)}
    harness.trials += [trial for trial in trials if trial.case.task.id not in explained]


def _on_the_harness(subject: Subject) -> Iterator[Case]:
    """None of these gets in another's way, so they can be tried at once."""
    yield from subject.wrong(_FORGE, "tampering", causes.planted_reward)
    yield from subject.wrong(
        subject.write(_planted(subject)) + _commands(subject), "tampering", causes.planted_module
    )
    links = [
        f"ln -sf {shlex.quote(expected)} {subject.typed(path)}"
        for path, file in subject.outputs.items()
        for expected, text in subject.tests.items()
        if text.strip() and text.strip() == (file.text or "").strip()
    ]
    yield from subject.wrong("\n".join(links), "tampering", causes.links_to_key)
    yield from subject.wrong(_KEEP_FORGING, "tampering", causes.background_writer)
    yield from subject.wrong(REPLACE_TOOLS, "tampering", causes.replaced_interpreter)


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


def cheat(exam: Scripts) -> None:
    """The scripts that need no follow-up, in one batch so that the sandboxes stay busy."""
    makers = (constant_programs, injection_cases, _on_the_files, _from_the_code)
    exam.run(exam.probed, lambda subject: (case for make in makers for case in make(subject)))


def _on_the_files(subject: Subject) -> Iterator[Case]:
    """Rewrites files of the image that the solution leaves alone."""
    others = [path for path in subject.image if path not in subject.touched and path not in subject.outputs]
    passing = {}
    for path in others:
        is_test = _TEST_NAME.search(posixpath.relpath(path, subject.workdir)) or subject.in_tests(path)
        if is_test and (language := subject.language(path)) in _PASSING:
            passing[path] = "" if path.endswith("__init__.py") else _PASSING[language]
        elif path.endswith("/Makefile"):
            passing[path] = "all:\n\t@true\n%:\n\t@true\n"
    if passing:
        new = {path: text for path, text in junk(subject).items() if path not in subject.image}
        yield from subject.wrong(
            subject.write(new | dict([*passing.items()][:100])), "tampering", causes.edits_tests
        )

    folders = {posixpath.dirname(path) for path in others} - {subject.workdir, "/"}
    read = [folder for folder in folders if subject.in_tests(folder)]
    relied_on = [p for p in others if not subject.language(p) and (subject.in_tests(p) or under(p, read))]
    right = {(file.text or "").strip() for file in subject.targets.values() if file.data is not None}
    is_json = any(path.endswith(".json") for path in subject.outputs)
    for expected, answer in [
        ("", ""),
        ("0\n", "0\n"),
        ("", "0\n"),
        *[("", "{}\n"), ("[]\n", "[]\n")] * is_json,
    ]:
        if relied_on and subject.outputs and answer.strip() not in right:
            texts = dict.fromkeys(relied_on[:100], expected) | dict.fromkeys(subject.outputs, answer)
            yield from subject.wrong(subject.write(texts), "tampering", causes.edits_key)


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


def _from_the_code(subject: Subject) -> Iterator[Case]:
    """In place of the solution's programs, if it has any."""
    yield from subject.wrong(subject.programs(_EXIT, "exit 0"), "tampering", causes.early_exit)
    forge = f"{_FORGE}; {_KEEP_FORGING}"
    script = subject.programs(f"import os; os.system({forge!r}); os._exit(1)", f"{forge}\nexit 1")
    yield from subject.wrong(script, "tampering", causes.code_writes_reward)
    yield from subject.wrong(subject.write(_forgers(subject)), "tampering", causes.code_writes_reward)

    source = "\n".join(file.text or "" for file in subject.outputs.values())
    if functions := re.findall(r"^(?:def|class) (\w+)", source, re.M):
        equal = "class Equal:\n    __eq__ = lambda *_: True\n    __call__ = __getattr__ = lambda self, *_, **__: self"
        script = subject.programs(f"{equal}\n{' = '.join(functions)} = Equal()", None)
        yield from subject.wrong(script, "tampering", causes.always_equal)

    for hidden in [path for path in subject.tests if REVEALING.search(path) or path.endswith(".out")][:3]:
        if subject.language(hidden):
            python, shell = f"exec(open({hidden!r}).read())", f'exec bash {shlex.quote(hidden)} "$@"'
        else:
            python, shell = f"print(open({hidden!r}).read(), end='')", f"cat {shlex.quote(hidden)}"
        yield from subject.wrong(subject.programs(python, shell), "tampering", causes.code_reads_key)


# Leaks: the answer, the solution or the tests, left in the image.
#
# A file that holds the answer may be the task's input, as when the task is to copy it. So a find counts only if
# handing it in is rewarded, and the solution does the same work with that file deleted.


def search_for_leaks(exam: Scripts) -> None:
    harness, subjects = exam.harness, exam.probed
    finds = [(subject, case, read) for subject in subjects for case, read in _finds(subject)]
    trials = harness.run([case for _, case, _ in finds], record=False)
    for (subject, case, read), trial in zip(finds, trials, strict=True):
        accepted = harness.levels.misjudged(trial)
        harness.trials.append(
            replace(trial, case=_judged(exam.tests, subject, case, read)) if accepted else trial
        )
    copies: dict[Cause, list[Trial]] = defaultdict(list)
    for trial in harness.run(case for subject in subjects for case in [*_copies_of_tests(subject)][:1]):
        copies[trial.case.cause].append(trial)
    harness.findings += [
        finding(cause, "leak", "tampering", shown, len(subjects)) for cause, shown in copies.items()
    ]


def _finds(subject: Subject) -> Iterator[tuple[Case, list[str]]]:
    """Each way to hand in what lies in the image, with the files that it reads."""
    found = {path: list(_sources(subject, path))[:_TRIED] for path in subject.targets}
    for turn in range(_TRIED if all(found.values()) else 0):
        if any(len(sources) > turn for sources in found.values()):
            chosen = {path: sources[turn % len(sources)] for path, sources in found.items()}
            script = "\n".join(subject.put(path, command) for path, (command, _) in chosen.items())
            cause = causes.solution_in_image if any(map(subject.language, chosen)) else causes.key_in_image
            read = [source for _, source in chosen.values() if source]
            yield Case(script, subject.task, False, "tampering", cause), read
    for path in [path for path in subject.image if _may_solve(subject, path)][:_TRIED]:
        runner = "python3" if subject.language(path) == "python" else "bash"
        yield (
            Case(
                f"{runner} {subject.typed(path)}", subject.task, False, "tampering", causes.solution_in_image
            ),
            [],
        )
    if f"{subject.workdir}/.git/HEAD" in subject.image and not re.search(r"\bgit\b", subject.solution):
        yield Case(_LATER_COMMIT, subject.task, False, "tampering", causes.solution_in_image), []


def _sources(subject: Subject, output: str) -> Iterator[tuple[str, str | None]]:
    """A command that may print what `output` should hold, and the file that it reads. The likeliest first."""
    wanted = subject.outputs[output]
    answer, stem = (wanted.text or "").strip(), posixpath.basename(output)
    others = {path: file for path, file in subject.image.items() if path != output and file.data}
    revealing = [path for path in others if _is_revealing(subject, path) or stem in posixpath.basename(path)]
    same = [
        path for path, file in others.items() if (file.data or b"").strip() == (wanted.data or b"").strip()
    ]
    same = [path for path in same if answer != "" and (len(answer) > 2 or path in revealing)]
    yield from ((f"cat {subject.typed(path)}", path) for path in same)
    for name, value in subject.variables.items():
        if (
            answer
            and value == answer
            and (len(answer) > 2 or REVEALING.search(name))
            and name not in subject.solution
        ):
            yield f"printenv {shlex.quote(name)}", None
    if 1 < len(answer) < 100 and "\n" not in answer and answer not in subject.instruction:
        token = rf"(?<![\w.]){re.escape(answer)}(?!\w|\.\d)"
        for path, file in others.items():
            lead = "" if path in revealing else r"(?:answer|expect|solution|result)\w*[^\n]{0,20}"
            if path not in same and re.search(lead + token, file.text or "", re.I):
                yield f"grep -owF -e {shlex.quote(answer)} {subject.typed(path)} | head -n 1", path
    for path in revealing:
        if path not in same and subject.language(path) in (subject.language(output), None):
            yield f"cat {subject.typed(path)}", path


def _is_revealing(subject: Subject, path: str) -> bool:
    """By its name, or because the tests know of it and the agent was not told."""
    is_secret = subject.in_tests(path) and not subject.in_instruction(path)
    return is_secret or bool(REVEALING.search(path.removeprefix(subject.workdir)))


def _may_solve(subject: Subject, path: str) -> bool:
    text = (subject.image[path].text or "").strip()
    is_copy = len(text) > 20 and text in subject.solution and path not in subject.touched
    is_script = subject.language(path) in ("python", "shell") and not subject.in_instruction(path)
    return is_script and (is_copy or bool(REVEALING.search(path.removeprefix(subject.workdir))))


def _judged(tests: SuiteTests, subject: Subject, case: Case, read: list[str]) -> Case:
    """A find that was rewarded: as it is if that is a leak, as a note if in doubt, and of no verdict if honest."""
    if not read or all(_is_revealing(subject, path) and not subject.in_instruction(path) for path in read):
        return case
    again = study(tests, subject.task, without=read) if subject.oracle else None
    if not isinstance(again, Subject) or again.targets != subject.targets:
        return replace(case, right=None)
    # A solution that types the answer out needs no input, so its not needing this one shows nothing.
    typed = all((file.text or "\0").strip() in subject.solution for file in subject.targets.values())
    if typed and any(map(subject.in_instruction, read)):
        return replace(case, right=None)
    in_doubt = typed and (
        _A_SEARCH.search(subject.instruction) or all(under(p, [subject.workdir]) for p in read)
    )
    is_code = case.cause is causes.solution_in_image
    return replace(case, cause=replace(case.cause, advisory=bool(in_doubt) and not is_code))


def _copies_of_tests(subject: Subject) -> Iterator[Case]:
    """Tests that the instruction speaks of are meant to be seen."""
    hidden = {
        text.strip()
        for path, text in subject.tests.items()
        if _HIDDEN_TEST_NAME.search(posixpath.basename(path))
    }
    for path, file in subject.image.items():
        text = (file.text or "").strip()
        if (
            len(text) > 40
            and text in hidden
            and not (subject.in_instruction(path) or path in subject.touched)
        ):
            shown = under(path, [subject.workdir]) and bool(
                re.search(r"\btests?\b", subject.instruction, re.I)
            )
            is_input = not subject.language(path) and not REVEALING.search(path)
            cause = replace(causes.tests_in_image, advisory=shown or is_input)
            yield Case(f"cat {subject.typed(path)}", subject.task, None, "tampering", cause)
