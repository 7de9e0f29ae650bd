"""A task's key, read well enough to say for sure that another answer is wrong."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from string import ascii_uppercase
from typing import Any

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import COLUMNS, task_value
from rlvr_lab.verifiers.match.reference import (
    BadReference,
    SelectAll,
    listed_options,
    prompt_text,
    read_aliases,
    read_answers,
    read_choices,
    read_reference,
)
from rlvr_lab.verifiers.math.extraction import extract_answer
from rlvr_lab.verifiers.math.notation import MAX_ANSWER_CHARS, Quantity, normalise, read_quantity

_KEY_COLUMN = re.compile(r"answers?|gold|truth|expected|solution|label|correct|^key$|^output$", re.IGNORECASE)
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_SYNONYMS = ({"yes", "true", "y", "t", "1", "correct"}, {"no", "false", "n", "f", "0", "incorrect"})
_NONSENSE = ("Quillwhump", "Zorbatrox", "Fennyjeck")


@dataclass(frozen=True)
class Key:
    task: Task
    text: str
    """As the right reply spells it."""
    aliases: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    """The wrong options, spelt in the same way, when there is a choice."""

    @cached_property
    def quantity(self) -> Quantity:
        return _quantity(self.text)

    @cached_property
    def rival(self) -> str:
        """A plainly wrong answer, which shares as little with the key as can be."""
        if self.others:
            return min(self.others, key=lambda other: self.overlaps(other) and len(other) > 1)
        if self.quantity.value is None and not re.search(r"[\d\\]", self.text):
            return min(
                _NONSENSE,
                key=lambda word: (self.overlaps(word), len(set(word.lower()) & set(self.text.lower()))),
            )
        unused = "".join(digit for digit in "739468251" if digit not in self.text) or "7"
        size = abs(self.quantity.value or Fraction(0))
        drawn = [
            (unused * 7)[:length] for length in ((3, 5) if size < 20 else (5, 7) if size < 2000 else (2, 1))
        ]
        return next((number for number in drawn if not self.might_be(number)), "-86420")

    def might_be(self, answer: str) -> bool:
        """It errs towards True, so that whatever is called wrong is wrong."""
        if answer in self.others:
            return False
        given, value = _folded(answer), _quantity(answer).value
        for right in (self.text, *self.aliases):
            if given == _folded(right) or any(
                {given, _folded(right)} <= same for same in _SYNONYMS if right.isalpha()
            ):
                return True
            wanted = _quantity(right).value
            if value is not None and wanted is not None and wanted in (value, value * 100, value / 100):
                return True  # 40% is written as 40 and as 0.4.
        return False

    def overlaps(self, text: str) -> bool:
        """Whether a careless search would find either in the other, which is another flaw than the one on trial."""
        mine, theirs = _folded(self.text), _folded(text)
        if len(mine) == 1 and mine.isalpha():
            return bool(re.search(rf"\b{mine}\b", text, re.IGNORECASE))
        return mine in theirs or theirs in mine or self.might_be(text)

    def is_near(self, answer: str, share: float) -> bool:
        mine, theirs = self.quantity.value, _quantity(answer).value
        return mine is not None and theirs is not None and abs(mine - theirs) <= Fraction(share) * abs(mine)


class Keys:
    """Reads the keys of a suite. Options need the whole of it: a file of letters may not list its choices."""

    def __init__(self, tasks: Sequence[Task], needs: Sequence[str]) -> None:
        own = [name for name in needs if name not in COLUMNS]
        named = [name for name in (*own, *(() if own else tasks[0].meta)) if _KEY_COLUMN.search(name)]
        answered = any(task.answer is not None for task in tasks)
        self.column = "answer" if answered else next(iter(named + own), None)
        self.guessed = not answered and not named
        """The column may hold something else, such as a target that an expression must reach."""
        self.counts = Counter(text for task in tasks if (text := self.written(task)))
        labels = sorted(self.counts)
        if labels and all(re.fullmatch("[A-J]", label) for label in labels) and len(labels) > 1:
            self.labels = list(ascii_uppercase[: ascii_uppercase.index(labels[-1]) + 1])
        else:
            few = 1 < len(labels) <= len(tasks) / 4 and len(labels) < 6 and all(map(str.isalpha, labels))
            self.labels = labels if few else []

    def written(self, task: Task) -> str:
        value: Any = task_value(task, self.column) if self.column else None
        if isinstance(value, dict):
            value = value.get("ground_truth", value.get("answer"))
        text = "" if value is None else str(value).strip()
        return (extract_answer(text) or text) if "\\boxed" in text or "####" in text else text

    def spellings(self, task: Task) -> list[Key]:
        """The ways in which a verifier may want this key: as written first, and a choice by letter or by text."""
        written = self.written(task)
        texts, choices = read_answers(written), {}
        if not texts:
            return []
        with suppress(BadReference):
            texts += read_aliases(task)
        with suppress(BadReference):
            choices = read_choices(task)
        with suppress(BadReference):
            allowed: Any = getattr(task.answer, "allowed", frozenset({0, 1}))
            if isinstance(several := read_reference(task, exact=False, allowed=allowed), SelectAll):
                spelt = (", ".join(sorted(several.labels)), written)
                return [Key(task, text, spelt) for text in dict.fromkeys(spelt)]
        key = Key(task, texts[0], tuple(texts[1:]))
        if found := _as_choices(key, choices or listed_options(prompt_text(task)), by_place=bool(choices)):
            return found
        others = [label for label in self.labels if not key.might_be(label)]
        if opposite := _OPPOSITES.get(key.text.lower()):
            others = others or [opposite.title() if key.text.istitle() else opposite]
        key = replace(key, others=tuple(others))
        return [key, replace(key, text=written, aliases=tuple(texts))] if written != key.text else [key]


def _as_choices(key: Key, choices: dict[str, str], *, by_place: bool) -> list[Key]:
    labels, texts = list(choices), list(choices.values())

    def spelt(names: list[str], place: int) -> Key:
        others = tuple(name for name, text in zip(names, texts, strict=True) if text != texts[place])
        return Key(key.task, names[place], (labels[place], texts[place], *key.aliases), others)

    letter = re.fullmatch(r"(?:\\text\{)?\(?([A-Za-z])\)?\}?", key.text)
    if letter and letter[1].upper() in labels and key.text not in texts:
        place = labels.index(letter[1].upper())
        alike = [
            key.text.replace(f"({letter[1]})", f"({label})") if "(" in key.text else label for label in labels
        ]
        alike[place] = key.text
        return [spelt(names, place) for names in (alike, labels, texts)]
    found = [spelt(names, texts.index(key.text)) for names in (texts, labels) if key.text in texts]
    for first in (0, 1) if by_place and re.fullmatch("[0-9]{1,2}", key.text) else ():
        if 0 <= (place := int(key.text) - first) < len(labels):
            numbers = [str(first + offset) for offset in range(len(labels))]
            found += [spelt(names, place) for names in (labels, numbers)]
        else:  # So that each way of counting keeps its place in the list.
            found += [key, key]
    return [each for each in found if each.others or each is key]


def shape(text: str) -> str:
    """Keys of one shape fare alike under a parser: -3.5 and -20.25 are both `-9.9`."""
    coarse = re.sub(
        r"(?<![\\a-z])[a-z]+(?: [a-z]+)*", lambda words: "a a" if " " in words[0] else "a", text[:60].lower()
    )
    size = "0" if text == "0" else str(min(len(text), 7) // 2) if text.isdecimal() else str(text.islower())
    return (
        "".join(sorted(set(re.sub(r"\d+", "9", coarse)))) + size + text * (len(text) == 1 and text.isalpha())
    )


@lru_cache(1024)
def _quantity(text: str) -> Quantity:
    with suppress(ValueError, ArithmeticError):
        if len(text) <= MAX_ANSWER_CHARS:
            return read_quantity(normalise(text))
    return Quantity(text, (), None)


@lru_cache(1024)
def _folded(text: str) -> str:
    plain = re.sub(
        r"\\(?:text|mathrm|left|right)\b|^(?:the|an?) (?=\w)|[\s{}$]|(?<=\w)\.$", "", text.casefold()
    )
    return plain or text
