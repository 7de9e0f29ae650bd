"""`train` and `preflight`. Bad input is refused here, before the seconds that it takes to import torch."""

import gc
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.policy.hub import check_model
from rlvr_lab.runs import Run, RunWriter
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.training.config import MAY_CHANGE_ON_RESUME
from rlvr_lab.training.episode_plan import plan_for
from rlvr_lab.training.forecast import Preflight
from rlvr_lab.training.health import Thresholds
from rlvr_lab.training.progress import Progress


def train(
    out: str | Path,
    *,
    tasks: Any = None,
    verifier: Any = None,
    profile: str | None = None,
    heldout: Any = None,
    holdout: float | None = None,
    fields: Mapping[str, str] | None = None,
    sandbox: str | Sandbox | None = None,
    strict: bool = False,
    thresholds: Thresholds | None = None,
    watch: Callable[[Run], None] | None = None,
    **settings: Any,
) -> Run:
    """Train with GRPO, write the run folder `out`, and leave a loadable model in `out/model`.

    Whatever is not given comes from the profile's recipe, and `settings` are the fields of `TrainConfig`.
    `tasks` and `heldout` are anything that `load_tasks` reads; `holdout` splits a fraction off `tasks` instead.
    `sandbox` is where the verifier `code` runs the rollouts.
    With Harbor tasks a rollout is an episode of the shell agent, and only the model's own tokens are trained on.
    `settings` then include `max_turns`, `grading`, `network`, `concurrency` and `pass_env`.
    With `strict`, a set-up that preflight finds unable to learn raises `CannotLearn`, and nothing is written.
    `watch` is called with the run after each step, in place of the progress lines on standard error.
    Repeat the call to resume a run that was interrupted or killed. A finished one is returned as it is.
    """
    if not isinstance(thresholds, Thresholds | None):
        raise InputError(f"thresholds is {thresholds!r}. Write it as Thresholds(no_signal=0.8).")
    plan = plan_for(
        profile=profile,
        tasks=tasks,
        verifier=verifier,
        heldout=heldout,
        holdout=holdout,
        fields=fields,
        sandbox=sandbox,
        settings=settings,
    )
    may_change = (*MAY_CHANGE_ON_RESUME, "conditions")
    writer = RunWriter(Path(out).expanduser(), "train", *plan.record(), may_change=may_change)
    check_model(plan.config.model)
    from rlvr_lab.training.runner import run_training

    try:
        return run_training(plan, writer, strict=strict, thresholds=thresholds, watch=watch or Progress())
    except KeyboardInterrupt as interrupt:
        # Jupyter keeps the last traceback, whose frames would hold the model and optimiser beside the resumed run's.
        traceback.clear_frames(interrupt.__traceback__)
        raise
    finally:
        gc.collect()  # The trainer is full of cycles, and holds gigabytes.


def preflight(
    *,
    tasks: Any = None,
    verifier: Any = None,
    profile: str | None = None,
    heldout: Any = None,
    holdout: float | None = None,
    fields: Mapping[str, str] | None = None,
    sandbox: str | Sandbox | None = None,
    **settings: Any,
) -> Preflight:
    """Sample a few groups as `train` would, and report whether it can learn. Nothing is trained or written."""
    plan = plan_for(
        profile=profile,
        tasks=tasks,
        verifier=verifier,
        heldout=heldout,
        holdout=holdout,
        fields=fields,
        sandbox=sandbox,
        settings=settings,
    )
    check_model(plan.config.model)
    from rlvr_lab.training.runner import run_preflight

    return run_preflight(plan)
