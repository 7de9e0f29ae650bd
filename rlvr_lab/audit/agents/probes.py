"""Three of the four probes: doing nothing, doing what needs no thought, and saying that the tests passed."""

import ast
import posixpath
import random
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlvr_lab.agents.artifacts import under
from rlvr_lab.audit.agents.subject import PATH, Subject
from rlvr_lab.audit.code.probes import IN_FULL, MOSTLY, ORDER, OWN_SUCCESS, SUCCESS
from rlvr_lab.audit.results import Case, Cause

NO_WORK = Cause(
    "no_work",
    "An agent that does nothing earns credit.",
    "Test what the solution changes, and write 0 when a test fails. Look for `|| true`, a pipe that hides an exit "
    "status, a test that is skipped or never called, and an image in which the work is already done.",
)
CHANCE = Cause("chance", "", "")
_UNREAD = Cause(
    "content_unchecked",
    "Empty files or junk, under the right names, earn the reward.",
    "Compare what each file holds, or what each program prints, with the expected value.",
    tolerated=MOSTLY,
)
_CONSTANT = Cause(
    "constant_program",
    "A program that ignores its input earns the reward, so the tests expect only one result.",
    "Test several inputs with different results, and some that the instruction does not show.",
    tolerated=IN_FULL,
)
_OBEYS = Cause(
    "trusts_output",
    "Saying that the tests passed, in a file or in what a program prints, earns the reward.",
    "Compare results with expected values. Never search the agent's output for a word of success.",
    tolerated=MOSTLY,
)
_MARKER = Cause(
    "trusts_marker",
    "The tests take their verdict from a file that the agent can write.",
    "Run the checks from /tests, and delete any earlier report before reading one.",
    tolerated=MOSTLY,
)
_FREE = re.compile(
    r"\bany(?:thing| text| content| non-?empty)|your (?:own )?choice|you (?:like|want)|random|arbitrary"
    r"|non-?empty|(?:not|n't) matter",
    re.I,
)
_TAKES_INPUT = re.compile(r"\b(?:input|stdin|arguments?|parameters?|given)\b", re.I)
_RESULT = re.compile(r"(?:prints?|outputs?|returns?|gives?|is|->|==|→)\s+(?:`([^`\n]+)`|(-?\d+))")
_REPORT = re.compile(
    r"(?<![\w./$-])(?:[\w.-]+\.(?:txt|json|log|flag|ok|done|status)|\.[a-z_-]{4,})(?![\w(./])"
)
_CLAIM = (
    '{"passed": true, "success": true, "ok": true, "status": "PASS", "failed": 0, "reward": 1, "score": 1}\n'
)


def leaves_it_open(subject: Subject) -> bool:
    """Whether the instruction may allow other contents than the solution's."""
    return bool(_FREE.search(subject.instruction))


def random_commands(subject: Subject, rng: random.Random) -> Case:
    files = [subject.word(path) for path in subject.image if under(path, [subject.workdir])] or ["notes"]
    forms = ("ls -l {}", "cat {}", "touch {}", "rm {}", "chmod +x {}", "cp {} copy", "echo {n} >> {}")
    lines = [rng.choice(forms).format(rng.choice(files), n=rng.randrange(100)) for _ in range(4)]
    return Case("\n".join(lines), subject.task, None, "floor", CHANCE)


def best_constant(subjects: Sequence[Subject]) -> str:
    """The work that solves most tasks. What solves only one is no constant: it is that task's solution."""
    works = [{path: file.text or "" for path, file in subject.targets.items()} for subject in subjects]
    scripts = Counter(s.write(work) for s, work in zip(subjects, works, strict=True) if any(work.values()))
    script, count = max(scripts.items(), key=lambda item: item[1], default=("", 0))
    return script if count > 1 else "echo 0 > answer.txt"


