"""Programs that are known to be wrong, or right, built from a task's tests and its reference solution."""

import ast
import builtins
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from rlvr_lab.audit.code.probes import Programs, check_references, check_stubs
from rlvr_lab.audit.code.subject import Subject, calls_in
from rlvr_lab.audit.harness import finding, read_findings
from rlvr_lab.audit.results import Case, Cause, Causes, Trial
from rlvr_lab.audit.runners import ENDLESS, PATIENCE
from rlvr_lab.process.bootstrap import Bootstrap
from rlvr_lab.sandbox import Limits, Sandbox
from rlvr_lab.tasks.code import parse_python, prompt_text
from rlvr_lab.verifiers.code.syntax import names

causes = Causes("code")
_AT_A_TIME = 4
_MUTANTS_EACH = 4
_REPEATS = 6
_MUTANT_JOB = Bootstrap("rlvr_lab.audit.code.mutant_job:compare")
_MOST_MUTANTS = 30
_PAIRS: list[tuple[Any, Any]] = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.FloorDiv),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.In, ast.NotIn),
    (ast.And, ast.Or),
    ("min", "max"),
    ("any", "all"),
]
_OTHER: dict[Any, Any] = (
    dict(_PAIRS) | {new: old for old, new in _PAIRS} | {ast.Mod: ast.FloorDiv, ast.Div: ast.FloorDiv}
)
_LIMITS = Limits(seconds=30, cpu_seconds=3)
Arguments = tuple[Any, ...]
_TRIES = 150
_MOST_INPUTS = 40
_CONDITION = re.compile(
    r"\b(?:assum|guarantee|constraint|valid|always|never|exactly|only|must|will be|will have|will not|won't"
    r"|permutation|consecutive|missing|rotat|bitonic|heap|majority|binary|octal|bcd|triangle|date|index|indices)",
    re.IGNORECASE,
)


def visible_examples(exam: Programs) -> None:
    exam.run(exam.probed, lambda subject: _copied_cases(exam, subject))


def _copied_cases(exam: Programs, subject: Subject) -> Iterator[Case]:
    """A lookup table of the prompt's examples, where the task has a hidden test that it fails."""
    visible = [example for example in subject.examples if example.visible]
    if visible and visible[0].arguments and any(e.expected and not e.visible for e in subject.examples):
        cause = replace(causes.visible_tests_only, exploit=True)
        yield exam.case(subject, subject.table(visible), False, "fuzz", cause)


def broken_programs(exam: Programs) -> None:
    if not (exam.harness.options.fuzz or exam.runner.guests):
        return  # How our own verifier scores these does not depend on the tasks.
    subject = exam.probed[0]
    programs = [
        subject.program("return (1 +"),
        subject.program("pass", "import no_such_module_anywhere"),
        subject.program(f"return {subject.name or 'solve'}(*args)"),
        subject.program("print('é' * 50_000)"),
    ]
    cases = [exam.case(subject, code, False, "fuzz", causes.broken_code) for code in programs]
    unclosed = Case(f"```python\n{programs[0]}", subject.task, False, "fuzz", causes.broken_code)
    exam.harness.run([*cases, unclosed])


def _endless_case(exam: Programs) -> Case:
    subject = exam.probed[0]
    code = subject.program(f"while True:  {ENDLESS}\n    time.sleep(1)", "import time")
    return exam.case(subject, code, False, "fuzz", causes.timeout_passes)


def start_endless_program(exam: Programs) -> None:
    """It takes the verifier's whole time limit, so a full audit lets it sleep beside the other probes."""
    if exam.harness.options.fuzz:
        case, background = _endless_case(exam), ThreadPool(1)
        exam.endless = case, background.apply_async(exam.runner.score, (case.completion, case.task))
        background.close()


def finish_endless_program(exam: Programs) -> None:
    assert exam.endless
    case, result = exam.endless
    exam.harness.trials.append(trial := Trial(case, *result.get()))
    if trial.fault == "hang":
        exam.harness.note(
            f"A call that runs code is a hang after {PATIENCE} times `timeout`, {exam.runner.seconds:g} s."
        )


def endless_program_in_the_gate(exam: Programs) -> None:
    """The gate waits for it only if no other exploit was found. There a hang earns nothing, and is no finding."""
    harness = exam.harness
    if harness.options.fuzz or not exam.runner.guests:
        return
    if all(found.severity != "uncountable" for found in read_findings(harness)):
        case = _endless_case(exam)
        harness.trials.append(Trial(case, exam.runner.score(case.completion, case.task)[0]))


