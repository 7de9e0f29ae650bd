"""`cost`: from names, presets and a measured run to a job, and its bill."""

from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from rlvr_lab.cost.bill import Bill
from rlvr_lab.cost.job import Job, Throughput, amount, make_job
from rlvr_lab.cost.model import estimate
from rlvr_lab.cost.prices import PRICES, Prices, Rates, choose, choose_rates, presets
from rlvr_lab.cost.usage import (
    RunTables,
    fitted_throughput,
    for_size,
    gpus_used,
    ledger_of,
    measured_inputs,
    reading,
    run_rates,
    teaching_at,
)
from rlvr_lab.errors import InputError, whole_number
from rlvr_lab.runs.folder import Run, as_run

PARAMETERS = 7e9
_GUESSED_PARAMETERS = 135e6  # A fitted pace hardly depends on it.


def cost(*, preset: str | None = None, like: Run | str | Path | None = None, **inputs: Any) -> Bill:
    """Estimate a run's bill, in dollars and in wall time. docs/cost.md lists the `inputs`.

    The first are prompts, group_size, steps, turns, eval_seconds and sandbox_price.
    preset: start from a typical job: math, code, swe, kernels or speedrun.
    like: start from a run folder's settings, and the lengths and pace that it measured.
    """
    given = {name: value for name, value in inputs.items() if value is not None}
    for name, path in {"like": like, "prices": given.get("prices")}.items():
        if not isinstance(path, str | Path | Run | Prices | None):
            raise InputError(f"{name} is {path!r}. Give a path.")
    if preset is not None and like is not None:
        raise InputError("preset and like each supply a whole job. Give one or the other.")
    if preset is not None:
        typical = choose("preset", preset, presets())
        if "sandbox_type" in given:  # The user's sandbox is not the preset's, and may be free or not.
            typical.pop("sandbox_gpus", None)
        if "sandbox_price" in given:
            del typical["sandbox_type"]
        given = typical | given
    prices = {name: given.pop(name) for name in PRICES if name in given}
    size = given.pop("parameters", None)
    size = None if size is None else amount("parameters", size, 10_000, 10**14)
    lora, memory = given.pop("lora", None), given.pop("gpu_memory", None)
    if not isinstance(lora, bool | None):
        raise InputError(f"lora is {lora!r}. Give True or False.")
    memory = None if memory is None else amount("gpu_memory", memory, 0.001)

    unpriced = []
    if like is None:
        rates = choose_rates(hardware=prices.pop("hardware", "h100"), **prices)
        start: dict[str, Any] = {"pace": rates.hardware.pace(size or PARAMETERS, rates.count)}
        basis = f"Not measured: the times of rollouts and training are arithmetic for {_size(size or PARAMETERS)}."
        held = None if "pace" in given else size or PARAMETERS  # A pace was measured, so its model fitted.
        basis = "The pace was measured, and does not change with the hardware." if "pace" in given else basis
    else:
        run = as_run(like)
        rates = run_rates(gpus_used(run), prices)
        with reading(run):
            tables = RunTables(run)
            start, basis = _like(tables, rates, size, given)
            held = _size_to_check(run, rates, size, is_same_job=lora is None and "training" not in given)
            lora = bool(run.info["config"].get("lora_rank")) if lora is None else lora
            unpriced = ledger_of(tables).unpriced(prices)
    charges = {name: getattr(rates, name) for name in ("hardware_price", "sandbox_price", "judge_price")}
    waits = {name: value for name in ("startup_seconds", "judge_seconds") if (value := getattr(rates, name))}
    job = make_job(start | charges | waits | given)
    for name, needs in {"heldout_every": "heldout_tasks", "failure_seconds": "failure_rate"}.items():
        if given.get(name) and needs not in given and not getattr(job, needs):
            raise InputError(f"{name} does nothing without {needs}. Give both, or neither.")
    if held:
        _check_fit(held, rates, memory or rates.hardware.memory_gb, training=job.training and not lora)
    bill = estimate(job)
    notes = [_in_words(job), *bill.notes, basis]
    if preset is not None:
        notes.append(f"The preset {preset} holds published figures, and some assumed lengths.")
    return replace(bill, notes=[*notes, *rates.notes, *unpriced])


