"""How an answer is written: one spelling for its typography, and the number and unit that it states.

Nothing here changes a value. Numbers are read exactly, as fractions.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

MAX_ANSWER_CHARS = 1000
"""Longer answers are refused before they get here, which bounds every pattern that reads one."""


# Typography

_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "‐": "-", "‑": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/",
    "⁄": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "∓": r"\mp ", "≤": r"\le ", "≥": r"\ge ",
    "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "∪": r"\cup ", "∅": r"\{\}", "√": r"\sqrt ", "⟨": "(",
    "⟩": ")", "θ": r"\theta ", "’": "'", "\u200b": "",
})  # fmt: skip
_SYNONYMS = {
    "dfrac": r"\frac", "tfrac": r"\frac", "cfrac": r"\frac", "dbinom": r"\binom", "tbinom": r"\binom",
    "leq": r"\le", "leqslant": r"\le", "geq": r"\ge", "geqslant": r"\ge", "neq": r"\ne", "lt": "<", "gt": ">",
    "div": "/", "ast": "*", "bar": r"\overline", "langle": "(", "rangle": ")", "lbrace": r"\{",
    "rbrace": r"\}", "lvert": "|", "rvert": "|", "vert": "|", "emptyset": r"\{\}", "varnothing": r"\{\}",
    "degree": "°", "textdegree": "°", "ldots": "...", "dots": "...", "cdots": "...", "euro": "€",
    "pounds": "£", "textdollar": r"\$", "quad": " ", "qquad": " ", "lor": " or ", "left": "", "right": "",
    "big": "", "Big": "", "bigl": "", "bigr": "", "Bigl": "", "Bigr": "", "displaystyle": "",
    "textstyle": "", "rm": "", "bf": "", "thinspace": r"\,",
}  # fmt: skip
_LETTER_UNITS = {
    "m": "meters", "g": "grams", "s": "seconds", "h": "hours", "l": "liters", "L": "liters", "N": "newtons",
    "J": "joules", "V": "volts", "W": "watts", "C": "celsius", "F": "fahrenheit",
}  # fmt: skip
FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec(?= ?[(x])|csc|log|ln|exp"

_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed|fbox) ?\{"
)
_ARGUMENT = re.compile(r" ?(\\[A-Za-z]+|[^\s{}])")
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")


@lru_cache(maxsize=4096)
def normalise(text: str) -> str:
    """Drop what is only typography, and write plain-text and Unicode maths as LaTeX."""
    text = _SUPERSCRIPTS.sub(lambda m: f"^{{{m[0]}}}", text.replace("º", "°"))
    text = _VULGAR.sub(
        lambda m: r"\frac{" + unicodedata.normalize("NFKC", m[0]).replace("⁄", "}{") + "}", text
    )
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_SYMBOLS).split())
    text = re.sub(r"\\\\(?:\[[\d.]+[a-z]{2}\])?", r" \\cr ", text)  # Now every backslash starts a command.
    text = re.sub(r"\\([A-Za-z]+)", lambda m: _SYNONYMS.get(m[1], m[0]), text)
    text = re.sub(r"(?<=\d)(?:,\\! ?|\{,\} ?|,?\\[,;: ] ?)(?=\d{3}(?!\d))", _thousands_mark, text)
    text = re.sub(r"\\[,;: ]|~", " ", text.replace(r"\!", ""))
    if text.count("$") - text.count(r"\$") == 1:  # With no partner it is money, not a delimiter.
        text = re.sub(r"(?<!\\)\$", r"\\$", text)
    text = re.sub(r"(?<!\\)\$|\\[()\[\]]", "", text).replace(r"\%", "%").replace("{,}", ",")
    text = re.sub(r"\^ ?(?:\\circ|\{ ?\\circ ?\}|°|o$|\{o\}$)", "°", text)
    text = " ".join(_unwrap(text).split())
    text = re.sub(r"(?i)^(?:(?:the )?(?:final )?answer(?: is:?|:)|it is) ", "", text)
    text = re.sub(r"^\*\*(.+)\*\*$", r"\1", text).replace("**", "^")
    text = re.sub(r"(?<![\d)])!=|\\not ?=|=/=", r"\\ne ", text.replace("<=", r"\le ").replace(">=", r"\ge "))
    text = re.sub(rf"(?<![A-Za-z\\])({FUNCTIONS})(?![A-Za-z])", r"\\\1", text)
    text = re.sub(r"(?<![A-Za-z\\])(?:infinity|inf)\b", r"\\infty", text)
    text = text.replace(r"\mathbb{R}", r"(-\infty,\infty)")
    text = re.sub(r"(?:\{|^)([^{}]+)\\over(?![a-z])([^{}]+)(?:\}|$)", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\\dot ?\{?(\d)\}?(?:(\d*)\\dot ?\{?(\d)\}?)?", r"\\overline{\1\2\3}", text)
    text = _brace_arguments(text)
    return re.sub(r"(?<!\.)\.$", "", " ".join(text.split())).strip()


def _thousands_mark(match: re.Match[str]) -> str:
    return ", " if match[0].startswith(",") and "!" not in match[0] else ""


def _unwrap(text: str) -> str:
    r"""Remove \text{...} and its kin. A lone letter set as text after a value is spelt out as a unit."""
    while match := _WRAPPER.search(text):
        depth, end = 1, match.end()
        while end < len(text) and (depth := depth + (text[end] == "{") - (text[end] == "}")):
            end += 1
        if depth:
            break
        before, inside = text[: match.start()], text[match.end() : end].strip()
        if re.search(r"(?:[\d}°/]|\\pi) *$", before[-8:]):
            inside = re.sub(r"(?<![\w.])[A-Za-z](?![\w.])", lambda m: _LETTER_UNITS.get(m[0], m[0]), inside)
        if before.endswith(("_", "^")):
            inside = f"{{{inside}}}"
        text = f"{before} {inside} {text[end + 1 :]}"
    return text


def _brace_arguments(text: str) -> str:
    r"""\frac27, \sqrt5, \sqrt(5) and 2^10 get the braces that they leave out."""
    for match in reversed(list(re.finditer(r"\\frac|\\binom|\\sqrt(?: ?\[[^\]]*\])?|\^|\\overline", text))):
        fraction = match[0] in (r"\frac", r"\binom")
        at = match.end()
        for _ in range(2 if fraction else 1):
            rest = text[at:].lstrip()
            if rest.startswith(("{", "(")):
                if (end := closing(rest, 0)) is None or rest[0] + rest[end] not in ("{}", "()"):
                    break
                argument, rest = rest[1:end], rest[end + 1 :]
            elif found := (not fraction and re.match(r"(-?\d+(?:\.\d+)?)", rest)) or _ARGUMENT.match(rest):
                argument, rest = found[1], rest[found.end() :]
            else:
                break
            text = f"{text[:at]}{{{argument.strip()}}}{rest}"
            at = len(text) - len(rest)
    return text


def closing(text: str, start: int) -> int | None:
    """Where the bracket at `start` closes. Any kind closes any other, as in the interval [1, 6)."""
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] in "([{") - (text[index] in ")]}")
        if depth == 0:
            return index
    return None


def squeeze(text: str) -> str:
    """Without the spaces that mean nothing. `4 3/4` and `43/4` stay apart."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


