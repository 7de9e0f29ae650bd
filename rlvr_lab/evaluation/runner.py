"""One evaluation, top to bottom."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.agent_plan import AgentPlan
from rlvr_lab.evaluation.attempts import attempts, batch_rows
from rlvr_lab.evaluation.gate import gate
from rlvr_lab.evaluation.models import attest_model, is_local, load_model, model_name
from rlvr_lab.evaluation.origin import find_origin
from rlvr_lab.evaluation.plan import Plan
from rlvr_lab.evaluation.result import not_countable, summarise
from rlvr_lab.evaluation.table import RolloutTable
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.policy.dialects import failed
from rlvr_lab.policy.protocol import ServerDown
from rlvr_lab.printed import notice, printable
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
    too_long = _too_long(plan, policy) if is_local(policy) else {}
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

    with writer.writing():
        _check_order(plan, out)
        table = RolloutTable(writer, [task.id for task in plan.tasks], plan.config.runs)
        writer.write("tasks", map(asdict, plan.tasks))
        record_start(writer, plan, policy, audit)
        batches = attempts(policy, plan.tasks, plan.verifier, plan.config, table, too_long)
        done, outage = len(table.settled), None
        watch(done, len(table.places))
        try:
            with closing(batches):
                for rows, timings in batches:
                    table.add(rows)
                    writer.append("metrics", [timings | writer.meter.counts()])
                    done += len(rows)
                    watch(done, len(table.places))
        except ServerDown as error:
            outage = error
            if plan.accept_unscored:
                unsent = dict.fromkeys(table.missing(), failed(str(error), unavailable=True))
                table.add(batch_rows(unsent, plan.tasks, plan.verifier))
        table.put_in_order()
        if not plan.accept_unscored:
            table.check_complete(outage)
        writer.update(summary=summarise(table.rows(), plan.tasks, plan.config, overlap))


def _too_long(plan: Plan, policy: Any) -> dict[int, str]:
    """Why a task does not fit the model, by its index. If none fits, the settings are wrong."""
    found = {}
    for index, task in enumerate(plan.tasks):
        tokens = policy.encode(policy.render(plan.config.messages(task)))
        try:
            policy.check_fits(f"The prompt of task {task.id!r}", tokens, plan.config.max_tokens)
        except InputError as overflow:
            found[index] = str(overflow)
    if len(found) == len(plan.tasks):
        raise InputError(found[0])
    return found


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
        try:
            policy.check()
        except ServerDown:
            # A run whose server is gone for good can still be finished.
            if not (plan.accept_unscored and (out / "run.json").exists()):
                raise
    return policy, writer


def record_start(writer: RunWriter, plan: Plan | AgentPlan, policy: Any, audited: dict[str, Any]) -> None:
    if (audit := audited["audit"]) and not audit["countable"]:
        print(printable(f"WARNING  {not_countable(audit)}"), file=sys.stderr)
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


def _check_order(plan: Plan, out: Path) -> None:
    """A task's samples depend on its place in the list."""
    file = out / "tasks.jsonl"
    for number, (task, (row, _)) in enumerate(zip(plan.tasks, read_rows(file), strict=False), start=1):
        if row.get("id") != task.id:
            raise InputError(
                f"{file}, row {number} is not the one that belongs there. Repeat the tasks in their old order, "
                "restore the file, or name another output folder."
            )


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
