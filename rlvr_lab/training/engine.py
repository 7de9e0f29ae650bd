"""Build the TRL trainer for a plan: the fast one where it is exact, and the stock one elsewhere."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback
from transformers.integrations import get_available_reporting_integrations
from trl import GRPOConfig

from rlvr_lab.errors import InputError
from rlvr_lab.policy.attention import why_not_shared
from rlvr_lab.policy.local import LocalPolicy
from rlvr_lab.training.arguments import Plan
from rlvr_lab.training.config import TrainConfig
from rlvr_lab.training.trl_bridge import FastTrainer, StockTrainer
from rlvr_lab.training.trl_options import FAST_PATH_OPTIONS, grpo_options


def why_stock(config: TrainConfig, policy: LocalPolicy) -> str | None:
    """Why this run needs stock TRL, or None when the fast path gives the same mathematics."""
    if config.engine == "trl":
        return "it was asked for"
    if config.vllm:
        return "rollouts come from vLLM"
    if others := sorted(config.trl_options.keys() - FAST_PATH_OPTIONS):
        return f"the fast path does not serve {', '.join(others)}"
    return why_not_shared(policy.model)


def trl_config(config: TrainConfig, policy: LocalPolicy, folder: Path) -> GRPOConfig:
    if config.vllm and not (policy.device.name == "cuda" and find_spec("vllm")):
        raise InputError(
            "vLLM needs a CUDA device and the vllm package. Install it, or turn it off with --vllm none."
        )
    processes = PartialState(cpu=policy.device.name == "cpu").num_processes
    options = grpo_options(config, policy.device, fast=why_stock(config, policy) is None, processes=processes)
    try:
        args = GRPOConfig(output_dir=str(folder), **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"TRL refuses these settings: {' '.join(str(error).split())}") from error
    installed = get_available_reporting_integrations() if args.report_to else []
    for name in set(args.report_to).difference(installed):
        raise InputError(
            f"report_to names {name!r}, and no such tracker is installed (found: {', '.join(installed) or 'none'}). "
            "Check the name, or install it."
        )
    if args.n_gpu > 1:
        raise InputError(
            f"One process sees {args.n_gpu} GPUs, which TRL refuses. "
            f"Train with {args.n_gpu} processes, or set CUDA_VISIBLE_DEVICES=0."
        )
    return args


def build_trainer(
    plan: Plan, policy: LocalPolicy, args: GRPOConfig, reward: Callable[..., Any]
) -> StockTrainer:
    config = plan.config
    prompts = [plan.trl_prompt(policy, task) for task in plan.tasks]
    order = plan.schedule()
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=policy.model.config.model_type == "gpt2",
    )
    with warnings.catch_warnings():  # TRL calls rollout_func experimental. Our tests hold it to its contract.
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        trainer = (StockTrainer if why_stock(config, policy) else FastTrainer)(
            model=policy.model,
            processing_class=policy.tokenizer,
            reward_funcs=reward,
            args=args,
            train_dataset=Dataset.from_dict({"prompt": [prompts[index] for index in order], "task": order}),
            peft_config=lora if config.lora_rank else None,
            rollout_func=plan.rollout_func,
        )
    trainer.remove_callback(PrinterCallback)
    return trainer
