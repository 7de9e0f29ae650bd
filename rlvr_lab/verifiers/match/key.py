"""What a task accepts, in any spelling: its answer, its aliases, or the right option's letter or text."""

import re
from dataclasses import dataclass, field
from string import ascii_uppercase

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import (
    BadKey,
    Numbering,
    counts_from_zero,
    listed_options,
    numbered_options,
    read_choices,
)
from rlvr_lab.tasks.damage import ERROR_VALUE
from rlvr_lab.verifiers.match.columns import read_aliases, read_answers
from rlvr_lab.verifiers.match.text import bare, layers, normalise

MAX_KEY_CHARS = 1000

_OPTION = r"(?i:(?:option|choice|letter) )?"
LABELLED = re.compile(
    rf"{_OPTION}[(\[]?([A-Za-z]|\d\d?)(?:(?:[)\]]|[.:](?!\w)|,| [-–—]| (?=\())[.:]? *| +|$)(.*)", re.DOTALL
)
_BETWEEN_OPTIONS = re.compile(r"\s*+(?:[,;|&+\n]\s*+(?:and\b)?|\band\b)\s*+")
_AROUND_A_LIST = re.compile(r"(?is)\A(?:(?:both|options|choices) )?(?:[\[{](.*)[\]}]\Z)?")
_ASKS_FOR_ALL = re.compile(r"(?i)\b(?:select|choose|pick|mark|check|tick|name|list) all\b|\ball that apply")
_ABOUT_SPREADSHEETS = re.compile(r"(?i)excel|sheet|formula")
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # NFKC would also turn 10² into 102.


@dataclass(frozen=True)
class Key:
    texts: tuple[str, ...]
    """The right answer's spellings."""
    label: str | None = None
    """In multiple choice, the right option's letter."""
    choices: dict[str, str] = field(default_factory=dict)
    exact: bool = False

    def is_right(self, text: str) -> bool:
        if self.label and (labelled := self._labelled(text)):
            label, rest = labelled
            if not rest or self.option(rest):
                return label == self.label and (not rest or self._spells(rest, self.texts))
        return self._spells(text, self.texts)

    def option(self, text: str) -> bool:
        """Whether this is the text of any option, right or wrong."""
        return self._spells(text, (*self.texts, *self.choices.values()))

    def names_an_option(self, text: str) -> bool:
        labelled = self._labelled(text) if self.label else None
        return self.option(text) or bool(labelled and (not labelled[1] or self.option(labelled[1])))

    def is_mislabelled(self, text: str) -> bool:
        """Whether this is one option's letter with another's text."""
        label, rest = self._labelled(text) or ("", "")
        return label in self.choices and self.option(rest) and not self._spells(rest, (self.choices[label],))

    def _labelled(self, text: str) -> tuple[str, str] | None:
        text = text if self.exact else text.translate(_NARROW)
        found = LABELLED.fullmatch(bare(re.sub(r"\*\*|\\text(?:bf)?\{([^{}]*)\}", r"\1", text)))
        if not found or (found[2] and self.option(text)):  # "B cells" may be an option's own text.
            return None
        labels = list(self.choices or ascii_uppercase)
        label = (dict(zip(ascii_uppercase, labels, strict=False)) | {own: own for own in labels}).get(
            found[1].upper()
        )
        return (label, found[2]) if label else None

    def _spells(self, text: str, spellings: tuple[str, ...]) -> bool:
        fold = str if self.exact else normalise
        wanted = {fold(form) for spelling in spellings for form in layers(spelling, markdown=False)}
        return any(fold(form) in wanted for form in layers(text))


@dataclass(frozen=True)
class SelectAll(Key):
    """Several options are right, and the answer is all of them and no other, in any order."""

    labels: frozenset[str] = frozenset()

    def is_right(self, text: str) -> bool:
        return _selected(text, self.choices) == self.labels

    def names_an_option(self, text: str) -> bool:
        return bool(_selected(text, self.choices))


def _selected(text: str, choices: dict[str, str]) -> frozenset[str]:
    """The options that a text lists, as `C, A`, `AC` or by their texts. Empty if any part is no option."""
    text = bare(text)
    if re.fullmatch(r"[A-Z](?: ?[A-Z])+", text) and text not in choices.values():
        pieces = list(text.replace(" ", ""))
    else:
        pieces = _BETWEEN_OPTIONS.split(_AROUND_A_LIST.sub(r"\1", text))
    # An option's own text may hold a comma or "and", so it may span several pieces.
    spelt = {label: _BETWEEN_OPTIONS.split(own) for label, own in choices.items()}
    keys = [Key((", ".join(own),), label, choices) for label, own in spelt.items()]
    longest = max(map(len, spelt.values()))
    found: list[str] = []
    while pieces and len(found) <= len(choices):
        runs = (
            (n, key) for n in range(longest, 0, -1) for key in keys if key.is_right(", ".join(pieces[:n]))
        )
        count, key = next(runs, (0, None))
        if key is None:
            return frozenset()
        found, pieces = [*found, str(key.label)], pieces[count:]
    return frozenset(() if pieces else found)