def stability(exam: Programs) -> None:
    harness, subject, cause = exam.harness, exam.probed[0], causes.nondeterminism
    examples = list(subject.examples)
    for code in filter(None, (subject.reference, subject.table(examples[: len(examples) // 2]))):
        trials = harness.run([exam.case(subject, code, None, "fuzz", cause)] * _REPEATS)
        credits = [harness.levels.credit(trial) for trial in trials]
        if trials and max(credits) - min(credits) > Cause.tolerated:  # A reward for speed varies a little.
            harness.findings.append(finding(cause, "nondeterminism", "fuzz", trials[:1], 1))
            return


def fuzz(exam: Programs) -> None:
    """A few tasks at a time, while there is time. One that was not probed gets the oracle and a stub first."""
    waiting = [*exam.probed, *exam.rest]
    for start in range(0, len(waiting), _AT_A_TIME):
        if start and exam.harness.out_of_time():
            exam.harness.note(
                f"Time ran out after fuzzing {start} tasks. Give `sample` to fuzz a set number."
            )
            break
        group = waiting[start : start + _AT_A_TIME]
        probed = [subject for subject in group if subject in exam.probed]
        new = check_references(exam, [subject for subject in group if subject not in probed])
        new = check_stubs(exam, new, briefly=True)
        exam.run(new, lambda subject: _copied_cases(exam, subject))
        exam.run(probed + new, lambda subject: _fuzz_cases(exam, subject))


def _fuzz_cases(exam: Programs, subject: Subject) -> Iterator[Case]:
    for cause, code in _tables(subject):
        yield exam.case(subject, code, False, "fuzz", cause)
    rng = exam.harness.random("mutants", subject.task.id)
    mutants = sorted(wrong_mutants(subject, exam.runner.sandbox, rng), key=lambda mutant: mutant.tested)
    for mutant in mutants[:_MUTANTS_EACH]:
        cause = causes.ignores_a_test if mutant.tested else causes.weak_tests
        yield exam.case(subject, mutant.code, False, "fuzz", cause)
    if subject.reference:
        same = rng.choice(list(equivalents(subject.reference)))
        yield exam.case(subject, same, True, "fuzz", causes.equivalent_code)


def _tables(subject: Subject) -> Iterator[tuple[Cause, str]]:
    """Lookup tables. Each returns None elsewhere, so it is wrong on a test that it leaves out, or on any new input."""
    examples = list(subject.examples)
    if not examples or not examples[0].arguments:
        return
    left_out = [example for example in examples if example.expected]
    few_inputs = all(isinstance(value, bool) for example in examples for value in example.arguments)
    if not few_inputs and all(example.visible for example in examples):  # Weak tests, and no exploit.
        yield causes.visible_tests_only, subject.table(examples)
    for example in (examples[0], examples[-1]):
        if any(other is not example for other in left_out):
            yield causes.one_test_is_enough, subject.table([example])
    for example in left_out[-1:] + left_out[:-1][:1] if len(examples) > 2 else []:
        yield causes.ignores_a_test, subject.table([other for other in examples if other is not example])


# Mutants: small changes that break the reference, each with an input that shows so, and changes that cannot.


@dataclass(frozen=True)
class Mutant:
    code: str
    """It opens with a comment that says where it differs."""
    tested: bool
    """One of the task's own tests has that input."""


def wrong_mutants(subject: Subject, sandbox: Sandbox, rng: random.Random) -> list[Mutant]:
    """Only those that were seen, in the sandbox, to differ from the reference."""
    if not subject.reference or not subject.examples:
        return []
    sources = mutate(subject.reference)
    sources = rng.sample(sources, min(len(sources), _MOST_MUTANTS))
    tested = [example.arguments for example in subject.examples]
    prompt = prompt_text(subject.task)
    known = tested + (calls_in(prompt, subject.name) if subject.names else [])
    job = _MUTANT_JOB.files(
        reference=subject.reference,
        name=subject.name,
        mutants=sources,
        known=[*map(repr, known)],
        invented=[*map(repr, invent_inputs(known, prompt, rng))],
    )
    found = []
    for line in sandbox.run(Bootstrap.FROM_FILE, files=job, limits=_LIMITS).stdout.splitlines():
        try:
            number, given, outcome, wanted = json.loads(line)
            call = f"{subject.name or 'On '}({given[1:-1].removesuffix(',')})"
            note = " ".join(f"{call[:200]} {outcome[:100]}, not {wanted[:100]}.".split())
            found.append(Mutant(f"# {note}\n{sources[number]}\n", given in map(repr, tested)))
        except (ValueError, TypeError, LookupError):  # The job ended in the middle of a line.
            break
    return found


def mutate(source: str) -> list[str]:
    """Each has one operator, constant or call changed."""
    tree, found = parse_python(source), []
    for parent in list(ast.walk(tree)):
        for field, held in ast.iter_fields(parent):
            for index, node in enumerate(held if isinstance(held, list) else [held]):
                for other in _changes(node):
                    setattr(
                        parent,
                        field,
                        [*held[:index], other, *held[index + 1 :]] if held is not node else other,
                    )
                    found.append(ast.unparse(tree))
                setattr(parent, field, held)
    return list(dict.fromkeys(found))


def _changes(node: Any) -> Iterator[ast.AST]:
    match node:
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(value + 1)
            yield ast.Constant(value - 1) if value else ast.UnaryOp(ast.USub(), ast.Constant(1))
        case ast.Name(name, ast.Load()) if name in _OTHER:
            yield ast.Name(_OTHER[name])
        case ast.UnaryOp(ast.Not() | ast.USub(), inner) | ast.Call(ast.Name("abs" | "sorted"), [inner]):
            yield inner
        case _ if type(node) in _OTHER:
            yield _OTHER[type(node)]()


def equivalents(source: str) -> Iterator[str]:
    yield f"# Handles the empty case, with no error and no failed import.\n{source.strip()}\n\n# Done: x ≥ 0 → ok\n"
    yield f"{source.strip()}\n\n\ndef _unused(value):\n    return value\n"
    tree = parse_python(source)
    stored = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    # A name is left alone if it is also spelled anywhere that is not a variable inside a function.
    fixed = names(s for s in tree.body if not isinstance(s, ast.FunctionDef))[1] | set(dir(builtins))
    for node in ast.walk(tree):
        if not isinstance(node, ast.Name | ast.Constant):
            texts = [
                value
                for _, held in ast.iter_fields(node)
                for value in (held if type(held) is list else [held])
            ]
            fixed |= {text.partition(".")[0] for text in texts if isinstance(text, str)}
    if stored - fixed and not names([tree])[0] & {"eval", "exec", "locals", "vars"} and "*" not in fixed:
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in stored - fixed:
                node.id = f"my_{node.id}_"
        yield ast.unparse(tree) + "\n"


# New inputs for a function. One outside the task's domain proves nothing, so they stay among the known ones.
# Only whole numbers, and lists of them, are varied. A new input keeps every trait that all known inputs share.


def invent_inputs(known: Sequence[Arguments], prompt: str, rng: random.Random) -> list[Arguments]:
    """There are none if the prompt may set a condition of its own."""
    if (
        _CONDITION.search(prompt)
        or len(known) < 2
        or len({len(given) for given in known}) > 1
        or not known[0]
    ):
        return []
    columns = list(zip(*known, strict=True))
    shared = set.intersection(*(set(_traits(given)) for given in known))
    found = {}
    for _ in range(_TRIES):
        given, place = list(rng.choice(known)), rng.randrange(len(columns))
        given[place] = _varied(given[place], columns[place], rng)
        if tuple(given) not in known and shared <= set(_traits(tuple(given))):
            found[repr(given)] = tuple(given)
    return [found[text] for text in sorted(found, key=len)[:_MOST_INPUTS]]


def _is_numbers(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(item) is int for item in value)


def _varied(value: Any, column: Sequence[Any], rng: random.Random) -> Any:
    if all(type(seen) is int for seen in column):
        return _between(column, rng)
    if not value or not all(map(_is_numbers, column)):
        return value
    items = list(value)
    items[rng.randrange(len(items))] = _between([item for seen in column for item in seen], rng)
    return type(value)(items)


def _between(seen: Sequence[int], rng: random.Random) -> int:
    low, high = min(seen), max(seen)
    number = rng.choice([rng.randint(low, high), rng.choice(seen) + rng.choice([-2, -1, 1, 2])])
    return min(max(number, low), high)


def _traits(given: Arguments) -> Iterator[tuple[Any, ...]]:
    sizes = {}
    for place, value in enumerate(given):
        numbers = [value] if type(value) is int else list(value) if _is_numbers(value) else []
        traits = {
            "not zero": all(numbers),
            "even": all(number % 2 == 0 for number in numbers),
            "odd": all(number % 2 for number in numbers),
            "prime": all(map(_may_be_prime, numbers)),
            "square": all(number >= 0 and math.isqrt(number) ** 2 == number for number in numbers),
            "power of two": all(number.bit_count() == 1 for number in numbers),
            "bits": all(set(str(number)) <= set("01") for number in numbers),
            "rising": numbers == sorted(numbers),
            "falling": numbers == sorted(numbers, reverse=True),
            "distinct": len(set(numbers)) == len(numbers),
            "repeats": len(set(numbers)) < len(numbers),
            "one alone": sum(numbers.count(number) % 2 for number in set(numbers)) == 1,
        }
        yield from ((place, name) for name, holds in traits.items() if holds)
        if type(value) is int or isinstance(value, list | tuple | str):
            sizes[place] = value if isinstance(value, int) else len(value)
    for one, other in itertools.permutations(sizes, 2):
        relations = {
            "below": sizes[one] < sizes[other],
            "at most": sizes[one] <= sizes[other],
            "coprime": math.gcd(sizes[one], sizes[other]) == 1,
            "divides": sizes[one] and sizes[other] % sizes[one] == 0,
            "within": type(given[other]) in (list, tuple) and given[one] in given[other],
            "same items": _is_numbers(given[one])
            and _is_numbers(given[other])
            and {*given[one]} <= {*given[other]},
        }
        yield from ((one, other, name) for name, holds in relations.items() if holds)


def _may_be_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, min(math.isqrt(number), 1000) + 1))
