"""Is this answer the gold (the reference answer), and is it in the form that the question asks for?

Lists, tuples, numbers and words are settled here, and expressions in `algebra`. The gold always comes first:
its shape says how the answer is read, and how far it must be worked out.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from rlvr_lab.verifiers.math.notation import (
    MAX_ANSWER_CHARS,
    QUALIFIER,
    Quantity,
    closing,
    is_undone_division,
    normalise,
    read_quantity,
    same_unit,
    squeeze,
)

MAX_NESTING = 20

_LITERAL = re.compile(r"\(?(?=[A-Z.]*+\d)[\dA-Z.]++\)? ?_ ?\{? ?\(?\d+\)? ?\}?|\d+(?: ?: ?\d+)+|[-+]?\\infty")
_LONG_WORD = re.compile(r"(?<![A-Za-z\\{])[A-Za-z]{4,}|[^\W\d_A-Za-zα-ωΑ-Ω]")
_SUM_OF_NAMES = re.compile(r"\|?[A-Za-z]{1,2}(?: ?[-+/] ?[A-Za-z]{1,2})*\|?")  # As in `a + b = 7`.
_SPOKEN_MIXED_NUMBER = re.compile(r"(-?\d+) and ((?:\d+/\d+|\\frac\{\d+\}\{\d+\})(?: [a-z]{3,})?)")
_CHOICE = re.compile(r"\(? ?([A-Za-z]) ?\)?|(?:[Oo]ption|[Cc]hoice) \(?([A-Z])\)?|\(?([A-Z])\) [-\d./]+")


@dataclass(frozen=True)
class Comparison:
    """Compares normalised answers. The two functions are the only steps that need computer algebra."""

    same_expression: Callable[[str, str], bool]
    same_relation: Callable[[str, str], bool]
    tolerance: float = 0.0

    def same(self, gold: str, answer: str) -> bool:
        if squeeze(gold) == squeeze(answer):
            return True
        golds, answers = _members(gold), _members(answer)
        if len(golds) > 1 and len(answers) != len(golds):
            answers = list_members(answer, thousands=False)
        if len(golds) == 1 and len(answers) > 1:
            if mixed := _SPOKEN_MIXED_NUMBER.fullmatch(answer):
                return self.same(gold, f"{mixed[1]} {mixed[2]}")
            return self._one_thing_in_parts(golds[0], answers)
        names = {_named_value(member)[0] for member in golds} - {None}
        if len(names) > 1 and "=" not in answer:  # For `x = 1, y = 2`, only the order says which is which.
            return self._in_order(golds, (_bracketed(answer) or ("", answers))[1])
        return self._in_any_order(golds, answers)

    def _one_thing_in_parts(self, gold: str, answers: list[str]) -> bool:
        """`x = 2, y = 5` for a point, or `0.5 or 1/2` for a half. Anything else is a hedge."""
        names, values = zip(*map(_named_value, answers), strict=True)
        point = _bracketed(_named_value(gold)[1])
        if point and point[0] == "()" and None not in names and len(set(names)) == len(names):
            return self._in_order(point[1], [value for _, value in sorted(zip(names, values, strict=True))])
        return len(set(answers)) > 1 and all(self._same_member(gold, answer) for answer in answers)

    def _in_order(self, golds: list[str], answers: list[str]) -> bool:
        return len(golds) == len(answers) and all(map(self.same, golds, answers))

    def _in_any_order(self, golds: list[str], answers: list[str]) -> bool:
        if len(golds) != len(answers):
            return False
        left = list(answers)
        for gold in golds:
            likeliest_first = sorted(left, key=lambda answer: squeeze(answer) != squeeze(gold))
            match = next((answer for answer in likeliest_first if self._same_member(gold, answer)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def _same_member(self, gold: str, answer: str) -> bool:
        if squeeze(gold) == squeeze(answer):
            return True
        gold_name, gold_value = _named_value(gold)
        name, value = _named_value(answer)
        if {gold_name, name} == {"y", "f(x)"}:
            name = gold_name
        if relation(gold_value)[1]:
            return bool(relation(answer)[1]) and self.same_relation(gold, answer)
        if relation(value)[1] or (gold_name and name and gold_name != name):
            sides, signs = relation(answer)
            if gold_name and signs == ["="] and "=" in gold and _has_variable(gold_value):
                return self.same_relation(gold, answer)  # The same line or curve, arranged another way.
            asked_for = not gold_name and signs == ["="] and _SUM_OF_NAMES.fullmatch(sides[0])
            return bool(asked_for) and not _has_variable(gold) and self.same(gold, sides[1])
        if (gold_value, value) != (gold, answer):
            return self.same(gold_value, value)
        golds, answers = _union_parts(gold), _union_parts(answer)
        if len(golds) > 1 or len(answers) > 1:
            return self._in_any_order(golds, answers)
        if _is_set(gold) or _is_set(answer):
            return _is_set(gold) and _is_set(answer) and self.same(gold, answer)
        wanted, given = _bracketed(gold), _bracketed(answer)
        if wanted and given:
            column_as_tuple = wanted[0] == str([1] * len(wanted[1])) and given[0] == "()"
            return (wanted[0] == given[0] or column_as_tuple) and self._in_order(wanted[1], given[1])
        return not wanted and not given and self._same_quantity(read_quantity(gold), read_quantity(answer))

    def _same_quantity(self, gold: Quantity, answer: Quantity) -> bool:
        if not same_unit(gold.unit, answer.unit):
            return False
        if gold.value is not None:
            if answer.value is None or (
                is_undone_division(answer.body) and not is_undone_division(gold.body)
            ):
                return False
            return any(self._close(*pair) for pair in _readings(gold, answer))
        if _is_percent(answer) and not _is_percent(gold):
            return False
        if ":" in gold.body and gold.unit and not answer.unit:
            return False  # 4:30 is two times of day.
        if squeeze(gold.body) == squeeze(answer.body):
            return True
        choices = [_CHOICE.fullmatch(quantity.body) for quantity in (gold, answer)]
        if choices[0] and choices[1]:
            first, second = (choice[choice.lastindex or 0] for choice in choices if choice)
            return first == second or ("(" in gold.body and first.lower() == second.lower())
        if _is_literal(gold.body) or _is_literal(answer.body) or _both_words(gold.body, answer.body):
            return _spelling(gold.body) == _spelling(answer.body)
        return self.same_expression(_as_expression(gold), _as_expression(answer))

    def _close(self, gold: Fraction, answer: Fraction) -> bool:
        return gold == answer or abs(gold - answer) <= Fraction(str(self.tolerance)) * abs(gold)


def expressions(gold: str) -> Iterator[str]:
    """The parts of a gold that only algebra can read. Numbers and words have none."""
    for member in _members(gold):
        value = _named_value(member)[1]
        sides, signs = relation(value)
        parts = sides if signs else (_bracketed(value) or ("", _union_parts(value)))[1]
        if parts != [gold]:
            for part in parts:
                yield from expressions(part)
            continue
        quantity = read_quantity(gold)
        if quantity.value is None and not (_is_literal(quantity.body) or _CHOICE.fullmatch(quantity.body)):
            yield from [] if _is_word(quantity.body) else [quantity.body]


def nesting(text: str) -> int | None:
    """How deep the brackets go, or None if they do not balance."""
    depth = deepest = 0
    for bracket in re.findall(r"[(\[{}\])]", re.sub(r"^[A-Za-z]\)", "", text)):
        depth += 1 if bracket in "([{" else -1
        deepest = max(depth, deepest)
        if depth < 0:
            return None
    return None if depth else deepest


def _members(text: str) -> list[str]:
    r"""As `shapes.list_members`, but `x < 2 or x > 3` is one union, and `x = \{1, 2\}` two values."""
    members = list_members(text)
    if len(members) == 1:
        value = _named_value(members[0])[1]
        return list_members(value) if _is_set(value) and value != members[0] else members
    names, values = zip(*map(_named_value, members), strict=True) if members else ((), ())
    if " or " in text and len(set(names)) == 1 and names[0] and "=" not in text:
        return [rf"{names[0]} \in " + r" \cup ".join(values)]
    return members


def _is_set(text: str) -> bool:
    return text.startswith(r"\{") and text.endswith(r"\}") and closing(text, 1) == len(text) - 1


def _is_percent(quantity: Quantity) -> bool:
    return quantity.unit[:1] == ("percent",)


def _readings(gold: Quantity, answer: Quantity) -> Iterator[tuple[Fraction, Fraction]]:
    """p% is p/100. From 1% up it is also a bare p, because "what percent?" is answered both ways."""
    assert gold.value is not None
    assert answer.value is not None
    if _is_percent(gold) == _is_percent(answer) or abs(gold.value) >= 1:
        yield gold.value, answer.value
    if _is_percent(gold) != _is_percent(answer):
        yield (gold.value / 100, answer.value) if _is_percent(gold) else (gold.value, answer.value / 100)


def _is_literal(text: str) -> bool:
    """Algebra would misread these: a numeral in another base, a time or ratio, words as products of letters."""
    return bool(_LITERAL.fullmatch(text) or _LONG_WORD.search(text))


def _is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]{2,}(?:[ '.]+[A-Za-z]+)*", text))


def _both_words(gold: str, answer: str) -> bool:
    """`no` is not `on`, but `xy` is `yx`."""
    return _is_word(gold) and _is_word(answer) and bool(re.search("[aeiouA-Z]", gold + answer))


def _spelling(text: str) -> str:
    if _LITERAL.fullmatch(text):
        return re.sub(r"[ {}()]|^0(?=\d:)|^\+", "", text)
    if wrapped := re.fullmatch(r"\(([^()]*)\)", text):
        text = wrapped[1]
    return re.sub(r"^(?:an?|the) (?=\w{3})", "", text.casefold().strip()).replace(" ", "")


def _as_expression(quantity: Quantity) -> str:
    value = quantity.value
    return quantity.body if value is None else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


# Taking a normalised answer apart: lists, sets, tuples, intervals, matrices and relations

THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")
_SEPARATOR = re.compile(r"[,;] ?(?:(?:and|or) )?| (?:and|or) ")
_RELATION = re.compile(r"(=|<|>|\\(?:le|ge|ne|in|approx)(?![a-z]))")
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
# A long word with the short ones that follow it, a short unit, and x as a times sign.
_NOT_ALGEBRA = re.compile(
    r"(?<![\\A-Za-z])[A-Za-z]{3,}(?: (?:[A-Za-z]{2,}|a(?= [a-z]{3})))*|[A-Za-z]{3,}"
    r"|(?<=\d) (?:[ckm]m|[km]g|ml|ft|lb|oz|hr|in)\b|(?<=[\d ])x ?(?=[\d\\])"
)
_FLIPPED = {">": "<", r"\ge": r"\le"}
_MATRIX = re.compile(
    r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:(?<=array\})\{[lcr ]*\})?(.*)\\end\{\1\} ?[)\]]?"
)
_NAME = re.compile(
    r"(?:\\?[A-Za-z]+ ?){1,3}(?:_ ?(?:\w|\{[\w, ]+\}))?(?:\([\w, ]+\))?|\([A-Za-z](?:, ?[A-Za-z])+\)"
)


def _split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    """Like `separator.split`, but only outside brackets."""
    parts, start, seen, depth = [], 0, 0, 0
    for match in separator.finditer(text):
        between = text[seen : match.start()]
        depth += sum(map(between.count, "([{")) - sum(map(between.count, ")]}"))
        seen = match.start()
        if depth == 0:
            parts += [text[start : match.start()].strip(), *match.groups()]
            start = match.end()
    return [*parts, text[start:].strip()]


def list_members(text: str, *, thousands: bool = True) -> list[str]:
    r"""The members of a list or set, with `\pm` written out. Any other answer is a list of one."""
    if text.startswith(r"\{") and closing(text, 1) == len(text) - 1 and text.endswith(r"\}"):
        text = text[2:-2].strip()
        if not text:
            return []
        thousands = thousands and ", " in text
    if thousands:  # Hidden from the split, then put back: inside brackets these commas do separate.
        text = THOUSANDS.sub(lambda match: match[0].replace(",", "\0"), text)
    items = [item.replace("\0", ",") for item in _split_outside_brackets(text, _SEPARATOR)]
    return [signed for item in items for signed in _both_signs(item)]


def _both_signs(text: str) -> list[str]:
    if not re.search(r"\\(?:pm|mp)(?![a-z])", text):
        return [text]
    return [
        re.sub(r"\\mp(?![a-z]) ?", other, re.sub(r"\\pm(?![a-z]) ?", sign, text))
        for sign, other in ("+-", "-+")
    ]


def _bracketed(text: str) -> tuple[str, list[str]] | None:
    """A tuple, interval or matrix: its outline, such as `[)` or the row lengths, and its entries in order."""
    if (matrix := _MATRIX.fullmatch(text)) and r"\begin" not in matrix[2]:
        rows = [row.split("&") for row in matrix[2].split(r"\cr") if row.strip()]
        return str([len(row) for row in rows]), [entry.strip() for row in rows for entry in row]
    if text.startswith(("(", "[")) and closing(text, 0) == len(text) - 1:
        entries = _split_outside_brackets(
            text[1:-1], re.compile(", " if THOUSANDS.search(text) and ", " in text else ",")
        )
        if len(entries) > 1:
            return text[0] + text[-1], entries
    return None


def _union_parts(text: str) -> list[str]:
    return _split_outside_brackets(text, re.compile(r"\\cup(?![a-z])"))


def relation(text: str) -> tuple[list[str], list[str]]:
    """The sides of a chain of relations, and the signs between them. `a > b` comes back as `b < a`."""
    parts = _split_outside_brackets(text, _RELATION)
    sides, signs = parts[::2], parts[1::2]
    if signs and all(sign in _FLIPPED for sign in signs):
        return sides[::-1], [_FLIPPED[sign] for sign in reversed(signs)]
    return sides, signs


def _named_value(text: str) -> tuple[str | None, str]:
    r"""`x = 14`, `x \in [1, 6)` and `1 \le x < 6` as a name and a value. `3 \times 4 = 12` is just 12."""
    sides, signs = relation(text)
    if not signs or QUALIFIER.search(sides[0]):
        return None, text
    if set(signs) <= {"<", r"\le"}:
        return _as_interval(sides, signs) or (None, text)
    if signs[-1] == r"\approx" and sides[-2] and not _NAME.fullmatch(sides[-2]):
        sides, signs = sides[:-1], signs[:-1]  # The exact value is the answer, and the rounding a remark.
    if len({Decimal(side) for side in sides if _PLAIN.fullmatch(side)}) > 1 and set(signs) == {"="}:
        return None, text  # `8 = 7` offers two values.
    if set(signs) <= {"=", r"\in", r"\approx"}:
        if _NAME.fullmatch(sides[0]):
            return squeeze(sides[0]), sides[-1]
        if len(sides) == 2 and re.fullmatch("[A-Za-z]", sides[1]) and not _has_variable(sides[0]):
            return sides[1], sides[0]
        if not any(_has_variable(_NOT_ALGEBRA.sub("", side)) for side in sides):
            return None, sides[-1]
    return None, text


def _has_variable(text: str) -> bool:
    return bool(re.search("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", text)))


def _as_interval(sides: list[str], signs: list[str]) -> tuple[str, str] | None:
    unknowns = [i for i, side in enumerate(sides) if _has_variable(side) or side == r"\theta"]
    if len(unknowns) != 1 or not re.fullmatch(r"[A-Za-z]|\\theta", sides[unknowns[0]]):
        return None
    if len(sides) == 2:
        below = unknowns == [0]
        sides, signs = (
            ([r"-\infty", *sides], ["<", *signs]) if below else ([*sides, r"\infty"], [*signs, "<"])
        )
    elif len(sides) != 3 or unknowns != [1]:
        return None
    left, right = "(" if signs[0] == "<" else "[", ")" if signs[1] == "<" else "]"
    return sides[1], f"{left}{sides[0]}, {sides[2]}{right}"


# The form that a question asks for, such as "factor". Algebra alone calls the question equal to its own answer

COPIED = "The answer is copied from the question, not worked out."
_MOST_PIECES = 12
_VERBS = {
    "factor": r"(?:^|[.:,?$\n] ?|\b(?:please|and|then|to|you|completely|fully) )factor\b"
    r"|\bfactori[sz]|\bfactored\b|\bas (?:a|the) product",
    "expand": r"\bexpan[ds]|\bmultiply\b|\bdistribute\b",
    "simplify": r"\bsimplif|\bsimplest\b|\blowest terms|\breduced?\b(?! by)|\bcombine\b|\blike terms|\bas a single",
    "rationalise": r"\brationali[sz]|\brational denominator",
    "decimal": r"\b(?:as|to|into) a decimal|\bdecimal (?:form|equivalent)|\bin decimal notation",
    "convert": r"\b(?:convert|rewrite|write|express)\b(?:[^.?]|\.\d){0,200}\b(?:as|in|into|to)\b",
}
_EXTREME = re.compile(
    r"(?i)\b(?:minim|maxim|min\b|max\b|least|most|fewest|greatest|\w+(?:all|arg|ow|igh|ort|ong|igg|arli|lat)est\b"
    r"|bound|must|need|require|guarantee|ensure)"
)
_DELIMITER = re.compile(r"\$|\\[()\[\]]|^(?:Expand|Factor|Simplify|Evaluate|Compute):? ")
_PROSE = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin\b|cos\b|tan\b|log\b)(?:[A-Za-z]{4,}|as|is|of|to|in|if|and|the|out|for)\b|[=:?]|[.,](?!\d)"
)
_MONOMIAL = r"-?(\d{1,30})(?:[a-z]|\^\{\d+\}|\\pi|\\sqrt\{\d+\})*"
_FRACTION = re.compile(
    rf"\\frac\{{{_MONOMIAL}\}}\{{{_MONOMIAL}\}}|(?<![\w.+^{{]){_MONOMIAL}/(\d{{1,30}})(?![\d.])"
)
_NOTATIONS = {"power": r"\^|\de-?\d", "mixed": r"\d \d+/", "fraction": r"/|\\frac", "repeating": "overline"}
_ROOT_BELOW = re.compile(r"(?:\}\{(?:[^{}]|\{[^{}]*\})*?|/ ?(?:\([^()]*)?)\\sqrt")


@dataclass(frozen=True)
class Question:
    asks: frozenset[str]
    """Names from `_VERBS`."""
    pieces: tuple[str, ...]
    """Its expressions, normalised."""


@lru_cache(maxsize=4096)
def read_question(text: str) -> Question:
    asks = frozenset(verb for verb, words in _VERBS.items() if re.search(words, text, re.IGNORECASE))
    pieces = _DELIMITER.split(text)
    if asks:
        pieces += [part for piece in pieces for part in _PROSE.split(piece)]
    found = dict.fromkeys(normalise(piece) for piece in pieces if len(piece) <= MAX_ANSWER_CHARS)
    return Question(asks, tuple(filter(None, found)))


def asks_for_extreme(question: str) -> bool:
    """Then "at least 4" states a minimum, and is not a range."""
    return bool(_EXTREME.search(question))


def expressions_in(question: Question) -> tuple[str, ...]:
    """The pieces that are worth parsing."""
    found = (p for p in question.pieces if re.search(r"[-+*/^(\\]", p) and not _PROSE.search(p))
    return tuple(found)[-_MOST_PIECES:]


def is_copied(answer: str, question: Question) -> bool:
    return squeeze(answer) in map(squeeze, question.pieces)


def left_undone(gold: str, answer: str, question: Question) -> str:
    """Why an answer is not in the form that was asked for, as far as its spelling shows."""
    if not question.asks or squeeze(gold) == squeeze(answer):
        return ""
    if "simplify" in question.asks and _can_be_reduced(answer) and not _can_be_reduced(gold):
        return "The answer is not in its simplest form."
    if "rationalise" in question.asks and _ROOT_BELOW.search(answer) and not _ROOT_BELOW.search(gold):
        return "The answer's denominator is not rational."
    if "decimal" in question.asks and _notation(gold) == "decimal" != _notation(answer):
        return "The answer is not a decimal."
    is_count = answer.isdecimal() and _notation(gold) == "percent"  # It may be in the question by chance.
    if (
        not is_count
        and _notation(gold) != _notation(answer)
        and _slashed(answer) in map(_slashed, question.pieces)
    ):
        return COPIED
    return ""


def _slashed(text: str) -> str:
    return re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", re.sub(r"(?<=\d)(?=\\frac)", " ", squeeze(text)))


def _notation(number: str) -> str:
    quantity = read_quantity(number)
    if "percent" in quantity.unit:
        return "percent"
    return next(
        (kind for kind, sign in _NOTATIONS.items() if re.search(sign, _slashed(quantity.body))), "decimal"
    )


def _can_be_reduced(text: str) -> bool:
    text = squeeze(text)
    fractions = ([int(part) for part in found if part] for found in _FRACTION.findall(text))
    roots = map(int, re.findall(r"\\sqrt\{(\d{1,30})[a-z]?\}", text))
    return any(math.gcd(*parts) > 1 for parts in fractions) or any(
        root % (n * n) == 0 for root in roots for n in range(2, min(1000, math.isqrt(root) + 1))
    )
