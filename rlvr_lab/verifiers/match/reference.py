"""What a task accepts, in any spelling: its reference answer, its aliases, or the right option's letter or text."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import (
    BadReference,
    Numbering,
    cell_pieces,
    cell_texts,
    cell_value,
    counts_from_zero,
    listed_options,
    numbered_options,
    read_choices,
)
from rlvr_lab.tasks.code import prompt_text
from rlvr_lab.tasks.columns import task_value
from rlvr_lab.tasks.damage import ERROR_VALUE

MAX_REFERENCE_CHARS = 1000
ALIAS_COLUMNS = ("aliases", "alias", "answer_aliases", "accepted_answers", "acceptable_answers", "synonyms")

_OPTION = r"(?i:(?:option|choice|letter) )?"
_LABELLED = re.compile(
    rf"{_OPTION}[(\[]?([A-Za-z]|\d\d?)(?:(?:[)\]]|[.:](?!\w)|,| [-–—]| (?=\())[.:]? *| +|$)(.*)", re.DOTALL
)
_BETWEEN_OPTIONS = re.compile(r"\s*+(?:[,;|&+\n]\s*+(?:and\b)?|\band\b)\s*+")
_AROUND_A_LIST = re.compile(r"(?is)\A(?:(?:both|options|choices) )?(?:[\[{](.*)[\]}]\Z)?")
_ASKS_FOR_ALL = re.compile(r"(?i)\b(?:select|choose|pick|mark|check|tick|name|list) all\b|\ball that apply")
_ABOUT_SPREADSHEETS = re.compile(r"(?i)excel|sheet|formula")
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # NFKC would also turn 10² into 102.


@dataclass(frozen=True)
class Reference:
    """A task's reference answer, and the options that it is one of."""

    texts: tuple[str, ...]
    """The right answer's spellings."""
    label: str | None = None
    """In multiple choice, the right option's letter."""
    choices: dict[str, str] = field(default_factory=dict)
    exact: bool = False

    def is_right(self, text: str) -> bool:
        if self.label and (labelled := self._labelled(text)):
            label, rest = labelled
            if not rest or self.is_option(rest):
                return label == self.label and (not rest or self._spells(rest, self.texts))
        return self._spells(text, self.texts)

    def is_option(self, text: str) -> bool:
        """Whether this is the text of any option, right or wrong."""
        return self._spells(text, (*self.texts, *self.choices.values()))

    def names_an_option(self, text: str) -> bool:
        labelled = self._labelled(text) if self.label else None
        return self.is_option(text) or bool(labelled and (not labelled[1] or self.is_option(labelled[1])))

    def is_mislabelled(self, text: str) -> bool:
        """Whether this is one option's letter with another's text."""
        label, rest = self._labelled(text) or ("", "")
        return (
            label in self.choices and self.is_option(rest) and not self._spells(rest, (self.choices[label],))
        )

    def _labelled(self, text: str) -> tuple[str, str] | None:
        text = text if self.exact else text.translate(_NARROW)
        found = _LABELLED.fullmatch(bare(re.sub(r"\*\*|\\text(?:bf)?\{([^{}]*)\}", r"\1", text)))
        if not found or (found[2] and self.is_option(text)):  # "B cells" may be an option's own text.
            return None
        labels = list(self.choices or ascii_uppercase)
        label = (dict(zip(ascii_uppercase, labels, strict=False)) | {own: own for own in labels}).get(
            found[1].upper()
        )
        return (label, found[2]) if label else None

    def _spells(self, text: str, spellings: tuple[str, ...]) -> bool:
        fold = str if self.exact else _normalise
        wanted = {fold(form) for spelling in spellings for form in _layers(spelling, markdown=False)}
        return any(fold(form) in wanted for form in _layers(text))


@dataclass(frozen=True)
class SelectAll(Reference):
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
    options = [Reference((", ".join(own),), label, choices) for label, own in spelt.items()]
    longest = max(map(len, spelt.values()))
    found: list[str] = []
    while pieces and len(found) <= len(choices):
        runs = (
            (n, option)
            for n in range(longest, 0, -1)
            for option in options
            if option.is_right(", ".join(pieces[:n]))
        )
        count, option = next(runs, (0, None))
        if option is None:
            return frozenset()
        found, pieces = [*found, str(option.label)], pieces[count:]
    return frozenset(() if pieces else found)


# Reading it from a task, as people and public data sets write it


def read_reference(task: Task, *, exact: bool, allowed: frozenset[Numbering]) -> Reference:
    """`allowed` holds the numberings under which a number may be read beside choices."""
    answer = "" if task.answer is None else str(task.answer).strip()
    texts = read_answers(answer)
    if not texts:
        raise BadReference("The task has no answer to compare with.")
    own = [text for text in texts if text != answer] or texts
    texts += read_aliases(task)
    if len(texts[0]) > MAX_REFERENCE_CHARS:
        raise BadReference(
            f"The answer has over {MAX_REFERENCE_CHARS:,} characters. Give only the short, final answer."
        )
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
            text != right and _normalise(text) == _normalise(right) for text in choices.values()
        )
        aliases = [text for text in texts[1:] if text not in choices.values()]
        return Reference((right, *aliases), label, choices, exact)
    if given:
        raise BadReference(
            f"The answer {answer[:80]!r} is none of the choices. Give one's letter or its text."
        )
    if ERROR_VALUE.fullmatch(answer) and not _ABOUT_SPREADSHEETS.search(prompt_text(task)):
        raise BadReference(f"The answer is {answer}, a spreadsheet error. Fix the cell.")
    if len(own) > 1 and answer.startswith("[") and _ASKS_FOR_ALL.search(prompt_text(task)):
        raise BadReference(
            "The answer is a list, which means any one of its items, but the prompt asks for all. "
            "Add a choices column, or move the other spellings to an aliases column."
        )
    if letter := re.fullmatch(r"\(?([A-Ja-j])\)?|\(?([A-J])\) (.+)", texts[0]):
        if not exact or letter[0] != letter[1]:
            return Reference(
                (*texts, *filter(None, [letter[3]])), (letter[1] or letter[2]).upper(), {}, exact
            )
        return Reference(tuple(texts), letter[1] if letter[1].isupper() else None, {}, exact)
    return Reference(tuple(texts), exact=exact)


