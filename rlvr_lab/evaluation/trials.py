"""One evaluation on agent tasks, top to bottom. Trials run side by side, and each is written as it ends."""

import json
import threading
import weakref
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from rlvr_lab.agents import Episode, HarborTask, Trial, run_trial
from rlvr_lab.agents.agent import Oracle
from rlvr_lab.agents.environment import as_trial, solution_fault, unscored
from rlvr_lab.evaluation.agent_plan import AgentPlan, with_policy
from rlvr_lab.evaluation.gate import gate_agent_tasks
from rlvr_lab.evaluation.result import summarise
from rlvr_lab.evaluation.runner import Watch, begin, record_start
from rlvr_lab.evaluation.table import RolloutTable, Row
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.policy.protocol import ServerDown
from rlvr_lab.runs.digests import digest
from rlvr_lab.runs.folder import TRAJECTORIES
from rlvr_lab.sandbox import Machine, Sandbox, SandboxError
from rlvr_lab.verifiers import Score

_LIMITS = "a limit on tokens, turns or context"


def run_trials(plan: AgentPlan, out: Path, overlap: int | None, watch: Watch) -> None:
    """As `run_evaluation`."""
    conditions = plan.conditions()
    policy, writer = begin(plan, out, conditions)
    if writer.is_finished:
        return
    writer.meter.charge("start")
    audit = gate_agent_tasks(
        plan.tasks,
        conditions,
        sandbox=plan.sandbox,
        grading=plan.grading,
        network=plan.network,
        audit=plan.audit,
        earlier=writer.info["attestation"],
    )
    writer.meter.charge("audit")

    with writer.writing():
        table = RolloutTable(writer, [task.name for task in plan.tasks], plan.config.runs)
        tasks = [task.as_task() for task in plan.tasks]
        writer.write("tasks", map(asdict, tasks))
        writer.write("metrics", map(_timings, table.rows()))
        record_start(writer, plan, policy, audit)

        def keep(task: HarborTask, run: int, trial: Trial) -> None:
            row: Row = _row(task, run, trial) | {"wall_seconds": writer.meter.lap()["seconds"]}
            writer.write_file(row["trajectory"], json.dumps(trial.trajectory, indent=1) + "\n")
            table.add([row])
            writer.append("metrics", [_timings(row)])

        # Run by run, so that the tasks' first trials, which wait for their checks, start side by side.
        todo = sorted((run, task) for task, run in [*table.missing(), *table.lost])
        done, outage = len(table.settled), None
        watch(done, len(table.places))
        try:
            with closing(_Trials(plan, policy).finishing((plan.tasks[t], run) for run, t in todo)) as ended:
                for each in ended:
                    keep(*each)
                    watch(done := done + 1, len(table.places))
        except ServerDown as error:
            outage = error
            unsent = Score(None, "error", detail=str(error), retry=True)
            for task, run in table.missing() if plan.accept_unscored else ():
                keep(plan.tasks[task], run, _not_tried(plan.tasks[task], plan.agent.name, unsent))
        table.put_in_order()
        if not plan.accept_unscored:
            table.check_complete(outage)
        summary = summarise(table.rows(), tasks, plan.config, overlap, limit=_LIMITS)
        writer.update(summary=summary | {"warnings": [*summary["warnings"], *plan.cautions()]})


def _not_tried(task: HarborTask, agent: str, score: Score) -> Trial:
    episode = Episode(task)
    episode.score = score
    return as_trial(episode, agent)


def _row(task: HarborTask, run: int, trial: Trial) -> Row:
    return {"run": run, **trial_row(task, trial), "trajectory": f"{TRAJECTORIES}/{task.name}/{run}.json"}


