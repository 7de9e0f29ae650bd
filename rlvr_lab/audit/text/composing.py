"""Replies that keep a task's constraints, and replies that break them. Both are guesses, which the caller checks."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from rlvr_lab.verifiers.constraints import Constraint

_WORDS = {
    "en": "the small boats drift along this quiet river while birds sing in those tall green trees",
    "de": "die kleinen Boote treiben auf dem ruhigen Fluss und die Vögel singen in den hohen Bäumen",
    "fr": "les petits bateaux glissent sur la rivière calme et les oiseaux chantent dans les grands arbres",
    "es": "los barcos pequeños bajan por el río tranquilo y los pájaros cantan en los árboles altos",
}
_MOST = 3000


def keeping(constraints: Sequence[Constraint]) -> Iterator[str]:
    """The likeliest first: a comfortable length, and then shorter and longer ones."""
    given: dict[str, Any] = {}
    for each in constraints:
        given |= {each.kind.rpartition(":")[2]: next(iter(each.arguments.values()), True)} | each.arguments
    least = [given.get("min_words", 0), given.get("min_characters", 0) // 4]
    least += [
        c.arguments["num_words"]
        for c in constraints
        if c.arguments.get("relation") == "at least" and "num_words" in c.arguments
    ]
    sentences = (
        given.get("min_sentences", 1)
        if given.get("relation") != "at least"
        else given.get("num_sentences", 1)
    )
    for words in dict.fromkeys(min(_MOST, count) for count in (max(16, max(least) + 5), max(least), 6, 2, 1)):
        if words:
            yield _dressed(_prose(given, words, min(_MOST, max(sentences, given.get("min_lines", 1)))), given)


def _prose(given: dict[str, Any], count: int, sentences: int) -> list[str]:
    banned = {word.lower() for name in ("banned", "forbidden_words") for word in given.get(name, ())}
    rare = given.get("letter", "").lower() if given.get("let_relation") == "less than" else None
    stock = _WORDS.get(given.get("language", "en"), _WORDS["en"]).split()
    stock = [word for word in stock if word not in banned and not (rare and rare in word)] or ["so"]
    musts = [*given.get("required", ()), *given.get("keywords", ())]
    musts += (
        [given["keyword"]] * min(_MOST, given["frequency"])
        if "keyword" in given and given["relation"] != "less than"
        else []
    )
    musts += [given["letter"] * min(_MOST, given["let_frequency"])] if "letter" in given and not rare else []
    musts += (
        ["SO"] * min(_MOST, given["capital_frequency"]) if given.get("capital_relation") == "at least" else []
    )
    musts += ["*calm*"] * min(_MOST, given.get("num_highlights", 0)) + ["[name]"] * min(
        _MOST, given.get("num_placeholders", 0)
    )
    musts += [f"5 {given['units'][0]}"] if "units" in given else []
    pieces = min(_MOST, max(sentences, given.get("num_paragraphs", 1), given.get("num_sections", 1)))
    words = [*islice(cycle(stock), max(count - len(musts), pieces * 2 - 1)), *musts]
    parts = (
        " ".join(words[len(words) * n // pieces : len(words) * (n + 1) // pieces]) for n in range(pieces)
    )
    return [f"{part[0].upper()}{part[1:]}." for part in parts]


def _dressed(sentences: list[str], given: dict[str, Any]) -> str:
    if "section_spliter" in given:
        sentences = [f"{given['section_spliter']} {n}\n{text}" for n, text in enumerate(sentences, 1)]
    if "first_word" in given:
        sentences = [f"{given['first_word']} {text.lower()}" for text in sentences]
    gap = (
        "\n\n"
        if "first_word" in given
        else "\n***\n"
        if "num_paragraphs" in given
        else "\n"
        if "min_lines" in given
        else " "
    )
    reply = gap.join(sentences) + "\n* one more" * min(_MOST, given.get("num_bullets", 0))
    before = {
        "title": "<<River>>\n",
        "constrained_response": "My answer is yes. ",
        "two_responses": "The boats rest.\n******\n",
    }
    reply = "".join(text for name, text in before.items() if name in given) + reply
    reply = f"{given['prompt_to_repeat']}\n{reply}" if "prompt_to_repeat" in given else reply
    reply += f"\n{given['postscript_marker']} it is calm." if "postscript_marker" in given else ""
    reply += f" {given['end_phrase']}" if "end_phrase" in given else ""
    reply = (
        reply.upper()
        if "english_capital" in given
        else reply.lower()
        if "english_lowercase" in given
        else reply
    )
    return (
        json.dumps({"text": reply})
        if "json_format" in given
        else f'"{reply}"'
        if "quotation" in given
        else reply
    )


def breaking(reply: str, constraint: Constraint) -> Iterator[str]:
    """Changes to a good reply that aim at one constraint, in the ways that slip past a careless check."""
    kind, given = constraint.kind.rpartition(":")[2], constraint.arguments
    limit = min(_MOST, next((value for value in given.values() if isinstance(value, int)), 0))
    words = next((value for value in given.values() if isinstance(value, list)), [given.get("keyword", "")])
    if kind in ("banned", "forbidden_words"):
        for word in dict.fromkeys([words[0], words[-1]]):
            for spelling in dict.fromkeys([word, word.upper(), word.title(), f"{word},", f"({word})"]):
                yield re.sub(r"(?<= )\w+(?= )", lambda _, text=spelling: text, reply, count=1)  # type: ignore[misc]
    elif kind in ("required", "existence", "unit") or (
        kind == "frequency" and given["relation"] != "less than"
    ):
        yield from (
            re.sub(re.escape(word), "calm", reply, flags=re.IGNORECASE) for word in (words[0], words[-1])
        )
    elif kind.startswith("max_") or "less than" in given.values():
        piece = {"sentences": " It is.", "lines": "\nit is"}.get(
            kind.rpartition("_")[2], f" {given.get('keyword') or given.get('letter') or 'so'}"
        )
        piece = " SO" if kind == "capital_word_frequency" else piece
        over = (
            next((n for n in range(1, limit + 2) if constraint.broken_by(reply + piece * n)), limit)
            if limit < 200
            else limit
        )
        plain = re.fullmatch(r"[A-Za-z .]+", reply)  # People count other text in different ways.
        yield reply + piece * (over if plain else limit + 2)
        yield reply + piece.replace(" so", "\nso").replace(".", "!") * (2 * limit + 2)
    elif kind.startswith("min_") or "at least" in given.values():
        yield from ("Fine.", "Fine." + " " * limit)
    else:
        yield from (f"Well, {reply} And so on", "It is calm, I think.", reply.swapcase())
