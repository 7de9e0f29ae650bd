"""From a trial's result.json to a Score, by our rule: what the agent can cause counts, and nothing else does.

Harbor's own mean leaves out a trial whose tests hung or wrote no reward, which an agent can bring about.
"""

import re
from collections.abc import Mapping
from typing import Any

from rlvr_lab.verifiers.score import Score, Status

Json = dict[str, Any]

STOPS = {
    "AgentTimeoutError": "time",
    "ContextWindowExceededError": "context",
    "ContextLengthExceededError": "context",
    "OutputLengthExceededError": "context",
    "OutputTokenExceededError": "context",
    "NonZeroAgentExitCodeError": "done",
    "AgentSafetyRefusalError": "done",
    "ContentPolicyViolationError": "done",
}
"""The agent's turn ended so, and the tests then graded what it had done."""
_NO_REWARD = {
    "VerifierTimeoutError",
    "RewardFileNotFoundError",
    "RewardFileEmptyError",
    "VerifierOutputParseError",
    "MemoryLimitExceededError",
    "SandboxLikelyOutOfMemoryError",
}
_TRANSFERS = {"AddTestsDirError", "DownloadVerifierDirError"}
_TIMEOUTS = {"AgentTimeoutError", "VerifierTimeoutError"}
_LARGEST = 1e12
_QUOTED_CHARACTERS = 200
_A_SCORE = re.compile(r"(?i)((total|final|task|overall)_)?(reward|score)")
_A_SHARE = re.compile(
    r"(?i)(is_)?(accuracy|acc|correct(ness)?|f1|pass(ed)?|success|solved|resolved|ok)(_rate)?"
)
"""Names that say more is better. Past 1, such a figure is a count."""


def steps_of(trial: Json) -> list[Json]:
    """A task of several steps records its phases and exceptions in each."""
    return [trial, *(trial.get("step_results") or ())]


def exceptions_of(trial: Json) -> list[Json]:
    return [step["exception_info"] for step in steps_of(trial) if step.get("exception_info")]


def counted(parts: Mapping[str, float], key: str | None) -> float | None:
    """The entry that the user named, or else `reward`, or else a lone score. None if that settles nothing.

    Never their mean: beside the verdict, tests write counts and timings.
    """
    if key is None and len(parts) == 1:
        [(name, value)] = parts.items()
        if _A_SCORE.fullmatch(name) or (_A_SHARE.fullmatch(name) and 0 <= value <= 1):
            return value
    return parts.get(key or "reward", parts.get("reward"))


def ambiguous(parts: Mapping[str, float], key: str | None, how: str) -> Score:
    """For entries of which none is `counted`. `how` says where to name one."""
    names = f"{list(parts)!a:.200}"
    detail = f"The tests wrote {names} to reward.json, and none is called {key or 'reward'!a}."
    return Score(None, "error", detail=f"{detail} Name the one that counts {how}.", parts=dict(parts))


def score_trial(trial: Json, key: str | None = None) -> Score:
    raised, rewards = exceptions_of(trial), (trial["verifier_result"] or {}).get("rewards")
    began = any(step.get("agent_execution") or step.get("verifier") for step in steps_of(trial))
    said = " ".join(map(_quoted, raised))
    if not began and not rewards:
        return Score(None, "error", detail=f"The agent never started. {said}".strip())
    if (trial["config"].get("verifier") or {}).get("disable"):
        return Score(None, "error", detail="The job ran with its verifier turned off.")
    if faults := [each for each in raised if not _counts(each, trial, graded=bool(rewards))]:
        return Score(None, "error", detail=_quoted(faults[0]))

    names = {each["exception_type"] for each in raised}
    failed: Status = "timeout" if names & _TIMEOUTS else "fail"
    # Harbor keeps only a step's first exception, so tests that hung after the agent's timeout leave no trace.
    if not rewards or not all(abs(value) <= _LARGEST for value in rewards.values()):  # NaN fails too.
        return Score(0.0, failed, detail=f"The tests gave no reward. {said}".strip())
    parts = {name: float(value) for name, value in rewards.items()}
    if (reward := counted(parts, key)) is None:
        return ambiguous(parts, key, "after the job's folder, as JOB#NAME")
    status: Status = "pass" if reward >= 1 else "partial" if reward > 0 else failed
    detail = f"The tests gave {reward:g}. {said}".strip()
    return Score(reward, status, detail=detail, parts=parts if len(parts) > 1 else {})


def _counts(exception: Json, trial: Json, *, graded: bool) -> bool:
    """Whether a trial in which the agent ran still counts after this."""
    name = exception["exception_type"]
    if name in STOPS or name in _NO_REWARD:
        return True
    # Tests that cannot be run in the agent's own machine are its doing: it may have wrecked that.
    tested = any(step.get("verifier") for step in steps_of(trial))
    in_its_machine = tested and trial.get("verifier_environment_mode") != "separate"
    if name in _TRANSFERS:
        return in_its_machine
    # Harbor marks the faults of sandboxes and of model servers, unless the job told it to mark otherwise.
    unmarked = (exception.get("policy") or {}).get("has_valid_reward") and not exception.get(
        "policy_override"
    )
    return bool(unmarked) and (graded or in_its_machine)


def _quoted(exception: Json) -> str:
    """A long message has its cause at the end."""
    text = " ".join("".join(c if c.isprintable() else " " for c in exception["exception_message"]).split())
    cut = "..." * (len(text) > _QUOTED_CHARACTERS)
    return f"Harbor's {exception['exception_type']}: {cut}{text[-_QUOTED_CHARACTERS:]}"