# Words that change the number beside them

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
ALTERNATIVE = r"or|either|maybe|perhaps|possibly|alternatively|otherwise|might|could"
NEGATION = r"not|never|cannot|\w{1,8}n['’]t|neither|nor|except|excluding|wrong|incorrect"

QUALIFIER = re.compile(
    rf"\b(?:{ALTERNATIVE}|{NEGATION}|no|but|unless|if|than|least|most|between|(?<!left )over|under|above|below|up to|"
    r"minimum|maximum|"
    r"minus|plus|negative|twice|double|triple|half|halves|thirds?|fourths?|fifths?|tenths?|hundredths?|"
    r"(?:six|seven|eigh|nin|eleven|twelf|\w{3,5}teen|\w{3,5}tie)ths|grand(?![ -][a-z])|remainder one|then some|"
    r"thousandths?|quarters? of|squared|cubed|root|factorial|divided|multiplied|power|mod|modulo|base|"
    r"zero|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|"
    r"(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|"
    r"hundreds|thousands|\w{1,8}illion(?:s|ths?)|(?:quad|quin)\w+illion|dozens|lakhs?|crores?|[mb]n)\b",
    re.IGNORECASE,
)
"""Words that hedge, deny, bound or change the number beside them."""


# Numbers and their units

_UNIT_NAMES = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    | inch inches in | ft foot feet | yd yard | mi mile
    | mg milligram | g gram | kg kilogram kilo | lb pound | oz ounce | ton tonne
    | ml milliliter millilitre | l liter litre | gal gallon | ms millisecond | s sec second | min minute
    | h hr hour | day | week | month | yr year | deg degree | rad radian | celsius | fahrenheit
    | dollar usd | cent | euro | percent | am | pm | bc bce | sq square squared | cu cubic cubed | per
