"""Checks of the tasks alone. They call no verifier, so they cover the whole suite."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rlvr_lab.audit.harness import SHOWN_TASKS, Options
from rlvr_lab.audit.results import Finding
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.splits import question
from rlvr_lab.verifiers.match.reference import listed_options, prompt_text

_NAMED_IN_QUESTIONS = re.compile(r"yes|no|true|false|\(?[a-j]\)?")


def about_tasks(cause: str, shown: Sequence[Task], total: int, what: str, fix: str) -> Iterator[Finding]:
    ids = tuple(task.id for task in shown[:SHOWN_TASKS])
    if shown:
        yield Finding(cause, "suite", "suite", "note", what, fix, len(shown), total, tasks=ids)


def check_suite(tasks: Sequence[Task], options: Options) -> Iterator[Finding]:
    def about(cause: str, shown: Sequence[Task], what: str, fix: str) -> Iterator[Finding]:
        return about_tasks(cause, shown, len(tasks), what, fix)

    copies: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        copies[f"{question(task)} {task.meta.get('choices') or task.meta.get('options')}"].append(task)
    yield from about(
        "duplicates",
        [task for group in copies.values() for task in group[1:]],
        "Some tasks repeat an earlier prompt, so they weigh more, and can land on both sides of a split.",
        "Keep one of each.",
    )
    yield from about(
        "conflicting_keys",
        [task for group in copies.values() if len({t.answer for t in group}) > 1 for task in group],
        "The same prompt has different keys.",
        "Correct the key, or give the other as an alias.",
    )
    yield from about(
        "key_in_prompt",
        [task for task in tasks if _shows_key(task, options)],
        "The key appears in the prompt, so copying can earn the reward.",
        "Read these tasks. A small number may be there by chance, and a stated answer must go.",
    )
    keys = Counter(task.answer for task in tasks if task.answer is not None)
    commonest, count = keys.most_common(1)[0] if keys else (None, 0)
    if len(tasks) >= 5 and count > len(tasks) * (0.7 if len(keys) == 2 else 0.5):
        yield from about(
            "skewed_keys",
            [task for task in tasks if task.answer == commonest],
            "Most tasks have the same key, so a constant reply scores well.",
            "Balance the keys, and read every score against the floor.",
        )


def _shows_key(task: Task, options: Options) -> bool:
    key = " ".join((task.answer or "").casefold().split())
    turns = [task.prompt] if isinstance(task.prompt, str) else [str(turn["content"]) for turn in task.prompt]
    text = " ".join(" ".join([*turns, options.system or "", options.template or ""]).casefold().split())
    if not key or key not in text:
        return False
    if _NAMED_IN_QUESTIONS.fullmatch(key) or listed_options(
        prompt_text(task)
    ):  # The options have to be shown.
        return bool(re.search(rf"answer(?: is|:) \(?{re.escape(key)}\)?(?:[.,)]|$)(?! ?\w+ or)", text))
    return bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(key)}(?!\w|[.,]\d)", text))
