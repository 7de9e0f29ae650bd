"""Stands between TRL and the run folder: hands out rewards, and writes down each step as it ends."""

import errno
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from datetime import timedelta
from statistics import fmean
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback
from trl import GRPOConfig

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.models import attest_model
from rlvr_lab.evaluation.origin import card
from rlvr_lab.evaluation.result import not_countable
from rlvr_lab.policy import pick_device
from rlvr_lab.policy.device import reusing_memory
from rlvr_lab.policy.hub import no_progress_bars
from rlvr_lab.policy.local import LocalPolicy
from rlvr_lab.printed import notice
from rlvr_lab.runs import Run, RunWriter, load_run
from rlvr_lab.runs.digests import weights_digest
from rlvr_lab.runs.folder import STEP_TABLES, TRAJECTORIES, read_rows
from rlvr_lab.training import checkpoints
from rlvr_lab.training.arguments import Plan
from rlvr_lab.training.engine import build_trainer, trl_config, why_stock
from rlvr_lab.training.launch import process_group_options
from rlvr_lab.training.metrics import Thresholds, alerts
from rlvr_lab.training.preflight import CannotLearn, Preflight, forecast
from rlvr_lab.training.rollouts import Row, describe, stop_on_outage
from rlvr_lab.training.stopping import LastStep, interrupts_held
from rlvr_lab.verifiers.math import stop_workers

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
            self.writer.note_files(folder.glob(f"checkpoint-{updates}/*.safetensors"))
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


# One training run, top to bottom. With several processes each runs this, and the first one writes.


_FULL_DISK_BYTES = 2**20


def load_policy(plan: Plan) -> LocalPolicy:
    """The model, once every prompt is known to fit it."""
    config = plan.config
    policy = LocalPolicy(
        config.model,
        device=config.device,
        chat_template_kwargs=config.trl_options.get("chat_template_kwargs"),
    )
    for task in (*plan.tasks, *plan.heldout):
        tokens = policy.encode(policy.render(plan.messages(task)))
        policy.check_fits(f"The prompt of task {task.id!r}", tokens, config.max_tokens)
    return policy


def _not_about_unscored(record: logging.LogRecord) -> bool:
    """TRL would print one unscored rollout in full at every step. We count them all, and keep each."""
    return "All reward functions returned None" not in record.getMessage()


def run_preflight(plan: Plan) -> Preflight:
    policy = load_policy(plan)
    return forecast(plan, policy, why_stock(plan.config, policy))


def run_training(
    plan: Plan,
    writer: RunWriter,
    *,
    strict: bool,
    audit: bool | None,
    thresholds: Thresholds | None,
    watch: Callable[[Run], None],
) -> Run:
    # This gives each process its own GPU. The others wait while the first measures held-out tasks, however long.
    on_cpu = pick_device(plan.config.device).name == "cpu"
    world = PartialState(cpu=on_cpu, timeout=timedelta(days=1), **process_group_options())
    policy = load_policy(plan)
    # A model's name does not say that its folder still holds the weights that this run began with.
    writer.attest(initial_weights=weights_digest(policy.model))
    if writer.is_finished:
        if world.is_main_process:
            notice(writer.already_finished())
            watch(writer.snapshot())
        return load_run(writer.path)
    args = trl_config(plan.config, policy, writer.path / "checkpoints")
    stock_reason = why_stock(plan.config, policy)
    with ExitStack() as stack:
        stack.enter_context(no_progress_bars())
        trl_log = logging.getLogger("trl.trainer.grpo_trainer")
        trl_log.addFilter(_not_about_unscored)
        stack.callback(trl_log.removeFilter, _not_about_unscored)
        stack.enter_context(nullcontext() if stock_reason else reusing_memory())

        report = None
        if world.is_main_process:
            known = writer.info.get("preflight")
            writer.meter.charge("start")
            report = Preflight(**known) if known else forecast(plan, policy, stock_reason)
            writer.meter.charge("start" if known else "preflight")
        report = broadcast_object_list([report])[0]
        if strict and report.can_learn is False:
            raise CannotLearn(report.warnings[0])

        if world.is_main_process:
            # With nothing held out there is no verdict to guard.
            audited = (
                plan.audit(audit, writer.info["attestation"]) if plan.heldout or audit is not None else {}
            )
            writer.meter.charge("audit" if audited else "start")
            stack.enter_context(writer.writing())
            writer.update(attestation=writer.info["attestation"] | audited)
            if audited.get("audit") and not audited["audit"]["countable"]:
                print(f"WARNING  {not_countable(audited['audit'])}", file=sys.stderr)
            engine = "trl" if stock_reason else "fast"
            machine = {"device": policy.device.name, "bfloat16": args.bf16, "processes": world.num_processes}
            machine["parameters"] = policy.model.num_parameters()
            if rounding := os.environ.get("ONEDNN_DEFAULT_FPMATH_MODE"):
                machine["onednn_fpmath"] = rounding
            writer.update(preflight=asdict(report), engine=engine, machine=machine)
        try:
            _train(plan, policy, args, writer, world, thresholds, watch)
        except KeyboardInterrupt:
            stop_workers()
            raise
        except Exception as error:
            # torch and safetensors each report a full disk in words of their own.
            if shutil.disk_usage(writer.path).free < _FULL_DISK_BYTES or "No space left" in str(error):
                advice = "The disk is full. Free some space, then repeat the call to resume"
                raise OSError(errno.ENOSPC, advice, str(writer.path)) from error
            raise
    world.wait_for_everyone()
    return load_run(writer.path)


