"""What a verifier says about one completion."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, get_args

Status = Literal["pass", "partial", "fail", "no_answer", "timeout", "error"]
STATUSES: tuple[Status, ...] = get_args(Status)

_COLOURS = {"pass": "#009E73", "partial": "#0072B2", "error": "#CC79A7"}


@dataclass(frozen=True)
class Score:
    """A reward, and the reason for it.

    Wrong is not the same as unscored. Whatever the model can cause earns a number and counts.
    Only a fault of the task or of the infrastructure is an `error`, and only then is `reward` None.
    """

    reward: float | None
    status: Status
    extracted: str | None = None
    detail: str = ""
    parts: dict[str, float] = field(default_factory=dict)
    """For a combined reward, what each named component gave before weighting."""
    retry: bool = False
    """True for an `error` from a passing fault, such as an outage, so that it is worth trying again."""
    exception: str | None = None
    """The type of the exception, if the reward raised one, whether or not the completion was scored."""
    crashed: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"status must be one of {', '.join(STATUSES)}, not {self.status!r}")
        if (self.reward is None) != (self.status == "error"):
            raise ValueError(
                f"reward is None exactly when status is 'error' (got {self.reward}, {self.status!r})"
            )

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    def to_dict(self) -> dict[str, Any]:
        """The keys of a graded row. `parts`, `retry` and `exception` appear only when set."""
        row = {
            "reward": self.reward,
            "status": self.status,
            "extracted": self.extracted,
            "detail": self.detail,
        }
        optional = {"parts": dict(self.parts), "retry": self.retry, "exception": self.exception}
        return row | {key: value for key, value in optional.items() if value}

    def _repr_html_(self) -> str:
        # <code> keeps MathJax away from the model's text, as escape() keeps the browser away.
        reward = "no reward" if self.reward is None else f"reward {self.reward:g}"
        read = "" if self.extracted is None else f" · read <code>{escape(self.extracted)}</code>"
        return (
            f'<div style="border-left:4px solid {_COLOURS.get(self.status, "#D55E00")};padding:2px 10px">'
            f"<b>{self.status}</b> · {reward}{read}<br>"
            f'<code style="font-family:inherit;background:none;padding:0">{escape(self.detail)}</code></div>'
        )
