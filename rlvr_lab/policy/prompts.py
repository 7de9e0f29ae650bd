"""What the policy is shown. It is built from the task's prompt alone, so the reference answer cannot leak in."""

from collections.abc import Sequence

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Message, Prompt

PLACEHOLDER = "{prompt}"

Examples = Sequence[Sequence[str]]
"""Pairs of a question and a completion to imitate."""


def as_messages(
    prompt: Prompt, *, system: str | None = None, template: str | None = None, examples: Examples = ()
) -> list[Message]:
    """The prompt as a chat.

    `system` replaces any system message. `examples` come next, as earlier turns of the chat.
    `template` wraps their questions and the prompt's last one. Only `{prompt}` is special in it, so
    `\\boxed{}` needs no escaping.
    """
    template = PLACEHOLDER if template is None else template
    if PLACEHOLDER not in template:
        raise InputError(
            f"The template {template!r} has no place for the question. Write {PLACEHOLDER} where it should go."
        )
    if not isinstance(examples, list | tuple) or not all(map(_is_pair, examples)):
        raise InputError("examples must be a list of pairs of text: [(question, completion), ...].")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    opening = [message for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    for asked in [message for message in turns if message["role"] == "user"][-1:]:
        asked["content"] = template.replace(PLACEHOLDER, asked["content"])
    shown = [
        {"role": role, "content": text}
        for question, completion in examples
        for role, text in (("user", template.replace(PLACEHOLDER, question)), ("assistant", completion))
    ]
    return [*(opening if system is None else [{"role": "system", "content": system}]), *shown, *turns]


def _is_pair(example: object) -> bool:
    return (
        isinstance(example, list | tuple) and len(example) == 2 and all(isinstance(x, str) for x in example)
    )