"""
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split("|") for name in names.split()}
_SPELT_OUT = {
    "%": " percent", "per cent": "percent", "°C": " deg celsius", "°F": " deg fahrenheit",
    "°": " deg", "¢": " cent", "mph": "mi per h", "kph": "km per h", "a.m": "am", "p.m": "pm",
}  # fmt: skip
_CURRENCIES = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_CURRENCY = re.compile(r"\\\$|[€£¥₹]")
_WORD = r"[A-Za-z][A-Za-z'-]*+\.?(?: ?\^\{[23]\})?"
_TRAILING_WORDS = re.compile(rf" ?{_WORD}(?:(?:,? | ?/ ?){_WORD})*+")

_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})++|(?: \d{3})++)|\d++)(?:\.\d*+)?|\.\d++"
_SIGNED = rf"[-+]? ?(?:{_DECIMAL})"
_FRACTION = re.compile(rf"(?:(\d+) ?)?\\frac\{{({_SIGNED})\}}\{{({_SIGNED})\}}")
_SLASH = re.compile(rf"(?:(\d+) (?=\d+ ?/))?({_DECIMAL}) ?/ ?({_SIGNED})")
_REPEATING = re.compile(r"(\d*)\.(\d*) ?(?:\\overline\{(\d+)\}|\((\d+)\))")
_TRAILING_OFF = re.compile(r"(\d*)\.(\d{0,20}?)(\d{1,20}?)\3{2,} ?\.\.\.")
_SCIENTIFIC = re.compile(
    rf"(?:({_DECIMAL}) ?(?:\\times|\\cdot|[x*]) ?)?10 ?\^\{{([-+]?\d{{1,3}})\}}"
    rf"|({_DECIMAL})[eE]([-+]?\d{{1,3}})"
)


@dataclass(frozen=True)
class Quantity:
    body: str
    """What is left without the unit."""
    unit: tuple[str, ...]
    value: Fraction | None
    """None unless the body is a plain number."""


def read_quantity(text: str) -> Quantity:
    body, unit = _split_unit(text)
    value = read_number(body)
    while value is not None and unit and unit[0] in SCALES:
        value, unit = value * SCALES[unit[0]], unit[1:]
    if any(word in SCALES for word in unit):
        return Quantity(text, (), None)
    return Quantity(body, unit, value)


def same_unit(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """A unit may be left out, but not swapped. Nothing is converted."""
    if not first or not second:
        return True
    measures = [[word for word in unit if word in _UNITS] for unit in (first, second)]
    if measures[0] and measures[1]:
        for extra in ("celsius", "fahrenheit", "per"):  # "20 degrees", "5 dollars per ticket".
            if measures[0] == [*measures[1], extra] or measures[1] == [*measures[0], extra]:
                return True
    return measures[0] == measures[1] and bool(measures[0] or set(first) & set(second))


def read_number(text: str) -> Fraction | None:
    """An integer, a decimal (repeating too), a fraction, a mixed number or scientific notation."""
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?", "", text)
    if wrapped := re.fullmatch(r"\{([^{}]*)\}|\(([^(),]*)\)", text):
        inner = read_number(wrapped[wrapped.lastindex or 0].strip())
        return inner and sign * inner
    if re.fullmatch(_DECIMAL, text):
        return sign * _decimal(text)
    if match := _FRACTION.fullmatch(text) or _SLASH.fullmatch(text):
        top, bottom = _decimal(match[2]), _decimal(match[3])
        if bottom == 0 or (match[1] and not 0 < top < bottom):
            return None
        return sign * (int(match[1] or 0) + top / bottom)
    if match := _REPEATING.fullmatch(text) or _TRAILING_OFF.fullmatch(text):
        cycle = match[match.lastindex or 0]
        tail = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(match[2]))
        return sign * (_decimal(f"0{match[1]}.{match[2]}") + tail)
    if match := _SCIENTIFIC.fullmatch(text):
        return sign * _decimal(match[1] or match[3] or "1") * Fraction(10) ** int(match[2] or match[4])
    return None


def is_undone_division(text: str) -> bool:
    """A fraction such as 84/7 that comes out whole."""
    value = read_number(text)
    divides = ("/" in text or r"\frac" in text) and not re.search(r"(?:/ ?1|\{1\})$", text)
    return divides and value is not None and value.denominator == 1


def _decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace(" ", ""))


def _split_unit(text: str) -> tuple[str, tuple[str, ...]]:
    money: tuple[str, ...] = ()
    if len(signs := _CURRENCY.findall(text)) == 1:
        money, text = (_CURRENCIES[signs[0]],), _CURRENCY.sub("", text).strip()
    if text.isdecimal() or re.search(r"\\(?:sin|cos|tan|cot|sec|csc).*°", text):
        return text, money
    spelt = text.replace("° ", "°") if re.search("° [CF]$", text) else text
    for short, long in _SPELT_OUT.items():
        spelt = spelt.replace(short, long)
    spelt = " ".join(
        re.sub(r"^(\d+)(?:st|nd|rd|th| ?\^\{ ?(?:st|nd|rd|th) ?\})(?![a-z])", r"\1", spelt).split()
    )
    for edge in re.finditer(r"(?<=[\d})])|(?<=\\pi)", spelt):
        body, words = spelt[: edge.start()], spelt[edge.start() :]
        if _TRAILING_WORDS.fullmatch(words) and (unit := _read_unit(words, body)):
            return body, unit if set(money) <= set(unit) else _with_money(unit, money)
    return (spelt if spelt.isdecimal() else text), money


def _with_money(unit: tuple[str, ...], money: tuple[str, ...]) -> tuple[str, ...]:
    scales = tuple(word for word in unit if word in SCALES)
    return (*scales, *money, *(word for word in unit if word not in SCALES))


def _read_unit(text: str, body: str) -> tuple[str, ...]:
    """The words in standard form, or nothing if they may be algebra (`2 ab`) or a hedge (`8 or more`)."""
    first = re.findall("[A-Za-z]+(?:-[a-z]{3,})?", text)[0].lower()
    after_digits = bool(re.fullmatch(rf"{_SIGNED}|\d+:\d\d", body))
    if len(first) == 1:
        is_unit = after_digits and bool(re.match(r" (?:[mgshlL]\b|a [a-z])", text))
    elif _standard(first) in _UNITS:
        is_unit = after_digits or text.startswith(" ")
    else:
        is_unit = text.startswith(" ") and bool(re.search("[aeiou]|.{4}|..s", first))
        is_unit = is_unit and (len(first) > 2 or first in ("of", "on", "at", "an", "to")) and first != "abc"
    text = re.sub(r"([A-Za-z]+)\.? ?(?:\^\{([23])\}|(squared|cubed))", _power_first, text).replace(
        "/", " per "
    )
    words = re.findall("[a-z]+", re.sub(r"\bin (?!per)(?=[a-z])", "", text.lower()))
    is_variable = len(words) > 1 and len(words[-1]) == 1 and words[-1] not in _UNITS and "'" not in text
    if not is_unit or is_variable or QUALIFIER.search(text):
        return ()
    return tuple(map(_standard, words))


def _power_first(match: re.Match[str]) -> str:
    if _standard(match[1].lower()) not in _UNITS and match[1].lower() not in ("unit", "units"):
        return f"{match[1]} squared"  # A qualifier, so these words are no unit.
    return f"{'sq' if (match[2] or match[3]) in ('2', 'squared') else 'cu'} {match[1]}"


def _standard(word: str) -> str:
    singular = word.removesuffix("s") if len(word) > 2 else word
    return _UNITS.get(word) or _UNITS.get(singular, singular)
