"""The control experiment: is the gain from your reward more than a meaningless one gives, or a better prompt?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.experiments.sweep import sweep
from rlvr_lab.experiments.sweep_plan import read_config
from rlvr_lab.experiments.sweep_results import BASE, BEST_PROMPT, Sweep
from rlvr_lab.printed import Printed
from rlvr_lab.stats import Comparison

CONTROLS = {
    BASE: "the untrained model",
    "random": "a random reward",
    "format": "a format-only reward",
    BEST_PROMPT: "the untrained model's best prompt",
}


@dataclass(frozen=True, repr=False)
class Controls(Printed):
    sweep: Sweep
    comparisons: dict[str, dict[str, Comparison | None]]
    """For each model, your reward against each control. None where either has no finished run."""

    @property
    def exceeds(self) -> bool:
        """Whether it is `better` than every control on every model. A claim that needs them all needs no correction."""
        return all(
            each and each.verdict == "better" for its in self.comparisons.values() for each in its.values()
        )

    def __repr__(self) -> str:
        head = (
            "Your reward beats every control, on every model."
            if self.exceeds
            else "Your reward has not been shown to beat every control."
        )
        return "\n\n".join([head, *(_conclusion(name, its) for name, its in self.comparisons.items())])


def control_experiment(
    out: str | Path,
    *,
    models: Sequence[Any],
    tasks: Any = None,
    verifier: Any = None,
    seeds: Sequence[int] = (0, 1, 2),
    ray: str | None = None,
    watch: Callable[[str], None] | None = None,
    **settings: Any,
) -> Controls:
    """Train each model on `verifier`, on a random reward and on a format-only one, and compare them on held-out tasks.

    `models` should be of two families or more. `settings` are any other keys of a sweep's config. It is a sweep, so
    repeat the call to resume it.
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise InputError("Give a list of two models or more, from different families. For one, use sweep.")
    if not isinstance(seeds, list | tuple | range) or len(seeds) < 2:
        raise InputError("Give a list of two seeds or more: a verdict on a reward needs several runs of it.")
    if fixed := settings.keys() & {"rewards", "best_prompt"}:
        raise InputError(f"The controls set {min(fixed)} themselves. Leave it out, or use sweep.")
    given = {"models": models, "tasks": tasks, "verifier": verifier, "seeds": list(seeds), **settings}
    config = {"rewards": ["truth", "random", "format"], "best_prompt": True, **given}
    done = sweep(config, out, ray=ray, watch=watch)
    names = [model.name for model in read_config(config).models]  # The folder may hold others.
    return Controls(done, {m: {c: done.compare(m, "truth", against=c) for c in CONTROLS} for m in names})


def _conclusion(model: str, comparisons: dict[str, Comparison | None]) -> str:
    verdicts = {name: each.verdict if each else "missing" for name, each in comparisons.items()}
    unbeaten = [CONTROLS[name] for name, verdict in verdicts.items() if verdict != "better"]
    if set(verdicts.values()) - {"better", "worse", "inconclusive"}:
        summary = "some comparisons could not be made, so there is no conclusion yet."
    elif verdicts[BASE] == "worse":
        summary = "training on your reward made it worse."
    elif verdicts[BASE] != "better":
        summary = "too little training to tell. It has not clearly gained, so the controls say nothing yet."
    elif unbeaten:
        summary = f"it gains, but not clearly more than with {' or '.join(unbeaten)}."
    else:
        summary = "it gains, and by more than any control explains."
    lines = (f"  Against {CONTROLS[name]}: {_figures(each)}" for name, each in comparisons.items())
    return "\n".join([f"{model}: {summary}", *lines])


def _figures(found: Comparison | None) -> str:
    if found is None:
        return "its runs did not finish."
    if found.delta is None or found.low is None or found.high is None:
        return " ".join([f"{found.verdict}.", *found.differences.values(), *found.notes[:1]])
    return f"{found.verdict}, {found.delta:+.3f} (95% interval {found.low:+.3f} to {found.high:+.3f})."
