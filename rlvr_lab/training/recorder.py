"""Stands between TRL and the run folder: hands out rewards, and writes down each step as it ends."""

import json
import time
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from rlvr_lab.policy.local import LocalPolicy
from rlvr_lab.runs import Run, RunWriter
from rlvr_lab.runs.folder import TRAJECTORIES, read_rows
from rlvr_lab.training import checkpoints
from rlvr_lab.training.health import Thresholds, alerts
from rlvr_lab.training.plan import Plan
from rlvr_lab.training.rollouts import Row, describe, stop_on_outage
from rlvr_lab.training.stopping import LastStep, interrupts_held

_FROM_TRL = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "entropy": "entropy",
    "kl": "kl",
    "clip_fraction": "clip_ratio/region_mean",
    "learning_rate": "learning_rate",
}


class Recorder(TrainerCallback):
    """Every process has one. Only the first process's has a `writer`."""

    trainer: Any

    def __init__(
        self,
        plan: Plan,
        policy: LocalPolicy,
        writer: RunWriter | None,
        thresholds: Thresholds | None,
        watch: Callable[[Run], None],
        measured: int | None,
    ) -> None:
        """`measured` is the step that training starts from, if its held-out point is in the folder."""
        self.measured = measured
        self.plan, self.policy, self.writer, self.thresholds, self.watch = (
            plan,
            policy,
            writer,
            thresholds,
            watch,
        )
        self.history = [row for row, _ in read_rows(writer.path / "metrics.jsonl")] if writer else []
        self.rows: list[Row] = []
        self.logs: list[dict[str, float]] = []
        self.started = 0.0
        self.last_step = LastStep()

    def reward(self, task: list[int], **from_trl: Any) -> list[float | None]:
        """TRL's one reward function. Being the only one, its None leaves a rollout out of the baseline."""
        self.rows = self.plan.rows(self.policy, [self.plan.tasks[index] for index in task], **from_trl)
        if (
            not self.plan.accept_unscored
        ):  # A few lost rollouts only make a batch smaller. Most would waste the step.
            stop_on_outage(self.rows, "rollouts", tolerated=0.5)
        return [row["reward"] for row in self.rows]

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        """A run that was stopped while it measured the held-out tasks has its weights back by now."""
        if self.measure_heldout(state.global_step // self.plan.config.updates_per_step) and self.writer:
            self.watch(self.writer.snapshot())

    def on_step_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.global_step % self.plan.config.updates_per_step == 0:
            if self.writer:
                self.writer.meter.charge("logging" if self.started else "start")
            self.trainer.seconds.clear()
            self.logs, self.started = [], time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.last_step.leave()

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.global_step == state.max_steps and not self.plan.config.keep_checkpoints:
            control.should_save = False  # It would be gigabytes, deleted as soon as the model is saved.

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **unused: Any) -> None:
        if "loss" not in logs:  # The summary at the end of training.
            return
        self.logs.append(logs)
        step, unfinished = divmod(state.global_step, self.plan.config.updates_per_step)
        if not unfinished:
            self._end_step(step)

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.keep_checkpoint()

    def keep_checkpoint(self) -> None:
        self.trainer.accelerator.wait_for_everyone()  # Each process adds its own random state.
        if self.writer:
            folder = self.writer.path / "checkpoints"
            updates = self.trainer.state.global_step
            with interrupts_held():  # Or a checkpoint that is marked as whole would be written over.
                checkpoints.mark_whole(folder, updates)
                self.last_step.saved()
            self.writer.vouch(folder.glob(f"checkpoint-{updates}/*.safetensors"))
            checkpoints.prune(folder, max(self.plan.config.keep_checkpoints, 1))
            self.writer.meter.charge("checkpoints")
            self.writer.update()

    def _end_step(self, step: int) -> None:
        phases = dict(self.trainer.seconds)
        seconds = time.perf_counter() - self.started
        phases["optimiser"] = seconds - sum(phases.values())
        rows = gather_object(
            [r | {"advantage": a} for r, a in zip(self.rows, self.trainer.advantages, strict=True)]
        )
        if self.writer:
            timings = {"seconds": seconds} | {f"seconds/{p}": s for p, s in phases.items()}
            self._write_step(self.writer, step, rows, timings | self.writer.meter.counts())
        # Checked on every process, and before a checkpoint of such weights can replace a good one.
        if not all(
            weights.sum().isfinite() for weights in self.policy.model.parameters() if weights.requires_grad
        ):
            raise FloatingPointError(
                f"The weights diverged at step {step}. Start again in a new folder with a lower learning rate."
            )
        self.last_step.reach()
        self.measure_heldout(step)
        if self.writer:
            self.watch(self.writer.snapshot())
            self.writer.meter.charge("logging")

    def _write_step(self, writer: RunWriter, step: int, rows: list[Row], seconds: dict[str, float]) -> None:
        config = self.plan.config
        metrics = {"step": step, **describe(rows, config.group_size)}
        for name, source in _FROM_TRL.items():
            if source in self.logs[0]:  # TRL logs NaN as None.
                metrics[name] = fmean(
                    float("nan") if log[source] is None else log[source] for log in self.logs
                )
        metrics |= seconds
        self.history.append(metrics)
        metrics["alerts"] = alerts(self.history, self.thresholds)
        filed = enumerate(_filed(writer, f"rollouts/{step}", rows))
        writer.append("rollouts", ({"step": step, "group": i // config.group_size} | r for i, r in filed))
        writer.append("metrics", [metrics])

    def measure_heldout(self, step: int) -> bool:
        """Whether the step was due a held-out point, and lacked it."""
        config = self.plan.config
        is_due = step in (0, config.steps) or (config.eval_every and step % config.eval_every == 0)
        if not (self.writer and self.plan.heldout and is_due) or step == self.measured:
            return False
        self.writer.meter.charge("logging" if step else "start")
        # Measuring must not change the run, so it gets random numbers of its own.
        device, training = self.policy.model.device, self.policy.model.training
        self.policy.model.eval()  # In training mode, activation checkpointing turns generate's cache off.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            rows = self.plan.sample(self.policy, self.plan.heldout)
        self.policy.model.train(training)
        if not self.plan.accept_unscored:
            stop_on_outage(rows, "held-out tasks", tolerated=0)
        for row, task in zip(rows, self.plan.heldout, strict=True):
            row |= {"cluster": task.meta["cluster"]} if "cluster" in task.meta else {}
        filed = _filed(self.writer, f"heldout/{step}", rows)
        self.writer.append("heldout", ({"step": step} | row for row in filed))
        self.writer.meter.charge("heldout")
        self.measured = step
        return True


def _filed(writer: RunWriter, folder: str, rows: list[Row]) -> Iterator[Row]:
    """An episode's trajectory goes in a file of its own, which its row names."""
    for number, row in enumerate(rows):
        if "trajectory" in row:
            name = f"{TRAJECTORIES}/{folder}/{number}.json"
            writer.write_file(name, json.dumps(row["trajectory"], indent=1) + "\n")
            row = row | {"trajectory": name}
        yield row