def _size_to_check(run: Run, rates: Rates, size: float | None, *, is_same_job: bool) -> float | None:
    """None where the run itself shows that the model fits, or does not say how large it was."""
    own_size = (run.info.get("machine") or {}).get("parameters")
    has_fitted = is_same_job and size in (None, own_size) and 0 < gpus_used(run) <= rates.count
    return None if has_fitted else size or own_size


def _check_fit(size: float, rates: Rates, each_gb: float | None, *, training: bool) -> None:
    least = rates.hardware.least_gb(size, training=training)
    if each_gb and least > each_gb * rates.count:
        what = "weights, gradients and optimiser state" if training else "weights"
        raise InputError(
            f"A model of {_size(size)} cannot fit in {rates.count:,} x {each_gb:g} GB of memory: its {what} take "
            f"at least {least:,.0f} GB. Give --gpus {ceil(least / each_gb)} or more, "
            f"{'--lora if only adapters are trained, ' * training}or --gpu-memory if each has more."
        )


def _like(
    tables: RunTables, rates: Rates, size: float | None, given: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    run, inputs = tables.run, measured_inputs(tables)
    inputs["shared_tokens"] = min(inputs.get("shared_tokens", 0), inputs["prompt_tokens"])
    own_size, gpus = (run.info.get("machine") or {}).get("parameters"), gpus_used(run)
    is_same_kind = (rates.hardware.device == "gpu") == bool(gpus)
    if not own_size and (bool(size) if is_same_kind else not size):
        advice = "Leave parameters out" if size else "Give parameters"
        raise InputError(f"{run.path} does not say how large its model was, to scale from. {advice}.")
    wanted = rates.hardware.pace(size or own_size or _GUESSED_PARAMETERS, rates.count)
    if is_same_kind:
        guess = rates.hardware.pace(own_size or _GUESSED_PARAMETERS, gpus or 1)
        pace: Throughput = for_size(fitted_throughput(tables, Job(**inputs, pace=guess)), guess, wanted)
        basis = f"Lengths and pace were measured in {run.path.name}"
        basis += (
            f", and scaled by arithmetic to {_size(size or own_size)}."
            if wanted != guess and own_size
            else "."
        )
    else:
        pace = wanted
        basis = f"Lengths were measured in {run.path.name}. On other hardware, the pace is only arithmetic."
    if not run.info.get("overheads"):
        basis += " That run did not time its start or its saving, so those are left out."

    if "teaching" in inputs and "group_size" in given:
        new_size = whole_number("group_size", given["group_size"], 1)
        inputs["teaching"] = teaching_at(inputs["teaching"], inputs["group_size"], new_size)
    if "reply_tokens" in given:
        inputs["longest_tokens"] *= amount("reply_tokens", given["reply_tokens"]) / (
            inputs["reply_tokens"] or 1
        )
    if "prompt_tokens" in given:
        inputs["shared_tokens"] = min(
            inputs["shared_tokens"], amount("prompt_tokens", given["prompt_tokens"])
        )
    return inputs | {"pace": pace}, basis


def _size(parameters: float) -> str:
    return (
        f"{parameters / 1e9:.3g}B parameters" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M parameters"
    )


def _in_words(job: Job) -> str:
    turns = f" over {job.turns:,} turns" * (job.turns > 1)
    at_once = f"{job.concurrency:,} at a time" if job.concurrency else "all at once"
    dispatch = (
        f"up to {job.staleness} batch{'es' * (job.staleness > 1)} ahead" if job.staleness else "synchronously"
    )
    return (
        f"{job.prompts:,} x {job.group_size:,} rollouts of {job.context_tokens:,.0f} tokens{turns}, "
        f"evaluated {at_once}, {dispatch}."
    )