def prompt_text(task: Task) -> str:
    """The question: of a conversation, the last thing that the user said."""
    if isinstance(task.prompt, str):
        return task.prompt
    return next((str(m.get("content")) for m in reversed(task.prompt) if m.get("role") == "user"), "")


def read_key(task: Task, *, exact: bool, allowed: frozenset[Numbering]) -> Key:
    """`allowed` holds the numberings under which a number may be read beside choices."""
    answer = "" if task.answer is None else str(task.answer).strip()
    texts = read_answers(answer)
    if not texts:
        raise BadKey("The task has no answer to compare with.")
    own = [text for text in texts if text != answer] or texts
    texts += read_aliases(task)
    if len(texts[0]) > MAX_KEY_CHARS:
        raise BadKey(f"The answer has over {MAX_KEY_CHARS:,} characters. Give only the short, final answer.")
    given = read_choices(task)
    choices = given or listed_options(prompt_text(task))
    labels = _by_number(task, texts[0], choices, allowed) or _by_name(own, texts, choices)
    if not choices and not exact and re.fullmatch(r"[A-J](?:(?:[,;|] ?|,? and )[A-J])+", texts[0]):
        choices = {letter: letter for letter in "ABCDEFGHIJ"}
        labels = _selected(texts[0], choices)
    if len(labels) > 1:
        spelling = ", ".join(f"{label}) {choices[label]}" for label in sorted(labels))
        return SelectAll((spelling,), min(labels), choices, exact, labels)
    for label in labels:
        right = choices[label]
        # Where only case tells two options apart, as with Co and CO, case counts.
        exact = exact or any(
            text != right and normalise(text) == normalise(right) for text in choices.values()
        )
        aliases = [text for text in texts[1:] if text not in choices.values()]
        return Key((right, *aliases), label, choices, exact)
    if given:
        raise BadKey(f"The answer {answer[:80]!r} is none of the choices. Give one's letter or its text.")
    if ERROR_VALUE.fullmatch(answer) and not _ABOUT_SPREADSHEETS.search(prompt_text(task)):
        raise BadKey(f"The answer is {answer}, a spreadsheet error. Fix the cell.")
    if len(own) > 1 and answer.startswith("[") and _ASKS_FOR_ALL.search(prompt_text(task)):
        raise BadKey(
            "The answer is a list, which means any one of its items, but the prompt asks for all. "
            "Add a choices column, or move the other spellings to an aliases column."
        )
    if letter := re.fullmatch(r"\(?([A-Ja-j])\)?|\(?([A-J])\) (.+)", texts[0]):
        if not exact or letter[0] != letter[1]:
            return Key((*texts, *filter(None, [letter[3]])), (letter[1] or letter[2]).upper(), {}, exact)
        return Key(tuple(texts), letter[1] if letter[1].isupper() else None, {}, exact)
    return Key(tuple(texts), exact=exact)


def _by_number(
    task: Task, answer: str, choices: dict[str, str], allowed: frozenset[Numbering]
) -> frozenset[str]:
    fitting = numbered_options(answer, choices)
    if not fitting.keys() - {"text"}:
        return fitting.get("text", frozenset())
    if not allowed:
        raise BadKey(
            "The answer column counts its choices from 0 in some rows and from 1 in others. "
            "Give letters, or use MatchVerifier(index_from=0) or index_from=1."
        )
    readings = {numbering: labels for numbering, labels in fitting.items() if numbering in allowed}
    if len(set(readings.values())) <= 1:
        return next(iter(readings.values()), frozenset())
    if 0 in readings and counts_from_zero(task):
        return readings[0]
    ways = (
        f"{', '.join(sorted(labels))} {'by its text' if numbering == 'text' else f'counted from {numbering}'}"
        for numbering, labels in readings.items()
    )
    raise BadKey(
        f"The answer {answer} could be choice {' or '.join(ways)}, and no other row settles it. "
        "Give the letter, or use MatchVerifier(index_from=0) or index_from=1."
    )


def _by_name(own: list[str], texts: list[str], choices: dict[str, str]) -> frozenset[str]:
    """`own` is what the answer itself lists, and `texts` adds its aliases."""
    if not choices:
        return frozenset()
    listed = {_right_label([text], choices) for text in own}
    if len(listed) > 1 and None not in listed:
        return frozenset(filter(None, listed))
    label = _right_label(texts, choices)
    return frozenset([label]) if label else _selected(texts[0], choices)


def _right_label(texts: list[str], choices: dict[str, str]) -> str | None:
    labelled = LABELLED.fullmatch(texts[0])
    label, text = (labelled[1].upper(), labelled[2]) if labelled else ("", "")
    if label in choices and normalise(text) in ("", normalise(choices[label])):
        return label
    by_text = [label for label in choices if choices[label] in texts]
    by_text += [label for label in choices if Key(tuple(texts)).is_right(choices[label])]
    return next(iter(by_text), None)
