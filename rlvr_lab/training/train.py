"""`train` and `preflight`. Bad input is refused here, before the seconds that it takes to import torch."""

import gc
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError, whole_number
from rlvr_lab.evaluation.plan import count_overlap
from rlvr_lab.policy.hub import check_model
from rlvr_lab.runs import Run, RunWriter, load_run
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.training.arguments import plan_for
from rlvr_lab.training.config import MAY_CHANGE_ON_RESUME
from rlvr_lab.training.launch import in_processes
from rlvr_lab.training.metrics import Thresholds
from rlvr_lab.training.preflight import Preflight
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
    audit: bool | None = None,
    allow_overlap: bool = False,
    accept_unscored: bool = False,
    processes: int = 1,
    thresholds: Thresholds | None = None,
    watch: Callable[[Run], None] | None = None,
    **settings: Any,
) -> Run:
    """Train with GRPO, write the run folder `out`, and leave a loadable model in `out/model`.

    Whatever is not given comes from the profile's recipe, and `settings` are the fields of `TrainConfig`.
    `tasks` and `heldout` are anything that `load_tasks` reads; `holdout` splits a fraction off `tasks` instead.
    `sandbox` is where the verifier `code`, or a reward of yours that executes text, runs the rollouts.
    With Harbor tasks a rollout is an episode of the shell agent, and only the model's own tokens are trained on.
    `settings` then include `max_turns`, `grading`, `network`, `concurrency` and `pass_env`.
    With `strict`, a set-up that preflight finds unable to learn raises `CannotLearn`, and nothing is written.
    The verifier is audited on the held-out tasks, as in `evaluate`. `audit` says always or never.
    Held-out tasks that `model` was trained on in an earlier run are refused, unless `allow_overlap` is set.
    An outage of the reward stops the run, to be resumed. With `accept_unscored` it goes on without those rows.
    `processes` shares each batch out among that many processes on this machine, with a GPU each if there are any.
    `watch` is called with the run after each step, in place of the progress lines on standard error.
    Repeat the call to resume a run that was interrupted or killed. A finished one is returned as it is.
    """
    if not isinstance(thresholds, Thresholds | None):
        raise InputError(f"thresholds is {thresholds!r}. Write it as Thresholds(no_signal=0.8).")
    given: dict[str, Any] = {
        "profile": profile,
        "tasks": tasks,
        "verifier": verifier,
        "heldout": heldout,
        "holdout": holdout,
    }
    given |= {"fields": fields, "sandbox": sandbox}
    if not isinstance(audit, bool | None):
        raise InputError(f"audit is {audit!r:.40}. Give True, False or None.")
    plan = replace(plan_for(**given, settings=settings), accept_unscored=accept_unscored)
    overlap = count_overlap(plan.config.model, plan.heldout, allow_overlap) if plan.heldout else None
    may_change = (*MAY_CHANGE_ON_RESUME, "conditions", "audit")
    writer = RunWriter(Path(out).expanduser(), "train", *plan.record(), may_change=may_change)
    writer.info |= {"overlap": overlap} if overlap else {}
    check_model(plan.config.model)
    if whole_number("processes", processes, 1, 1024) > 1:
        plan.config.rollouts_per_update(processes)
        given |= {"strict": strict, "allow_overlap": allow_overlap, "thresholds": thresholds, "watch": watch}
        in_processes(
            processes, partial(train, out, audit=audit, accept_unscored=accept_unscored, **given, **settings)
        )
        return load_run(writer.path)
    from rlvr_lab.training.trainer import run_training

    try:
        return run_training(
            plan, writer, strict=strict, audit=audit, thresholds=thresholds, watch=watch or Progress()
        )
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
    from rlvr_lab.training.trainer import run_preflight

    return run_preflight(plan)