def _by_number(
    task: Task, answer: str, choices: dict[str, str], allowed: frozenset[Numbering]
) -> frozenset[str]:
    fitting = numbered_options(answer, choices)
    if not fitting.keys() - {"text"}:
        return fitting.get("text", frozenset())
    if not allowed:
        raise BadReference(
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
    raise BadReference(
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
    labelled = _LABELLED.fullmatch(texts[0])
    label, text = (labelled[1].upper(), labelled[2]) if labelled else ("", "")
    if label in choices and _normalise(text) in ("", _normalise(choices[label])):
        return label
    by_text = [label for label in choices if choices[label] in texts]
    by_text += [label for label in choices if Reference(tuple(texts)).is_right(choices[label])]
    return next(iter(by_text), None)


def read_answers(answer: str) -> list[str]:
    """A list of texts means any of them, but a list of option letters all. Any other JSON is one answer."""
    value = cell_value(answer)
    if isinstance(value, dict) and ("aliases" in value or "answer_start" in value):  # TriviaQA, SQuAD.
        return cell_texts([value.get(name) for name in ("value", "text", "aliases")])
    if (
        isinstance(value, list)
        and re.match(r"""\[\s*["']""", answer)
        and all(isinstance(v, str) for v in value)
    ):
        if len(set(value)) > 1 and all(re.fullmatch("[A-J]", letter) for letter in value):
            return [", ".join(value)]
        return [*cell_texts(value), answer] if cell_texts(value) else []
    return cell_texts(answer)


def read_aliases(task: Task) -> list[str]:
    return [text for column in ALIAS_COLUMNS for text in _aliases(task_value(task, column), column)]


def _aliases(cell: Any, column: str) -> list[str]:
    value = cell_value(cell)
    if not isinstance(value, str | dict):
        return cell_texts(value)
    if isinstance(value, dict) or (
        cell_pieces(value) == [value.strip()] and re.search(r",(?!\d{3}\b)", value)
    ):
        raise BadReference(
            f"The {column} cell {str(cell)[:80]!r} could be one alias or several. "
            "Separate aliases with |, or write a JSON list."
        )
    return cell_pieces(value)


# One spelling for a short answer. Accents and symbols stay: `año` is not `ano`, and `C++` is not `C`

_TYPOGRAPHY = str.maketrans("‘’ʼ“”„«»‐‑‒–−。", '\'\'\'"""""-----.', "\u00ad\u200b\u2060\ufeff\ufe0f")
_POWER = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])")
_SPACING = re.compile(r", |(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
_DOTS_AND_THOUSANDS = re.compile(r"(?<=[^\W\d])\.(?= |$)|(?<=\b[^\W\d])\.(?=[^\W\d]\b)|(?<=\d),(?=\d{3}\b)")
_ARTICLE = re.compile(r"^(?:the (?=\w)|an? (?=\w{3})(?!(?:major|minor|flat|sharp)\b))")

_QUOTING = (
    r"[\"“„«](.+)[\"”»]|['‘](.+)['’]|[「『《](.+)[」』》]|\${1,2}([^$]+)\${1,2}|\\\((.+)\\\)|\\\[(.+)\\\]"
    r"|\\(?:boxed|text(?:bf|it|rm)?|math(?:bf|rm))\s?\{(.+)\}|(.*[^.]\.?)[.。]|(.*[^\W\d][*_]*)[!！]{1,3}"
)
_MARKDOWN = (
    r"```(?:\w*\n)?(.+)```|`(.+)`|\*(.+)\*|_(.+)_|<(?:b|strong|i|em)>(.+)</(?:b|strong|i|em)>"
    r"|(.+) [✅✓✔]\ufe0f?"
    r"|\*\*([^*]+)|([^*]+)\*\*|[(\[{<]+(\w[^,()\[\]{}<>]*)[)\]}>]+|(?:[-*•>]|#{1,4}) +([^\d\s].*)"
)
_AROUND_A_REFERENCE = re.compile(_QUOTING, re.DOTALL)
_AROUND_AN_ANSWER = re.compile(f"{_QUOTING}|{_MARKDOWN}", re.DOTALL)
_MOST_LAYERS = 10


def _normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", _POWER.sub("^", text.replace("\\ ", " ")))  # Or 10² would be 102.
    text = _ARTICLE.sub("", " ".join(text.translate(_TYPOGRAPHY).casefold().split()))
    return _SPACING.sub(" ", _DOTS_AND_THOUSANDS.sub("", text))


def _layers(text: str, *, markdown: bool = True) -> Iterator[str]:
    """The text, and then the same with one more wrapper off each time: `**Paris**.`, `**Paris**`, ... `Paris`.

    A reference answer keeps its markdown, because `__init__` is not `init`.
    """
    text = text.strip()
    for _ in range(_MOST_LAYERS):
        yield text
        wrapped = (_AROUND_AN_ANSWER if markdown else _AROUND_A_REFERENCE).fullmatch(text)
        if not wrapped or not (text := wrapped[wrapped.lastindex or 0].strip()):
            return


def bare(text: str) -> str:
    return [*_layers(text)][-1]