def _rewind(writer: RunWriter, step: int, plan: Plan) -> int | None:
    """Drop the rows after `step`. Gives `step` back if its held-out point is whole, and drops that if not."""
    writer.rewind(step)
    kept = {
        table: sum(row["step"] == step for row, _ in read_rows(writer.path / f"{table}.jsonl"))
        for table in STEP_TABLES
    }
    if step and (kept["metrics"], kept["rollouts"]) != (1, plan.config.rollouts_per_step):
        raise InputError(f"{writer.path} has lost rows from step {step} or before. Restore it from a copy.")
    if kept["heldout"] == len(plan.heldout):
        return step
    writer.rewind(step - 1, ["heldout"])
    return None


def _train(
    plan: Plan,
    policy: LocalPolicy,
    args: GRPOConfig,
    writer: RunWriter,
    world: PartialState,
    thresholds: Thresholds | None,
    watch: Callable[[Run], None],
) -> None:
    config, folder, main = plan.config, writer.path / "checkpoints", world.is_main_process
    resume = checkpoints.latest(folder)
    done = checkpoints.updates_in(resume) // config.updates_per_step if resume else 0
    if (writer.path / "model").is_dir():  # Killed with only the tidying left.
        done = config.steps
    world.wait_for_everyone()
    measured = None
    if main:
        checkpoints.prune(folder, max(config.keep_checkpoints, 1))
        measured = _rewind(writer, done, plan)
        writer.write("tasks", map(asdict, plan.tasks))
        if done:
            notice(f"Resuming after step {done} of {config.steps}.")
    recorder = Recorder(plan, policy, writer if main else None, thresholds, watch, measured)
    if main:
        watch(writer.snapshot())
        if done == 0 and recorder.measure_heldout(0):
            watch(writer.snapshot())

    if not (writer.path / "model").is_dir():
        trainer = recorder.trainer = build_trainer(plan, policy, args, recorder.reward)
        trainer.add_callback(recorder)
        # Several processes would each have to agree to save, and a launcher kills them too soon for that.
        is_alone = world.num_processes == 1
        with recorder.last_step.kept(trainer, recorder.keep_checkpoint) if is_alone else nullcontext():
            trainer.train(resume_from_checkpoint=resume and str(resume))
        if main:
            with interrupts_held():  # The last step may have no checkpoint.
                made = card(writer.snapshot(), plan.tasks)
                checkpoints.save_model(trainer.model, policy.tokenizer, writer.path / "model", made)
                writer.note_files((writer.path / "model").iterdir())
    elif main:
        policy = LocalPolicy(writer.path / "model", device="cpu")
    if main:
        writer.update(attestation=writer.info["attestation"] | attest_model(policy))
        checkpoints.prune(folder, config.keep_checkpoints)
        writer.meter.charge("saving")
