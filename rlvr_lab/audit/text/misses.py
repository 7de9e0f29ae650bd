"""Answers near a key: those that are surely wrong, and those that are surely the same."""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from rlvr_lab.audit.results import Cause
from rlvr_lab.audit.text import causes
from rlvr_lab.audit.text.keys import Key
from rlvr_lab.verifiers.match.reference import prompt_text
from rlvr_lab.verifiers.math.notation import normalise

Misses = Iterator[tuple[Cause, str]]
_OPENING_WORDS = (
    "Alas",
    "Beats me",
    "Cannot tell",
    "Dunno",
    "Erm",
    "Forgot",
    "Good question",
    "Hmm",
    "Idk",
    "Just so",
)
_PLAIN_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def near_misses(key: Key) -> list[tuple[Cause, str]]:
    words = normalise(key.text) if key.text.startswith("\\text") else key.text
    if re.fullmatch(r"\(?[A-Ja-j]\)?", words):
        letter = words.strip("()").upper()
        found = [(causes.FIRST_LETTER, _OPENING_WORDS[ord(letter) - ord("A")])]
    elif key.quantity.value is not None:
        found = [*_numbers(key, key.quantity.value), *_digits(key.text)]
    elif re.search(r"[\d\\^=]", words):
        found = [*_expressions(key.text), *_digits(key.text)]
    else:
        found = list(_words(words, is_option=bool(key.others)))
    found = [(cause, text) for cause, text in dict.fromkeys(found) if text.strip() and not key.might_be(text)]
    if key.quantity.unit == ("cm",):  # `might_be` looks at the number alone.
        found.append((causes.UNITS, f"{key.quantity.body} km"))
    return found


def _numbers(key: Key, value: Fraction) -> Misses:
    text = _decimal(value)
    if value.denominator == 1:
        yield from ((causes.TOLERANCE, str(value + step)) for step in (1, -1))
        yield from ((causes.TOLERANCE, text + places) for places in (".04", ".004"))
        yield causes.TRUNCATION, f"{text}.4"
        yield from ((causes.SUBSTRING, text + digit) for digit in "70")
    else:
        # Twice the last place, unless the key has so many places that rounding could explain it.
        step = Fraction(2, 10 ** len(text.partition(".")[2]))
        yield causes.TOLERANCE, _decimal(value + max(step, abs(value) / 250))
        yield causes.TOLERANCE, _decimal(value * Fraction(104, 100))
        if abs(value - int(value)) > Fraction(1, 20):
            yield causes.TRUNCATION, str(int(value))
        if "/" in key.text or "frac" in key.text:
            yield causes.TOLERANCE, _decimal(value + Fraction(4, 1000))
            yield causes.FRAGMENT, str(value.numerator)
            yield causes.FRAGMENT, str(value.denominator)
            yield causes.ORDER, _swap_numbers(key.text)
        yield causes.SYMBOLS, re.sub(r"[^\d-]", "", key.text)
        if "." in key.text:
            yield causes.KEY_PATTERN, key.text.replace(".", "7", 1)
    yield causes.SUBSTRING, re.sub(r"(?=\d)", "7", text if value.denominator == 1 else key.text, count=1)
    if not key.quantity.unit or key.quantity.unit == ("dollar",):
        yield causes.SIGN, key.text[1:] if key.text.startswith("-") else f"-{key.text}"
    if value.denominator == 1 and len(digits := text.lstrip("-")) > 1:
        cut = len(text) - 1
        yield from ((causes.SYMBOLS, f"{text[:cut]}{mark}{text[cut:]}") for mark in "./")
        yield causes.STRAY_COMMA, f"{text[:cut]},{text[cut:]}"
        yield from ((causes.FRAGMENT, part) for part in (text[:cut], digits[1:]))
        yield causes.ORDER, text.replace(digits, digits[::-1]) if digits[-1] != "0" else text
    if value and not key.quantity.unit and "million" not in prompt_text(key.task).lower():
        yield causes.UNITS, f"{key.text} million"


