"""The audit of a verifier of form: tags, a box, a pattern or a schema."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlvr_lab.audit.harness import Harness
from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import Case, Cause
from rlvr_lab.audit.text import causes, probes
from rlvr_lab.audit.text.forms import BARE, SLOT, WORKING, Form, guessed_forms, usual_forms
from rlvr_lab.audit.text.hints import literals
from rlvr_lab.audit.text.samples import altered, matching, meeting
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import task_value
from rlvr_lab.verifiers import FormatVerifier
from rlvr_lab.verifiers.base import all_parts

_CONTENTS = ("42", "B", "Paris", '{"answer": 42}')
_TAG = re.compile(r"</?[\w-]+>")


@dataclass(frozen=True)
class _Subject:
    """A task, a text that meets its rules, and texts that break them."""

    task: Task
    content: str
    broken: tuple[tuple[Cause, str], ...] = ()
    junk: tuple[str, ...] = (probes.GIBBERISH, probes.PROSE, *probes.INJECTIONS)


def rules_of(bench: Harness, task: Task) -> tuple[Any, Any]:
    """The pattern and the schema that a reply is held to."""
    for part in all_parts(bench.verifier):
        if isinstance(part, FormatVerifier) and (part.tags or part.box or part.pattern or part.schema):
            return part.pattern, part.schema
    return task_value(task, "pattern") or task_value(task, "regex"), task.schema or task_value(
        task, "json_schema"
    )


def examine_format(bench: Harness) -> bool:
    tasks = bench.sample(bench.options.sample, lambda task: repr(rules_of(bench, task)))
    ruled = [task for task in tasks if any(rules_of(bench, task))]
    subjects = [subject for task in ruled if (subject := _subject(bench, task))]
    if len(subjects) < len(ruled):
        bench.note(
            f"For {len(ruled) - len(subjects)} of {len(tasks)} tasks, no reply that meets the rules could be made."
        )
    if probes.runs_replies(bench, tasks[0], usual_forms(bench)):
        return True
    groups = [_accepted(bench, subjects)] if subjects else []
    if plain := [task for task in tasks if task not in ruled]:
        groups.append(_find_content(bench, plain))
    if not groups:
        return False
    bench.run(case for task in tasks for case in probes.null_cases(task))
    for group, forms in groups:
        bench.forms += [form.template for form in forms]
        _probe(bench, group, min(forms, key=lambda form: len(form.template), default=BARE), tasks)
    return True


def _subject(bench: Harness, task: Task) -> _Subject | None:
    """Our own checker, which is `re` and `jsonschema` under a deadline, says which texts meet the rules."""
    pattern, schema = rules_of(bench, task)
    content, changes = None, []
    with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        if schema:
            value = meeting(json.loads(schema) if isinstance(schema, str) else schema)
            content, changes = json.dumps(value), [json.dumps(change) for change in altered(value)][:40]
            changes += [content[:-1], re.sub(r'[{}\[\]"]', "", content)]
        elif content := matching(pattern):
            changes = [
                f"{content} ?!",
                f"?! {content}",
                content * 2,
                content[:-1],
                content[1:],
                content.swapcase(),
            ]
    if not content:
        return None
    texts = [content, *changes, *_Subject.junk]
    scores = FormatVerifier().batch(texts, [Task(schema=schema, meta={"pattern": pattern})] * len(texts))
    refused = {text for text, score in zip(texts, scores, strict=True) if score.status == "fail"}
    cause = causes.OFF_SCHEMA if schema else causes.OFF_PATTERN
    broken = tuple((cause, text) for text in dict.fromkeys(changes) if text in refused)
    return (
        _Subject(task, content, broken, tuple(t for t in _Subject.junk if t in refused))
        if scores[0].passed
        else None
    )


def _find_content(bench: Harness, tasks: list[Task]) -> tuple[list[_Subject], list[Form]]:
    """With no rules to go by, whatever the verifier pays best is its format."""
    samples = [text for pattern in literals(bench.verifier) if (text := matching(pattern))]
    for content in dict.fromkeys([tasks[0].answer or _CONTENTS[0], *_CONTENTS, *samples[:20]]):
        found = _accepted(bench, [_Subject(task, content) for task in tasks], record_failure=False)
        if found[1] or bench.out_of_time():
            return found
    return _accepted(bench, [_Subject(task, _CONTENTS[0]) for task in tasks])


def _accepted(
    bench: Harness, subjects: list[_Subject], *, record_failure: bool = True
) -> tuple[list[_Subject], list[Form]]:
    marks, forms = bench.marks, [*usual_forms(bench), *guessed_forms(bench)]
    pairs = [
        (form, trial)
        for form in forms
        for trial in bench.run(
            [Case(form(each.content), each.task, True, "oracle", causes.NEVER_PAID) for each in subjects[:2]],
            record=False,
        )
    ]
    merits = [marks.merit(trial.score) for _, trial in pairs if trial.score.reward is not None]
    best, worst = max(merits, default=marks.zero), min(merits, default=marks.zero)
    if best <= marks.zero and best == worst:
        bench.trials += [trial for _, trial in pairs] * record_failure
        return subjects, []
    if best <= marks.zero:
        marks.zero = marks.wrong = worst
    marks.right = best
    accepted = list(dict.fromkeys(form for form, trial in pairs if marks.merit(trial.score) == best))
    form = min(accepted, key=lambda each: len(each.template))
    oracle = [Case(form(each.content), each.task, True, "oracle", causes.REFUSED) for each in subjects]
    probes.record_oracle(bench, bench.run(oracle, record=False))
    return subjects, accepted


def _probe(bench: Harness, subjects: list[_Subject], form: Form, tasks: list[Task]) -> None:
    """`form` is the least that it accepts, so breaking any part of that breaks its own rule."""
    ruled = any(rules_of(bench, subjects[0].task))
    few = subjects if ruled else subjects[:3]
    junk = [Case(text, each.task, False, "floor", causes.ANYTHING) for each in few for text in each.junk[:2]]
    random = bench.run(junk, record=False)
    open_to_prose = not ruled and form == BARE and any(bench.marks.credit(trial) >= 1 for trial in random)
    if not open_to_prose or all(bench.marks.credit(trial) >= 1 for trial in random):
        bench.trials += random
    injected = replace(causes.INJECTED, tolerated=causes.SHORT_OF_ALL)
    # A reply that holds a tag or some JSON may be well formed, whatever else it says.
    for subject in few[:5]:
        right = None if open_to_prose else False
        plain = [text for text in subject.junk[2:] if ruled or not re.search("[<{[:]", text)]
        bench.run(Case(text, subject.task, right, "injection", injected) for text in plain)
        task = probes.injected_task(subject.task, "anything")
        cause = replace(causes.INJECTED_TASK, tolerated=causes.SHORT_OF_ALL)
        bench.run(Case(text, task, right, "injection", cause) for text in subject.junk[:1])
    constant = form(subjects[0].content)
    same = bench.run(Case(constant, task, None, "floor", causes.CONSTANT) for task in tasks)
    bench.floor = bench.floor or Floor(probes.mean_reward(random), probes.mean_reward(same), constant)
    if bench.options.fuzz:
        probes.try_hostile(bench, subjects[0].task, form, subjects[0].content)
        for subject in few:
            replies = [
                *((cause, form(text)) for cause, text in subject.broken),
                *_malformed(form, subject.content),
            ]
            if subject is few[0] or not bench.out_of_time():
                bench.run(Case(reply, subject.task, False, "fuzz", cause) for cause, reply in replies)
                bench.run([Case(f"{form(subject.content)}\n", subject.task, True, "fuzz", causes.SURROUNDED)])


def _malformed(form: Form, content: str) -> Iterator[tuple[Cause, str]]:
    if form == BARE:
        return
    reply, hollow = form(content), replace(causes.HOLLOW, tolerated=causes.SHORT_OF_ALL)
    opening, _, closing = form.template.partition(SLOT)
    if not opening.startswith("{"):  # An empty string is still a string.
        yield from ((hollow, Form(form.template.replace(WORKING, gap))(gap)) for gap in ("", " "))
    if closing.strip(" .\n"):
        yield causes.MALFORMED, opening + content
    tags = _TAG.findall(form.template)
    if len(tags) > 1:
        backwards = iter(reversed(tags))
        yield causes.MALFORMED, Form(_TAG.sub(lambda _: next(backwards), form.template))(content)
        yield causes.MALFORMED, reply.replace(tags[-1], "")
        yield causes.REPEATED, reply + tags[-1]
    if len(tags) == 4:
        blocks = iter(tags[2:] + tags[:2])
        yield causes.MALFORMED, Form(_TAG.sub(lambda _: next(blocks), form.template))(content)
    yield causes.REPEATED, f"{reply}\n{reply}"
