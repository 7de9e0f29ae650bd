"""One training run, top to bottom. With several processes each runs this, and the first one writes."""

import errno
import logging
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from datetime import timedelta

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from trl import GRPOConfig

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.models import attest_model
from rlvr_lab.evaluation.origin import card
from rlvr_lab.evaluation.result import not_countable
from rlvr_lab.policy import pick_device
from rlvr_lab.policy.allocator import reusing_memory
from rlvr_lab.policy.local import LocalPolicy, no_progress_bars
from rlvr_lab.printed import notice
from rlvr_lab.runs import Run, RunWriter, load_run
from rlvr_lab.runs.digests import weights_digest
from rlvr_lab.runs.folder import STEP_TABLES, read_rows
from rlvr_lab.training import checkpoints
from rlvr_lab.training.engine import build_trainer, trl_config, why_stock
from rlvr_lab.training.forecast import CannotLearn, Preflight, forecast
from rlvr_lab.training.health import Thresholds
from rlvr_lab.training.launch import process_group_options
from rlvr_lab.training.plan import Plan
from rlvr_lab.training.recorder import Recorder
from rlvr_lab.training.stopping import interrupts_held
from rlvr_lab.verifiers.math import stop_workers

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
                writer.vouch((writer.path / "model").iterdir())
    elif main:
        policy = LocalPolicy(writer.path / "model", device="cpu")
    if main:
        writer.update(attestation=writer.info["attestation"] | attest_model(policy))
        checkpoints.prune(folder, config.keep_checkpoints)
        writer.meter.charge("saving")