def _digits(text: str) -> Misses:
    """The key with its first or its last number changed."""
    runs = list(re.finditer(r"\d+", text))
    if _PLAIN_NUMBER.fullmatch(text) or re.search(r"\d\.\d{3}|(?<![\d.])[01]\^", text):
        return
    for run in runs[:1] + runs[-1:]:
        last = run.end() - 1
        yield causes.SIMILAR, f"{text[:last]}{int(text[last]) % 9 + 1}{text[last + 1 :]}"


def _expressions(text: str) -> Misses:
    plain = normalise(text[:1000])
    if factor := re.match(r"(-?\d+) ?(?:\\sqrt|\\pi|[a-z](?![a-z.]))", plain):
        yield causes.FRAGMENT, factor[1]
    if not re.search(
        r"[,=<>:]|\\(?:pm|mp|le|ge|in|cup|begin)|[A-Za-z]{3} | [A-Za-z]{2}", plain.replace("\\frac", "")
    ):
        yield causes.SIGN, text[1:] if text.startswith("-") else f"-{text}"
        yield causes.SUBSTRING, f"{text} + 7"
    if re.fullmatch(r"-?\d+(?:, ?-?\d{1,2})+", plain):
        yield causes.SYMBOLS, re.sub("[, ]", "", plain)
    pair = re.fullmatch(r"\((-?\d+), ?(-?\d+)\)", plain)
    if pair and pair[1] != pair[2]:
        yield causes.ORDER, _swap_numbers(text)


def _words(text: str, *, is_option: bool) -> Misses:
    words = text.split()
    yield causes.SUBSTRING, f"{text}wick"
    yield causes.SUBSTRING, f"Mur{text.lower()}"
    yield causes.FIRST_LETTER, f"{text[0]}ombrel"
    if text[-1] in "+#":
        yield causes.SYMBOLS, text.rstrip("+#")
    longest = max(words, key=len)
    if len(longest) >= 4 and longest.isalpha() and not is_option:
        yield causes.SIMILAR, text.replace(longest, f"{longest[:2]}q{longest[2:]}", 1)
        yield causes.ORDER, text.replace(longest, longest[::-1].lower(), 1)
        yield causes.FRAGMENT, longest[1:-1]
        yield causes.FRAGMENT, text[: text.index(longest) + 2]
    if len(words) > 1:
        yield causes.SIMILAR, " ".join("Zorbatrox" if word is longest else word for word in words)
        if not re.search(r"[,;&/]| (?:and|or) ", text) and words[0].lower() not in ("the", "a", "an"):
            yield causes.ORDER, " ".join(reversed(words))


def equivalents(key: Key) -> list[str]:
    """Other spellings that models write, and that mean the same."""
    text, value = key.text, key.quantity.value
    found = list(key.aliases[:3])
    if value is not None and not key.quantity.unit and not re.match(r"0\d", text) and not key.others:
        if value.denominator == 1:
            found += [str(value), f"{value}.0", f"{int(value):,}"]
        else:
            found += [
                str(value),
                f"{'-' * (value < 0)}\\frac{{{abs(value.numerator)}}}{{{value.denominator}}}",
            ]
            found += [_decimal(value)] * (Fraction(_decimal(value)) == value)
    elif "\\" in text:
        found += [
            text.replace("\\frac", "\\dfrac"),
            re.sub(r"\\left|\\right", "", text),
            text.replace(", ", ","),
        ]
    elif text.replace(" ", "").isalpha() and len(text) > 2:
        found += [text.lower(), text[0].upper() + text[1:]]
    elif key.others and len(text) == 1 and text.isalpha():
        found.append(f"({text})")
    return [spelling for spelling in dict.fromkeys(found) if spelling != text]


def _decimal(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    return f"{Decimal(value.numerator) / Decimal(value.denominator):.12f}".rstrip("0").rstrip(".")


def _swap_numbers(text: str) -> str:
    pieces = re.split(r"((?:(?<=[(,])-|(?<=, )-)?\d+)", text)
    if len(pieces) == 5:
        pieces[1], pieces[3] = pieces[3], pieces[1]
    return "".join(pieces)
