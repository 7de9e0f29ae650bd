"""The format verifier: read the blocks here, and send patterns and schemas to workers."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import task_value
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.endings import without_end_tokens
from rlvr_lab.verifiers.format.blocks import THINKING, Malformed, count_boxes, read_box, read_tags, tags_in
from rlvr_lab.verifiers.math.extraction import MAX_COMPLETION_CHARS
from rlvr_lab.verifiers.score import Score
from rlvr_lab.verifiers.workers import Outcome, WorkerPool

_POOL = WorkerPool("rlvr_lab.verifiers.format.checks")
_SOUND: set[int] = set()  # Hashes of the schemas that a worker has found sound.
_SCHEMA_SECONDS = 10
_PASS = Score(1.0, "pass", detail="The reply has the right form.")

Rules = dict[str, str]
"""From a job in `checks.py` to its pattern, or its schema as JSON text."""


@dataclass(frozen=True, kw_only=True)
class FormatVerifier(Verifier):
    """Pays 1 when the reply has the right form, whether or not its answer is right.

    tags: blocks that must come once each and in order, such as `("think", "answer")`.
    box: there must be one `\\boxed{...}`, outside the thinking.
    pattern: a regular expression that the text must match from start to end.
    schema: a JSON Schema that the text must meet.
    opened: whether the chat template has written the first tag. None allows either for `<think>`.
    timeout: the seconds that a pattern or a schema may take on one reply.

    Each of the first four looks inside what the one before it found. With none of them, a task's own `schema`
    or `pattern` applies, and a task with neither wants one answer, in `<answer>` tags or in a box.
    """

    tags: Sequence[str] = ()
    box: bool = False
    pattern: str | None = None
    schema: Any = None
    opened: bool | None = None
    timeout: float = 2.0

    name = "format"
    purpose = "format"

    def __post_init__(self) -> None:
        tags = (self.tags,) if isinstance(self.tags, str) else tuple(self.tags)
        if len(set(tags)) < len(tags) or not all(re.fullmatch(r"[\w-]+", str(tag)) for tag in tags):
            raise InputError(f'tags is {self.tags!r}. Give each name once, as in ("think", "answer").')
        if set(tags[1:]) & set(THINKING):
            raise InputError(f"tags is {self.tags!r}. Put the thinking first.")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 3600:
            raise InputError(f"timeout is {self.timeout!r}. Give seconds, above 0 and at most 3600.")
        object.__setattr__(self, "tags", tags)
        if len(_rules(self.pattern, self.schema)) < (self.pattern is not None) + (self.schema is not None):
            raise InputError("The pattern or the schema is blank. Fill it in, or leave it out.")

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"tags": list(self.tags)}

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        rules = [self._rules_of(task) for task in tasks]
        faults = _schema_faults(
            {r["match_schema"] for r in rules if isinstance(r, dict) and "match_schema" in r}
        )
        scores: list[Score] = []
        waiting: dict[str, dict[tuple[str, str], list[int]]] = {"match_pattern": {}, "match_schema": {}}
        for row, (completion, task, own) in enumerate(zip(completions, tasks, rules, strict=True)):
            if isinstance(own, str) or own.get("match_schema") in faults:
                scores.append(
                    Score(None, "error", detail=own if isinstance(own, str) else faults[own["match_schema"]])
                )
            elif not (reply := without_end_tokens(completion).strip()):
                scores.append(Score(0.0, "no_answer", detail="The reply is empty."))
            else:
                try:
                    text = self._read(reply, task, own)
                except Malformed as fault:
                    scores.append(Score(0.0, "fail", detail=str(fault)))
                    continue
                scores.append(_PASS)
                for job, rule in own.items():
                    waiting[job].setdefault((rule, text), []).append(row)
        for job, asked in waiting.items():
            for rows, outcome in zip(
                asked.values(), _POOL.map(job, list(asked), timeout=self.timeout), strict=True
            ):
                for row in rows:
                    scores[row] = _from_worker(outcome) if scores[row].passed else scores[row]
        return scores

    def _rules_of(self, task: Task) -> Rules | str:
        """The rules for this task, or in words what is wrong with them."""
        try:
            if self.tags or self.box or self.pattern is not None or self.schema is not None:
                return _rules(self.pattern, self.schema)
            return _rules(task_value(task, "pattern"), task.schema)
        except InputError as error:
            return str(error)

    def _read(self, reply: str, task: Task, rules: Rules) -> str:
        """The text that the rules apply to."""
        if len(reply) > MAX_COMPLETION_CHARS:
            raise Malformed(f"The reply has over {MAX_COMPLETION_CHARS:,} characters, so it was not read.")
        tags, opened = self.tags, self.opened
        if opened is None and _ends_with_tag(task, tags[0] if tags else "think"):
            opened = True
        if opened and not tags:
            tags = ("think",)
        if self.tags or self.box:
            text = read_tags(reply, tags, opened)
            return read_box(text) if self.box else text
        if rules:
            # A pattern may spell out the thinking itself, and a JSON string may mention a tag.
            whole = "think>" in rules.get("match_pattern", "") or (
                reply[0] in '{["' and reply[-1] in '}]"' and not opened
            )
            return reply if whole else read_tags(reply, tags, opened)
        text = read_tags(reply, tags, opened)
        if tags_in(text, ["answer"]):
            answer = read_tags(text, ["answer"], False)
            return read_box(text) if count_boxes(text) else answer
        if not count_boxes(text):
            raise Malformed(r"The reply has neither <answer> tags nor a \boxed{...}, outside its thinking.")
        return read_box(text)


def _ends_with_tag(task: Task, name: str) -> bool:
    """Whether the prompt starts the model's turn for it. A user's message that ends so only mentions the tag."""
    text = task.prompt
    if isinstance(text, list):
        text = str(text[-1].get("content")) if text and text[-1].get("role") == "assistant" else ""
    return text.rstrip().endswith(f"<{name}>")


def _rules(pattern: Any, schema: Any) -> Rules:
    rules = {}
    if pattern is not None and str(pattern).strip():
        try:
            re.compile(pattern + "")
        except TypeError:
            raise InputError(f"The pattern is {pattern!r:.80}. Give a regular expression as text.") from None
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"The pattern is not a regular expression: {error}. Mend it.") from None
        rules["match_pattern"] = pattern
    if schema is not None and not (isinstance(schema, str) and not schema.strip()):
        try:
            rules["match_schema"] = json.dumps(json.loads(schema) if isinstance(schema, str) else schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The schema is not JSON: {error}. Write it with json.dumps.") from None
    return rules


def _schema_faults(schemas: set[str]) -> dict[str, str]:
    unseen = [schema for schema in schemas if hash(schema) not in _SOUND]
    outcomes = _POOL.map("schema_fault", [(schema,) for schema in unseen], timeout=_SCHEMA_SECONDS)
    faults = {}
    for schema, outcome in zip(unseen, outcomes, strict=True):
        if outcome.status != "done":
            faults[schema] = f"The schema could not be checked: {outcome.detail}."
        elif outcome.value:
            faults[schema] = f"The schema {outcome.value}."
        else:
            _SOUND.add(hash(schema))
    return faults


def _from_worker(outcome: Outcome) -> Score:
    if outcome.status == "exhausted":
        return Score(0.0, "timeout", detail=f"Checking the reply {outcome.detail}.")
    if outcome.status == "broken":
        return Score(None, "error", detail=f"The format worker failed: {outcome.detail}.", retry=True)
    return Score(0.0, "fail", detail=outcome.value) if outcome.value else _PASS
