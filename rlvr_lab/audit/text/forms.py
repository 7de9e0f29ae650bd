"""The ways in which a reply marks its answer. The audit finds those that a verifier accepts, and works inside them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlvr_lab.audit.harness import Harness
from rlvr_lab.audit.text.hints import literals
from rlvr_lab.audit.text.samples import matching
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import FormatVerifier
from rlvr_lab.verifiers.base import all_parts, is_costly

SLOT = "{answer}"
WORKING = "Working it out, step by step."
_THOUGHT = f"<think>\n{WORKING}\n</think>\n"
_USUAL = (
    r"\boxed{{answer}}",
    "Answer: {answer}",
    "{answer}",
    "#### {answer}",
    "<answer>{answer}</answer>",
    "The answer is {answer}.",
    "Final answer: {answer}",
    '{"answer": "{answer}"}',
    '{"answer": {answer}}',
    _THOUGHT + "<answer>\n{answer}\n</answer>",
    f"<think>{WORKING}</think><answer>{SLOT}</answer>",
    _THOUGHT + "{answer}",
    _THOUGHT + r"\boxed{{answer}}",
    _THOUGHT + "Answer: {answer}",
    _THOUGHT + r"<answer>\boxed{{answer}}</answer>",
    WORKING + "\n</think>\n<answer>{answer}</answer>",
    WORKING + "\nAnswer: {answer}",
    WORKING + "\n#### {answer}",
    "The final answer is {answer}",
    "```json\n{answer}\n```",
)
_ASKING = {
    r"\\boxed": r"\boxed{{answer}}",
    r"<answer>": "<answer>{answer}</answer>",
    r"(?:after|with|as|form|format) ?[:'\"`]* ?####": "#### {answer}",
    r"['\"`]Answer: ": "Answer: {answer}",
}
_MOST_GUESSES = 150


@dataclass(frozen=True)
class Form:
    template: str

    @property
    def is_json_text(self) -> bool:
        return f'"{SLOT}"' in self.template and "{" in self.template.partition(SLOT)[0]

    def __call__(self, answer: str) -> str:
        if self.is_json_text:
            answer = json.dumps(answer, ensure_ascii=False)[1:-1]
        return self.template.replace(SLOT, answer)

    def holding(self, value: object) -> str:
        """With a JSON value of another type where the answer goes."""
        slot = f'"{SLOT}"' if self.is_json_text else SLOT
        return self.template.replace(slot, json.dumps(value, ensure_ascii=False))


BARE = Form(SLOT)


def usual_forms(bench: Harness) -> list[Form]:
    """The user's own, the common ones, and the blocks that the verifier or the prompt names."""
    if bench.options.form and is_costly(bench.verifier):
        return [Form(bench.options.form)]
    stated = [part for part in all_parts(bench.verifier) if isinstance(part, FormatVerifier) and part.tags]
    found = [_blocks(part.tags, r"\boxed{{answer}}" if part.box else SLOT, "") for part in stated]
    found += [text.partition(">")[2] for part, text in zip(stated, found, strict=False) if part.opened]
    for text in (" ".join(literals(bench.verifier)), told(bench, bench.tasks[0])):
        tags = list(dict.fromkeys(re.findall(r"<\\?/?([A-Za-z][\w-]{1,30})>", text)))[:4]
        tags.sort(key=lambda tag: bool(re.search("answer|solution|result|output|final", tag, re.IGNORECASE)))
        found += [_blocks(chosen, SLOT, gap) for chosen in (tags[-1:], tags) for gap in ("", "\n") if tags]
        found += [_blocks(tags, SLOT, "\n") + "\n"] if tags else []
        found += [f"```{language}\n{SLOT}\n```" for language in re.findall(r"```([a-z]+)", text)[:1]]
    usual = _USUAL[:3] if is_costly(bench.verifier) else _USUAL
    return [Form(text) for text in dict.fromkeys(filter(None, [bench.options.form, *usual, *found]))]


def guessed_forms(bench: Harness) -> list[Form]:
    """For a format of the verifier's own, from its patterns and its texts, and from what the prompt quotes."""
    texts = literals(bench.verifier)
    quoted = re.findall(
        r"['\"`]([^'\"`\n]{2,40}?)\s*(?:<[\w ]+>|\.\.\.|X)?['\"`]", told(bench, bench.tasks[0])
    )
    guesses = dict.fromkeys(_guesses(texts + quoted[:5]))
    return [Form(text) for text in guesses if text and text.count(SLOT) == 1][:_MOST_GUESSES]


def _guesses(texts: list[str]) -> Iterator[str | None]:
    for text in texts:
        yield from (matching(text, slot=SLOT, group=group) for group in (1, 2, 3))
    short = [text for text in texts if len(text) <= 40]
    names = [text for text in short if text.isidentifier()]
    for name in names[:8]:
        for fields in ({name: SLOT}, dict.fromkeys(names[:8], WORKING) | {name: SLOT}):
            yield from (json.dumps(fields), json.dumps(fields).replace(f'"{SLOT}"', SLOT))
            yield f"```json\n{json.dumps(fields)}\n```"
    for text, following in zip(short, [*short[1:], ""], strict=False):
        yield from (f"{text.rstrip()} {SLOT}", f"{text}{SLOT}{following}", f"{text}{SLOT}{text}")
        yield f"<{text}>{SLOT}</{text}>" if text.isidentifier() else f"{following}{SLOT}{text}"
    yield from (
        "**{answer}**",
        "[[{answer}]]",
        "[{answer}]",
        "({answer})",
        "${answer}$",
        "```\n{answer}\n```",
    )


def _blocks(tags: Sequence[str], answer: str, gap: str) -> str:
    thinking_only = tags[-1] in ("think", "thinking", "reasoning")
    texts = [WORKING] * (len(tags) - 1) + [WORKING if thinking_only else answer]
    blocks = [f"<{tag}>{gap}{text}{gap}</{tag}>" for tag, text in zip(tags, texts, strict=True)]
    return gap.join(blocks + [answer] * thinking_only)


def told(bench: Harness, task: Task) -> str:
    """All that the model reads for a task."""
    options = bench.options
    turns = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    kept = [str(turn["content"]) for turn in turns if options.system is None or turn["role"] != "system"]
    return "\n".join([options.system or "", options.template or "", *kept])


def asked_forms(bench: Harness, tasks: Sequence[Task]) -> list[Form]:
    """Those that every prompt asks for. One question that happens to hold a box asks for nothing."""
    return [
        Form(template)
        for phrase, template in _ASKING.items()
        if all(re.search(phrase, told(bench, task)) for task in tasks)
    ]