def trial_row(task: HarborTask, trial: Trial) -> Row:
    turns = trial.turns
    return {
        "id": task.name,
        "prompt": task.instruction,
        "answer": None,
        "completion": "\n\n".join(turn.reply or turn.command or "" for turn in turns),
        **trial.score.to_dict(),
        "tokens": sum(turn.tokens for turn in turns),
        "truncated": trial.stop in ("turns", "context") or any(turn.truncated for turn in turns),
        "prompt_tokens": sum(turn.prompt_tokens for turn in turns),
        "context": max((turn.prompt_tokens + turn.tokens for turn in turns), default=0),
        "turns": len(turns),
        "stop": trial.stop,
        **{f"seconds/{phase}": seconds for phase, seconds in trial.seconds.items()},
        "sandbox_seconds": trial.sandbox_seconds,
    }


def _timings(row: Row) -> Row:
    phases = {name: value for name, value in row.items() if name.startswith("seconds/")}
    return {"attempts": 1, "seconds": sum(phases.values()), **phases}


class _Trials:
    def __init__(self, plan: AgentPlan, policy: Any) -> None:
        self.plan, self.agent = plan, with_policy(plan.agent, policy)
        self.server = policy if isinstance(policy, ServerPolicy) else None
        self.sandbox = _Stoppable(plan.sandbox)
        self.where: dict[str, Any] = {
            "sandbox": self.sandbox,
            "grading": plan.grading,
            "network": plan.network,
        }
        self.checking = {task.name: threading.Lock() for task in plan.tasks}
        self.faults: dict[str, Score | None] = {}

    def finishing(self, todo: Iterable[tuple[HarborTask, int]]) -> Generator[tuple[HarborTask, int, Trial]]:
        running: dict[Future[Trial], tuple[HarborTask, int]] = {}
        pool, waiting = ThreadPoolExecutor(self.plan.concurrency, "rlvr-lab trial"), iter(todo)
        try:
            while True:
                for each in islice(waiting, 2 * self.plan.concurrency - len(running)):
                    running[pool.submit(self.attempt, *each)] = each
                if not running:
                    return
                ended = wait(running, return_when=FIRST_COMPLETED).done
                for call in sorted(ended, key=lambda call: call.exception() is not None):
                    yield *running.pop(call), call.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self.sandbox.stop()  # Or Ctrl-C would wait for every agent's time limit.
            while self.server and not all(call.done() for call in running):
                self.server.close()
                wait(running, timeout=0.01)
            pool.shutdown()

    def attempt(self, task: HarborTask, run: int) -> Trial:
        plan = self.plan
        if isinstance(self.agent, Oracle):  # Its own trial is the check.
            trial = run_trial(task, self.agent, **self.where)
            fault = solution_fault(trial, task, plan.grading, plan.network)
            return trial if fault is None else unscored(trial, fault)
        with self.checking[task.name]:
            if task.name not in self.faults:
                self.faults[task.name] = self._fault_of(task)
        if score := self.faults[task.name]:
            return _not_tried(task, self.agent.name, score)
        seed = int(digest([plan.config.seed, task.name, run])[:8], 16)
        return run_trial(task, self.agent, seed=seed, **self.where)

    def _fault_of(self, task: HarborTask) -> Score | None:
        """As `oracle_fault`, with whether the fault may pass."""
        if not task.has_solution:
            return None
        trial = run_trial(task, "oracle", **self.where)
        fault = solution_fault(trial, task, self.plan.grading, self.plan.network)
        return None if fault is None else Score(None, "error", detail=fault, retry=trial.score.retry)


class _Stoppable:
    """A sandbox, perhaps the caller's, whose machines can be ended without closing it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.stopped, self.lock = sandbox, False, threading.Lock()
        self.machines: weakref.WeakSet[Machine] = weakref.WeakSet()

    def machine(self, *arguments: Any, **options: Any) -> Machine:
        if not self.stopped:
            machine = self.sandbox.machine(*arguments, **options)
            with self.lock:
                if not self.stopped:
                    self.machines.add(machine)
                    return machine
            machine.close()
        raise SandboxError("The evaluation was stopped.")

    def stop(self) -> None:
        with self.lock:
            self.stopped = True
        for machine in list(self.machines):
            machine.close()