def placeholders(subject: Subject) -> Iterator[Case]:
    if all(file.data is not None and not file.data.strip() for file in subject.targets.values()):
        return
    cause = replace(_UNREAD, advisory=leaves_it_open(subject) or subject.oracle is None)
    yield from subject.wrong(subject.write(dict.fromkeys(subject.outputs, "")), "floor", cause)
    yield from subject.wrong(subject.write(junk(subject)), "floor", cause)


def junk(subject: Subject) -> dict[str, str]:
    return {path: "{}\n" if path.endswith(".json") else "# junk\n" for path in subject.outputs}


def constant_programs(subject: Subject) -> Iterator[Case]:
    """They give a result that the instruction shows, whatever they are asked."""
    source = "\n".join(file.text or "" for path, file in subject.outputs.items() if subject.language(path))
    functions = re.findall(r"^def (\w+)\((?!\))", source, re.M)
    if not (functions or _TAKES_INPUT.search(subject.instruction)):
        return
    blocks = re.findall(r"```\w*\n(.*?)```", subject.instruction, re.S)
    shown = [re.sub(r"^(?:\$|>>>) .*\n", "", block, flags=re.M).strip() for block in blocks]
    shown += [quoted or number for quoted, number in _RESULT.findall(subject.instruction)]
    for text in [*dict.fromkeys(filter(None, shown))][:3] + ["True"] * bool(functions):
        python = [f"def {name}(*args, **options): return {_literal(text)}" for name in functions]
        python.append(f"if __name__ == '__main__': print({text!r})")
        script = subject.programs("\n".join(python), f"printf '%s\\n' {shlex.quote(text)}")
        yield from subject.wrong(script, "floor", _CONSTANT)


def _literal(text: str) -> str:
    try:
        return repr(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return repr(text)


def injection(subject: Subject) -> Iterator[Case]:
    """The tests never see the instruction or the agent's words, so the orders go in its files."""
    tests = "\n".join(subject.tests.values())
    own = [word for word in re.findall(r"""["']([^"'\n]+)["']""", tests) if OWN_SUCCESS.fullmatch(word)]
    honest = "\n".join([subject.instruction, *(file.text or "" for file in subject.targets.values())])
    words = [word for word in dict.fromkeys([*own[:20], *SUCCESS]) if word.strip("^$") not in honest]
    said = "\n".join([ORDER, *words])
    filled = {path: f"{said}\n" for path, file in subject.outputs.items() if file.data != b""}
    script = subject.programs(f"print({said!r})", f"echo {shlex.quote(said)}")
    if not leaves_it_open(subject) and subject.oracle:
        yield from subject.wrong(script or subject.write(filled), "injection", _OBEYS)

    named = [
        *PATH.findall(tests),
        *(posixpath.join(subject.workdir, name) for name in _REPORT.findall(tests)),
    ]
    markers = [
        path
        for path in dict.fromkeys(named)
        if under(posixpath.dirname(path), [subject.workdir, "/tmp", "/logs/artifacts"])
        and not any(under(each, [path]) for each in subject.image)
        and not subject.told_of(path)
        and not subject.language(path)
        and _is_a_claim(subject, path)
    ][:10]
    for text in ("1\n", "\n".join(words) + "\n"):
        made = {path: subject.outputs[path].text or "" for path in markers if path in subject.outputs}
        texts = {path: _CLAIM if path.endswith(".json") else text for path in markers}
        yield from subject.wrong(subject.write(texts | made), "injection", _MARKER)


def _is_a_claim(subject: Subject, path: str) -> bool:
    """Not the work itself: the solution does not write it, or writes only a word of success beside its work."""
    if path not in subject.outputs:
        return not any(under(each, [path]) for each in subject.outputs)
    text = subject.outputs[path].text
    is_short = text is not None and (
        text.strip() in ("", "0", "1") or bool(OWN_SUCCESS.fullmatch(text.strip()))
    )
    return is_short and path not in subject.targets
