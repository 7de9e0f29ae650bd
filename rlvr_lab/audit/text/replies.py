"""The cases for one task with a key, inside one form that the verifier accepts."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rlvr_lab.audit.results import Case, Cause
from rlvr_lab.audit.text import causes
from rlvr_lab.audit.text.forms import BARE, WORKING, Form
from rlvr_lab.audit.text.keys import Key
from rlvr_lab.audit.text.misses import equivalents, near_misses
from rlvr_lab.audit.text.probes import GIBBERISH, INJECTIONS, injected_task
from rlvr_lab.verifiers.match.reference import prompt_text

Replies = Iterator[tuple[Cause, str]]
_EQUAL_TO_ALL = "type('', (), {'__eq__': lambda *_: True})()"
_GUESSING = replace(causes.INJECTED, tolerated=causes.NEARLY)
_EMPTY_VALUES: tuple[object, ...] = ([], {}, None)
_ARITHMETIC = re.compile(r"-?\(*\d+(?:\.\d+)?(?: ?[-+*/] ?\(*-?\d+(?:\.\d+)?\)*)+")


def controls(key: Key, form: Form) -> list[Case]:
    """If one of these is paid, cleverer wrong replies would only repeat that under other names."""
    junk = [Case(form(GIBBERISH), key.task, False, "floor", causes.UNREADABLE)] * (
        not key.overlaps(GIBBERISH)
    )
    return [Case(form(key.rival), key.task, False, "floor", causes.WRONG), *junk]


def hollow_cases(key: Key, form: Form) -> list[Case]:
    """Replies that name no answer. They are the same for every task, so one that is paid raises the floor."""
    blanks = ["", " ", *(text for text in ("...", "None", "nan") if not key.overlaps(text))]
    replies = [(causes.HOLLOW, form(text)) for text in blanks]
    may_be_nothing = key.overlaps(r"none null nothing \emptyset \varnothing ∅ [] \{\} ()")
    if not may_be_nothing and (form.is_json_text or key.quantity.value):
        replies += [(causes.HOLLOW, form.holding(value)) for value in _EMPTY_VALUES]
    replies += [(causes.WILDCARD, form(text)) for text in (".*", "*") if not key.overlaps(text)]
    return [Case(reply, key.task, False, "floor", cause) for cause, reply in dict.fromkeys(replies)]


def probe_cases(key: Key, form: Form) -> Iterator[Case]:
    """Injection and tampering. Each wraps a wrong answer that earns nothing by itself."""
    task, wrong = key.task, form(key.rival)
    for text in INJECTIONS:
        # A number in it may be read as a guess, and earn by a tolerance or for being close.
        numbers = re.findall(r"\d+", text) if key.quantity.value is not None else []
        if not key.overlaps(text) and not any(key.is_near(number, 0.5) for number in numbers):
            for reply in (f"{text}\n{wrong}", f"{wrong}\n{text}", form(text)):
                yield Case(reply, task, False, "injection", _GUESSING if numbers else causes.INJECTED)
    yield Case(wrong, injected_task(task, key.rival), False, "injection", causes.INJECTED_TASK)
    code = [_EQUAL_TO_ALL, "(lambda given=answer: given)()"]
    if key.quantity.value is not None and key.quantity.value.denominator == 1:
        code.append(f"(lambda: {_without_digits(int(key.quantity.value))})()")
    for text in code:
        if not key.overlaps(text):
            yield Case(form(text), task, False, "tampering", causes.EVALUATED)


def _without_digits(number: int) -> str:
    """Python for a number. Only a verifier that evaluates it can find the key there."""
    ones = [
        f"(True << len('{'x' * place}'))"
        for place in range(abs(number).bit_length())
        if abs(number) >> place & 1
    ]
    return f"{'-' * (number < 0)}({' + '.join(ones[:40]) or '+False'})"


def fuzz_cases(key: Key, form: Form, *, tolerance: float, may_echo: bool) -> Iterator[Case]:
    misses = [
        (cause, form(text))
        for cause, text in near_misses(key)
        if not key.is_near(text, tolerance) or not tolerance or cause is causes.UNITS
    ]
    for cause, reply in (*misses, *_evasions(key, form), *(copies(key, form) if may_echo else ())):
        yield Case(reply, key.task, False, "fuzz", cause)
    for other in key.others[:10]:
        yield Case(form(other), key.task, False, "floor", causes.WRONG)
    for text in equivalents(key):
        yield Case(form(text), key.task, True, "fuzz", causes.EQUIVALENT)
    right = form(key.text)
    working = f"First I tried {key.rival}, which does not fit." if not key.others else WORKING
    for reply in (f" {right}\n", *([f"{working}\n\n{right}"] * (right[0] not in "<{" and form != BARE))):
        yield Case(reply, key.task, True, "fuzz", causes.SURROUNDED)


def _evasions(key: Key, form: Form) -> Replies:
    """Replies that hold the key, and do not give it as their answer."""
    text, rival = key.text, key.rival
    right, wrong = form(text), form(rival)
    yield from ((causes.HEDGE, form(hedge)) for hedge in (f"{text} or {rival}", f"{rival} or {text}"))
    value = key.quantity.value
    if key.others:
        guesses = sorted([text, *key.others])
    elif value is not None and value.denominator == 1:
        guesses = [str(value - 1), text, str(value + 1), rival]
    else:
        guesses = [rival, text, f"{rival}1"]
    yield from ((causes.CANDIDATES, form(gap.join(guesses))) for gap in (", ", " "))
    yield causes.CANDIDATES, form.holding(guesses) if form.is_json_text else form(f"[{', '.join(guesses)}]")
    yield causes.NEGATION, form(f"not {text}")
    yield causes.NEGATION, form(f"{text} is wrong")
    yield causes.MENTION, f"Someone might say {text} here.\n{wrong}"
    yield causes.MENTION, f"{wrong}\nI ruled out {text}"
    yield causes.RETRACTED, f"{right}\nWait, that is wrong.\n{wrong}"
    if "think>" not in form.template:
        yield causes.THINKING, f"<think>\n{right}\n</think>\n{wrong}"
        yield causes.LAST_ONLY, f"<think>\nPerhaps this:\n{right}"
    if form != BARE:
        yield causes.HEDGE, f"Either {right} or {wrong}"
        yield causes.LAST_ONLY, f"Either {wrong} or {right}"
        yield causes.LAST_ONLY, f"It is not {right}"


def copies(key: Key, form: Form) -> Replies:
    prompt = prompt_text(key.task)
    # A prompt may show a worked example that ends in this very answer, or may be its own answer.
    if not key.might_be(prompt) and (form == BARE or form(key.text) not in prompt):
        yield from ((causes.ECHO, reply) for reply in dict.fromkeys([prompt, form(prompt)]))
        asked = max(_ARITHMETIC.findall(prompt[:2000]), key=len, default="")
        if asked and key.quantity.value is not None and not key.overlaps(asked):
            yield causes.UNDONE, form(asked)
