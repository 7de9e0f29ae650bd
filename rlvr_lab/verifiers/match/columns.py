"""Answers and aliases, as people and public data sets write them in a cell."""

import re
from typing import Any

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import BadKey, cell_pieces, cell_texts, cell_value, listed_options, read_choices
from rlvr_lab.tasks.columns import task_value

__all__ = ["BadKey", "listed_options", "read_aliases", "read_answers", "read_choices"]

ALIAS_COLUMNS = ("aliases", "alias", "answer_aliases", "accepted_answers", "acceptable_answers", "synonyms")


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
        raise BadKey(
            f"The {column} cell {str(cell)[:80]!r} could be one alias or several. "
            "Separate aliases with |, or write a JSON list."
        )
    return cell_pieces(value)
