"""Preflight's side of the cost model: time a few groups, and describe the whole run from them."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from rlvr_lab.cost import load_prices
from rlvr_lab.cost import usage as calibration
from rlvr_lab.cost.job import Job, Throughput
from rlvr_lab.cost.usage import are_trials, total
from rlvr_lab.runs.meter import Meter
from rlvr_lab.tasks import Task
from rlvr_lab.training.arguments import Plan
from rlvr_lab.training.rollouts import Row, describe
from rlvr_lab.verifiers import Score
from rlvr_lab.verifiers.base import Wrapper

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy


class _Timed(Wrapper):
    seconds = 0.0

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        began = perf_counter()
        scores = super().batch(completions, tasks)
        self.seconds += perf_counter() - began
        return scores


def rehearse(
    plan: Plan, policy: "LocalPolicy", tasks: list[Task], *, fast: bool
) -> tuple[list[Row], dict[str, Any], Throughput]:
    """A scored group for each task, the run as inputs of `cost`, and this machine's pace."""
    from rlvr_lab.policy.attention import common_length

    config, meter = plan.config, Meter()
    # An agent task has no verifier but its own tests, and times them itself.
    verifier: Any = plan.verifier and _Timed(plan.verifier)
    rows = replace(plan, verifier=verifier).sample(policy, tasks, n=config.group_size)
    used = meter.lap()
    grading = used["seconds"] - total(rows, "seconds/model") if are_trials(rows) else verifier.seconds

    prompts = [policy.encode(policy.render(plan.messages(task))) for task in tasks]
    seen = calibration.lengths([rows])
    seen |= calibration.grading(len(rows), seen["turns"], grading, used.get("sandbox_seconds", 0))
    seen |= {"group_size": config.group_size, "cache": not are_trials(rows)}
    seen["novelty"] = calibration.novelty(rows) if fast else 1.0
    seen["shared_tokens"] = min(common_length(min(prompts), max(prompts)), seen["prompt_tokens"])
    sampled = Job(**seen, prompts=len(tasks), pace=_arithmetic(plan, policy.model, fast=fast))
    mixed = 1 - describe(rows, config.group_size)["uniform_groups"]
    run = {
        "prompts": config.prompts_per_step,
        "steps": config.steps,
        "updates": config.updates_per_step,
        # The fast path reads each question once a group, and only the groups that teach.
        "packed": fast,
        "teaching": mixed if fast and not config.beta else 1.0,
        "heldout_tasks": len(plan.heldout),
        "heldout_every": config.eval_every,
        "checkpoint_every": config.checkpoint_every,
        "hardware": _hardware(policy.model),
    }
    return rows, seen | run, calibration.fit_sampling(sampled, used["seconds"] - grading)


def _hardware(model: Any) -> str:
    return "h100" if model.device.type == "cuda" else "laptop"


def _arithmetic(plan: Plan, model: Any, *, fast: bool) -> Throughput:
    """No gradient is taken here, so its time comes from a count of operations and a timed matrix product."""
    from rlvr_lab.policy.decoding import is_plain_llama

    config, typical = plan.config, load_prices().hardware[_hardware(model)]
    pace = replace(typical, teraflops=_flops(model.device) / 1e12).pace(model.num_parameters())
    # In forward passes. Backward is two, or one when the weights are frozen under LoRA.
    passes: float = (
        config.passes * (2 if config.lora_rank else 3) + (config.beta > 0) + (config.updates_per_step > 1)
    )
    # With a tape, the first update's forward pass was made in sampling.
    passes -= (fast and is_plain_llama(model) and not plan.rollout_func) / config.updates_per_batch
    return replace(pace, trained_token=passes * pace.token, update=pace.update * (not config.lora_rank))


def _flops(device: Any) -> float:
    import torch

    from rlvr_lab.policy.matmul import matmul

    size = 1024 if device.type == "cpu" else 4096
    matrix, times = torch.ones(size, size, device=device), []
    for _ in range(4):
        start = perf_counter()
        matmul(matrix, matrix)[0, 0].item()
        times.append(perf_counter() - start)
    return 0.7 * 2 * size**3 / min(times)  # A transformer's smaller products reach about 70% of a square one.
