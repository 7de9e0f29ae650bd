"""One evaluation, top to bottom."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.agent_plan import AgentPlan
from rlvr_lab.evaluation.attempts import attempts
from rlvr_lab.evaluation.gate import gate
from rlvr_lab.evaluation.models import attest_model, is_local, load_model, model_name
from rlvr_lab.evaluation.origin import find_origin
from rlvr_lab.evaluation.plan import Plan
from rlvr_lab.evaluation.summary import not_countable, summarise
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.printed import notice
from rlvr_lab.runs import RunWriter
from rlvr_lab.runs.folder import read_rows
from rlvr_lab.runs.meter import Meter

KIND = "evaluation"
Watch = Callable[[int, int], None]
_QUIET_SECONDS = 5


def run_evaluation(plan: Plan, out: Path, overlap: int | None, watch: Watch) -> None:
    """A finished evaluation of the same weights under the same conditions is left as it is."""
    conditions = plan.conditions()
    policy, writer = begin(plan, out, conditions)
    if writer.is_finished:
        return
    if is_local(policy):
        for task in plan.tasks:
            tokens = policy.encode(policy.render(plan.config.messages(task)))
            policy.check_fits(f"The prompt of task {task.id!r}", tokens, plan.config.max_tokens)

    writer.meter.charge("start")

    audit = gate(
        plan.verifier,
        plan.tasks,
        conditions,
        system=plan.config.system,
        template=plan.config.template,
        audit=plan.audit,
        earlier=writer.info["attestation"],
    )
    writer.meter.charge("audit")

    total = len(plan.tasks) * plan.config.runs
    with writer.writing():
        done = _rows_kept(plan, writer)
        writer.write("tasks", map(asdict, plan.tasks))
        record_start(writer, plan, policy, audit)
        watch(done, total)
        with closing(attempts(policy, plan.tasks, plan.verifier, plan.config, done=done)) as batches:
            for rows, timings in batches:
                writer.append("rollouts", rows)
                writer.append("metrics", [timings | writer.meter.counts()])
                done += len(rows)
                watch(done, total)
        written = (row for row, _ in read_rows(out / "rollouts.jsonl"))
        writer.update(summary=summarise(written, plan.config, overlap))


def begin(plan: Plan | AgentPlan, out: Path, conditions: dict[str, Any]) -> tuple[Any, RunWriter]:
    """The policy, loaded or seen to answer, and the folder's writer. Nothing is written yet."""
    policy: Any = plan.model
    meter = Meter()
    if policy is not None and not hasattr(policy, "sample"):
        policy = load_model(model_name(policy), plan.device, plan.chat_template_kwargs)
    attestation = {"conditions": conditions, **attest_model(policy), "audit": None}
    writer = RunWriter(out, KIND, plan.record(), attestation, may_change=("audit",), meter=meter)
    if writer.is_finished:
        notice(writer.already_finished())
    elif isinstance(policy, ServerPolicy):
        policy.check()
    return policy, writer


def record_start(writer: RunWriter, plan: Plan | AgentPlan, policy: Any, audited: dict[str, Any]) -> None:
    if (audit := audited["audit"]) and not audit["countable"]:
        print(f"WARNING  {not_countable(audit)}", file=sys.stderr)
    origin = None if plan.model is None else find_origin(model_name(plan.model))
    machine: dict[str, Any] = {"concurrency": plan.concurrency} if isinstance(plan, AgentPlan) else {}
    if is_local(policy):
        machine |= {"device": policy.device.name, "parameters": policy.model.num_parameters()}
    writer.meter.charge("start")
    writer.update(
        attestation=writer.info["attestation"] | audited,
        training=origin and {"run": origin.run, "step": origin.step, "seed": origin.seed},
        machine=machine or None,
    )


def _rows_kept(plan: Plan, writer: RunWriter) -> int:
    writer.drop_torn_lines()
    file, expected = writer.path / "rollouts.jsonl", product(plan.tasks, range(plan.config.runs))
    done = 0
    for done, (row, _) in enumerate(read_rows(file), start=1):
        task, run = next(expected, (None, None))
        if task is None or (row.get("id"), row.get("run")) != (task.id, run):
            raise InputError(
                f"{file}, row {done} is not the one that belongs there. Repeat the tasks in their old order, "
                "restore the file, or name another output folder."
            )
    return done


class Progress:
    """A line on standard error every few seconds. A quick evaluation says nothing."""

    def __init__(self) -> None:
        self.first: int | None = None

    def __call__(self, done: int, total: int) -> None:
        now = monotonic()
        if self.first is None:
            self.first, self.started, self.said = done, now, now
            if done:
                notice(f"Resuming after {done} of {total} attempts.")
        elif now - self.said > _QUIET_SECONDS and done > self.first:
            left = (now - self.started) / (done - self.first) * (total - done)
            print(f"{done}/{total} attempts ({left / 60:.1f} min left)", file=sys.stderr, flush=True)
            self.said = now
