"""What an evaluation would do, without loading a model, making a request or writing a file."""

import json
import os
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

from rlvr_lab.cost import load_prices
from rlvr_lab.cost.bill import duration
from rlvr_lab.cost.job import Job, Throughput
from rlvr_lab.cost.model import estimate
from rlvr_lab.cost.usage import CHARACTERS_PER_TOKEN
from rlvr_lab.evaluation.attempts import BATCH_ATTEMPTS
from rlvr_lab.evaluation.models import adapter_base, is_local, model_name, weights_source
from rlvr_lab.evaluation.plan import Plan
from rlvr_lab.evaluation.result import NOT_CHECKED
from rlvr_lab.policy import ServerPolicy, pick_device
from rlvr_lab.printed import Printed

# All of these are assumptions.
_REQUEST_RATE = 40  # Tokens a second.
_LEAST_PASS_SECONDS = {True: 0.002, False: 0.03}  # On the CPU, and on a GPU.
_ASSUMED_PARAMETERS = 500e6
_SHORT_REPLY = 16


@dataclass(frozen=True, repr=False)
class DryRun(Printed):
    config: dict[str, Any]
    checks: list[str]
    attempts: int | None
    seconds: float | None
    """If every reply reaches the token limit. None when the number of tasks is not known."""
    estimate: str
    problems: list[str] = field(default_factory=list)
    """Each agent task that would be unscored, and why."""

    def __repr__(self) -> str:
        config = (f"  {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in self.config.items())
        checks = (f"  {check}" for check in self.checks)
        problems = ["Problems", *(f"  {each}" for each in self.problems)] * bool(self.problems)
        return "\n".join(
            ["Dry run: nothing was started.", "Config", *config, "Checks", *checks, *problems, self.estimate]
        )


def preview(plans: list[Plan], overlap: int | None) -> DryRun:
    """`plans` ends with the evaluation itself, after its baseline if it has one."""
    plan = plans[-1]
    config, name = plan.config, model_name(plan.model)
    checks = ["The output folder can take this run."]
    if not plan.tasks:
        checks.append(
            "The tasks are on the hub and were not read, so they and their overlap were not checked."
        )
    else:
        checks.append(f"{len(plan.tasks):,} tasks load, and have what the verifier needs.")
        checks.append(
            NOT_CHECKED if overlap is None else f"{overlap} of them overlap the model's training tasks."
        )
    checks.append("The model was not loaded or contacted, and the verifier and its sandbox were not tried.")
    checks += ["The runs will not be independent, so `compare` will give no verdict."] * (
        config.runs == 1 or config.temperature == 0
    )
    record = plan.record() | ({"base_model": model_name(plans[0].model)} if len(plans) > 1 else {})
    tasks = len(plan.tasks) or plan.source["limit"] or 0
    attempts = tasks * config.runs * len(plans)
    pace, basis = _pace(plan, name)
    prompt = fmean([len(json.dumps(task.prompt)) for task in plan.tasks] or [0]) / CHARACTERS_PER_TOKEN

    def seconds(tasks: int, reply: int) -> float:
        job = Job(
            prompts=tasks,
            group_size=config.runs,
            prompt_tokens=prompt,
            reply_tokens=reply,
            pace=pace,
            training=False,
        )
        return len(plans) * estimate(job).seconds

    if not attempts:
        each = duration(seconds(100, config.max_tokens))
        return DryRun(record, checks, None, None, f"Estimated time: up to {each} for 100 tasks. {basis}")
    least, most = (
        seconds(tasks, reply) for reply in (min(_SHORT_REPLY, config.max_tokens), config.max_tokens)
    )
    words = (
        f"Estimated time: roughly {duration(least)} for {attempts:,} short replies, and {duration(most)} if all "
        f"reach {config.max_tokens} tokens, without loading and grading. {basis}"
    )
    return DryRun(record, checks, attempts, most, words)


def _pace(plan: Plan, name: str) -> tuple[Throughput, str]:
    model: Any = plan.model
    if isinstance(model, ServerPolicy):
        basis = (
            f"That assumes {_REQUEST_RATE} tokens a second for each of {model.concurrency} requests at once."
        )
        return Throughput(forward=1 / _REQUEST_RATE, batch=model.concurrency), basis
    parameters = model.model.num_parameters() if is_local(model) else _parameters(name)
    size = f"{(parameters or _ASSUMED_PARAMETERS) / 1e6:,.3g}M parameters{'' if parameters else ' (a guess)'}"
    on_cpu = (model.device if is_local(model) else pick_device(plan.device)).name == "cpu"
    typical = load_prices().hardware["laptop" if on_cpu else "a100"]
    cores = min(os.cpu_count() or 2, 8) / 2 if on_cpu else 1  # The laptop's rates are for two.
    pace = replace(typical, teraflops=cores * typical.teraflops, batch=BATCH_ATTEMPTS).pace(
        parameters or _ASSUMED_PARAMETERS
    )
    # However small the model, Python takes this long over each pass.
    pace = replace(pace, forward=max(pace.forward, _LEAST_PASS_SECONDS[on_cpu]))
    return pace, f"That is arithmetic for {size} on {'this CPU, if idle' if on_cpu else 'a GPU'}."


def _parameters(name: str) -> int | None:
    """From the headers of the weight files, if those are already on this machine."""
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError, safe_open

    try:
        source = weights_source(name)
        folder = Path(source := adapter_base(source) or source)
        if not folder.is_dir():
            cached = try_to_load_from_cache(source, "config.json")
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        total = 0
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "numpy") as tensors:
                total += sum(prod(tensors.get_slice(key).get_shape()) for key in tensors.keys())  # noqa: SIM118
    except (ValueError, OSError, SafetensorError):
        return None
    return total or None
