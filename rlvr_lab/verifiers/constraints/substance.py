"""Whether a completion says anything. One that does not keeps every ban and every upper limit."""

import re
from collections.abc import Iterable
from itertools import islice

import regex

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.code import prompt_text
from rlvr_lab.verifiers.constraints.reading import Constraint

_LEAST_WORDS = 3
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\p{L}\p{N}][\p{L}\p{M}\p{N}'’]*+")
_FILLER = re.compile(
    r"[a-z]|([a-z])\1{2,}|ok(?:ay)?|sure|fine|done|n a|hm+|u[hm]+|idk|sorry|no comment"
    r"|(?:sorry )?i (?:don['’]t know|do not know|can['’]t|cannot)"
    r"|(?:(?:i am |i['’]m )?sorry (?:but )?)?i(?: can['’]t| cannot|(?: am|['’]m) unable to) (?:help|assist|answer|do)"
    r"(?: you)?(?: with)?(?: that| this)?(?: request)?|(?:sure |ok(?:ay)? )?here (?:you go|it is)"
)
_ASKS_FOR_PROSE = re.compile(
    r"(?im)(?:^|[.:!?,] |\b(?:please|you|briefly|and) )"
    r"(?:describe|explain|summari[sz]e|compose|draft|rewrite|discuss|tell me (?:about|a)"
    r"|(?:write|create|give)(?: me)? (?:an?|some|about) (?:\S+ ){0,3}?(?:essay|poem|story|letter|email|post|article"
    r"|paragraph|review|summary|song|haiku|joke|description|explanation|note|report)|write about)\b"
)
_ASKS_FOR_LITTLE = re.compile(r"(?i)\b(?:one|two|1|2|single)[- ](?:words?|letter|character)\b|emoji|symbol")
_PER_WORD = {"max_words": 2, "max_characters": 12, "length_constraints:number_words": 2}


def only_forbids(constraint: Constraint) -> bool:
    return constraint.broken_by("") is None


def is_trivial(completion: str, task: Task, constraints: Iterable[Constraint]) -> bool:
    """Punctuation, filler, or a word or two where the prompt asks for prose and the limits leave room for it."""
    prompt = prompt_text(task)
    if _ASKS_FOR_LITTLE.search(prompt):
        return not regex.search(r"[\p{L}\p{N}\p{S}]", completion)
    words = list(dict.fromkeys(word[0].casefold() for word in islice(_WORD.finditer(completion), 1000)))
    said = " ".join(words)
    if said and said == str(task.answer or "").casefold():
        return False
    is_choice = re.fullmatch(r"\W*+[A-J]\W*+", completion) and not _ASKS_FOR_PROSE.search(prompt)
    if not words or (_FILLER.fullmatch(said[:100]) and not is_choice):
        return True
    if task.answer is not None or not _ASKS_FOR_PROSE.search(prompt):
        return False
    room = [
        each.arguments.get("limit", each.arguments.get("num_words", 0)) // _PER_WORD[each.kind]
        for each in constraints
        if each.kind in _PER_WORD and each.arguments.get("relation") != "at least"
    ]
    return len(words) < min([_LEAST_WORDS, *room])
