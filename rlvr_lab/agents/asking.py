"""Asking a policy for one reply, and telling whose fault it is when none comes."""

import threading
from contextlib import nullcontext
from time import perf_counter

from rlvr_lab.agents.episode import Episode
from rlvr_lab.errors import InputError
from rlvr_lab.policy import Completion, Policy, ServerPolicy
from rlvr_lab.policy.dialects import OVERFLOW
from rlvr_lab.runs.digests import digest
from rlvr_lab.tasks import Message

_ONE_AT_A_TIME = threading.Lock()
"""A model in this process is not safe to call from two threads."""


class NoReply(RuntimeError):
    """The policy failed, and not through anything that the agent did."""

    def __init__(self, why: str, *, retry: bool = False) -> None:
        super().__init__(why)
        self.retry = retry


def ask(
    policy: Policy,
    messages: list[Message],
    episode: Episode,
    *,
    max_tokens: int,
    temperature: float,
    seed: int,
) -> Completion | None:
    """None if the agent's own turns have filled the context. Waiting for a busy policy is not the agent's time."""
    seed = int(digest([seed, len(episode.turns)])[:8], 16) >> 1
    with nullcontext() if isinstance(policy, ServerPolicy) else _ONE_AT_A_TIME:
        began = perf_counter()
        try:
            [[reply]] = policy.sample(
                [list(messages)], max_tokens=max_tokens, temperature=temperature, seed=seed
            )
        except InputError as error:
            if not OVERFLOW.search(str(error)):
                raise
            reply = Completion("", 0, False, error=str(error))
        finally:
            episode.seconds["model"] += perf_counter() - began
    if reply.error is None:
        return reply
    if episode.turns and OVERFLOW.search(reply.error) and not reply.unavailable:
        episode.stop = "context"
        return None
    raise NoReply(f"The model gave no reply. {reply.error}", retry=reply.retry)
