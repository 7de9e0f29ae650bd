"""`evaluate`. Bad input is refused here, before a model is loaded or a server is asked."""

import copy
import gc
import os
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlvr_lab.agents import ShellAgent, is_harbor_source
from rlvr_lab.errors import InputError, whole_number
from rlvr_lab.evaluation.agent_plan import (
    CONCURRENCY,
    AgentPlan,
    choose_agent,
    choose_harbor_tasks,
    preview_trials,
    refuse,
)
from rlvr_lab.evaluation.config import EvalConfig
from rlvr_lab.evaluation.dry_run import preview
from rlvr_lab.evaluation.models import ModelSpec, model_name, weights_source
from rlvr_lab.evaluation.origin import Origin, Recipe, find_origin, rebuild, recipe_of, runs_code
from rlvr_lab.evaluation.plan import MAX_ATTEMPTS, Plan, base_of, choose_tasks, choose_wording
from rlvr_lab.evaluation.result import Evaluation, add_heldout_point, step_on
from rlvr_lab.evaluation.runner import KIND, Progress, Watch, run_evaluation
from rlvr_lab.evaluation.trials import run_trials
from rlvr_lab.policy import ServerPolicy
from rlvr_lab.policy.prompts import Examples
from rlvr_lab.printed import notice
from rlvr_lab.runs import Run, RunWriter, load_run
from rlvr_lab.runs.folder import as_run
from rlvr_lab.sandbox import BACK_ENDS, open_sandbox
from rlvr_lab.tasks.load import is_hub_id
from rlvr_lab.tasks.splits import source_name
from rlvr_lab.verifiers import Verifier, as_verifier
from rlvr_lab.verifiers.identity import sandboxes_of
from rlvr_lab.verifiers.math import stop_workers
from rlvr_lab.verifiers.spec import SANDBOXED, check_sandbox

RUNS, TEMPERATURE, MAX_TOKENS = 5, 1.0, 256


def evaluate(
    out: str | Path,
    *,
    tasks: Any,
    model: ModelSpec | None = None,
    endpoint: str | None = None,
    api_key_env: str | None = None,
    answers_as: str | None = None,
    request_timeout: float | None = None,
    verifier: Any = None,
    sandbox: Any = None,
    runs: int | None = None,
    limit: int | None = None,
    holdout: float | None = None,
    fields: Mapping[str, str] | None = None,
    temperature: float = TEMPERATURE,
    max_tokens: int | None = None,
    seed: int = 0,
    system: str | None = None,
    template: str | None = None,
    examples: Examples | None = None,
    device: str | None = None,
    concurrency: int | None = None,
    allow_overlap: bool = False,
    accept_unscored: bool = False,
    baseline: str | Path | None = None,
    base_model: ModelSpec | None = None,
    add_to: Run | str | Path | None = None,
    audit: bool | None = None,
    agent: Any = None,
    grading: str | None = None,
    network: bool = False,
    max_turns: int | None = None,
    agent_seconds: float | None = None,
    pass_env: Sequence[str] = (),
    dry_run: bool = False,
    watch: Watch | None = None,
) -> Any:
    """Score a fixed model `runs` times on held-out tasks, write the run folder `out`, and return an Evaluation.

    `model` is a hub id, a folder (a model, a LoRA adapter, a training run or a checkpoint) or a Policy. With
    `endpoint` it is a name on that server. `tasks` is anything that `load_tasks` reads.
    A trained model brings its verifier, prompt and `max_tokens`. For any other they are `math` and 256.
    `api_key_env` names the variable with the server's key, and `request_timeout` is each request's seconds.
    `baseline` is a folder in which to score the base model under the very same conditions.
    `add_to` is a training run, whose curves get the result as a held-out point.
    The verifier is audited first, unless it is a judge or is paid or remote. `audit` says always or never.
    `dry_run` returns a DryRun, and starts nothing. `watch(done, total)` replaces the progress lines.
    Repeat the call to resume an evaluation that was interrupted or killed. A finished one is returned as it is.
    Attempts lost to a passing fault raise InputError, and are tried again on resuming. `accept_unscored`
    finishes without those that are lost again.

    On Harbor tasks, `model` drives the shell agent, or `agent` is `oracle`, `nop` or an agent of your own.
    `grading` is `separate` (the default) or `shared`, and `concurrency` bounds the trials that run at once.
    """
    with_agent = agent is not None or is_harbor_source(tasks)
    turns: dict[str, Any] = {"max_turns": max_turns, "agent_seconds": agent_seconds}
    origin = None if model is None else find_origin(model_name(model))
    recipe, trained_limit = _inherited(origin, model, Path(out).expanduser(), with_agent)
    given = {"system": system, "template": template, "examples": examples}
    if with_agent:
        refuse({"verifier": verifier, "fields": fields}, "Agent tasks bring their own tests")
        refuse(given, "Agent tasks have their own prompt")
        turns["temperature"] = None if temperature == TEMPERATURE else temperature
        turns["max_tokens"] = trained_limit if max_tokens is None else max_tokens
        actor, model = choose_agent(agent, model, endpoint, {k: v for k, v in turns.items() if v is not None})
        if model is None:
            of_models = {"device": device, "baseline": baseline, "base_model": base_model, "add_to": add_to}
            refuse(of_models, f"The agent {actor.name} has no model")
        temperature = actor.temperature if isinstance(actor, ShellAgent) else 0.0
        concurrency = CONCURRENCY if concurrency is None else concurrency
    elif model is None:
        raise InputError("Name the model to score, with --model.")
    else:
        of_agents = {"grading": grading, "network": network, "pass_env": pass_env, **turns}
        refuse(of_agents, f"{source_name(tasks)} is not a folder of Harbor tasks")
    if base_model is not None and baseline is None:
        raise InputError("A base model is scored into a folder of its own. Name that with --baseline.")
    if not isinstance(audit, bool | None):
        raise InputError(f"audit is {audit!r:.40}. Give True, False or None.")
    if limit is not None:
        limit = whole_number("limit", limit, 1, MAX_ATTEMPTS)
    if with_agent:  # A ShellAgent brings its own model.
        origin = None if model is None else find_origin(model_name(model))
    elif origin and origin.verifier is None and None in (verifier, max_tokens):
        notice(
            "This model's card is too old to hold its verifier and token limit, so they are not inherited."
        )
    chat_options = getattr(model, "chat_template_kwargs", origin.chat_template_kwargs if origin else {})

    with ExitStack() as stack:
        if model is not None and not hasattr(model, "sample") and endpoint is None:
            stack.callback(gc.collect)  # A model is full of cycles, and holds gigabytes.
        requests = None if with_agent and endpoint is None else concurrency
        served = {"api_key_env": api_key_env, "answers_as": answers_as, "request_timeout": request_timeout}
        subject = _serve(model, endpoint, {"concurrency": requests, **served}, chat_options, stack)
        config = EvalConfig(
            runs=(RUNS if temperature else 1) if runs is None else runs,
            temperature=temperature,
            max_tokens=(trained_limit or MAX_TOKENS) if max_tokens is None else max_tokens,
            seed=seed,
            system=None,
            template=None,
            examples=(),
        )
        choice: dict[str, Any] = {"limit": limit, "holdout": holdout}
        split_seed = origin.seed if origin else seed
        plan: Any
        if with_agent:
            suite, source = choose_harbor_tasks(tasks, pass_env=pass_env, split_seed=split_seed, **choice)
            box = open_sandbox(sandbox)
            plan = AgentPlan(
                model=subject,
                agent=actor,
                config=config,
                tasks=suite,
                source=source,
                sandbox=box if box is sandbox else stack.enter_context(box),
                grading="separate" if grading is None else grading,
                network=network,
                concurrency=concurrency or 0,
                chat_template_kwargs=chat_options,
                device=device,
                allow_overlap=allow_overlap,
                audit=audit,
                accept_unscored=accept_unscored,
            )
        else:
            reward = _verifier(verifier, recipe, sandbox, stack, started=not dry_run)
            config = replace(config, **choose_wording(given, origin, tasks, reward))
            choice["fields"] = dict(fields or {})
            chosen = []
            if not (dry_run and is_hub_id(tasks)):
                chosen = choose_tasks(tasks, reward, split_seed=split_seed, **choice)
            source = {"tasks": source_name(tasks), **choice}
            plan = Plan(
                subject,
                config,
                reward,
                chosen,
                source,
                chat_options,
                device,
                allow_overlap,
                audit,
                accept_unscored,
            )

        folder = Path(out).expanduser()
        jobs = {folder: plan}
        if baseline is not None:
            base = _base(subject, base_of(subject, origin) if base_model is None else base_model, stack)
            jobs = {_apart(Path(baseline).expanduser(), folder): replace(plan, model=base), **jobs}
        curves = None if add_to is None else as_run(add_to)
        overlaps = {path: _check(job, path, curves) for path, job in jobs.items()}
        if dry_run:
            plans = list(jobs.values())
            return preview_trials(plans) if with_agent else preview(plans, overlaps[folder])

        try:
            for path, job in jobs.items():
                (run_trials if with_agent else run_evaluation)(job, path, overlaps[path], watch or Progress())
                if curves:
                    add_heldout_point(curves, path)
                if path != folder and not hasattr(job.model, "sample"):
                    gc.collect()  # One model at a time.
        except FloatingPointError as error:
            raise InputError(f"{error} Score another checkpoint.") from None
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Jupyter keeps the traceback, and so the model.
            raise
    *before, result = (Evaluation(path, load_run(path).info) for path in jobs)
    result.baseline = next(iter(before), None)
    return result


def _inherited(
    origin: Origin | None, model: Any, out: Path, with_agent: bool
) -> tuple[Recipe | None, int | None]:
    """The verifier and the token limit of the model's training, if that was on the same kind of tasks."""
    if origin is None or origin.is_agent != with_agent:
        return None, None
    # Earlier releases inherited neither. What they began with their defaults must still resume.
    recipe, limit = origin.verifier, origin.max_tokens
    if (out / "run.json").is_file() and (began := load_run(out)).config.get("model") == model_name(model):
        if began.config.get("verifier") == "math":
            recipe = recipe_of(began.info["attestation"])
        if began.config.get("max_tokens") == MAX_TOKENS:
            limit = None
    return recipe, limit


def _serve(
    model: Any, endpoint: str | None, options: dict[str, Any], chat: Any, stack: ExitStack
) -> ModelSpec:
    given = {name: value for name, value in options.items() if value is not None}
    if endpoint is None:
        if given:
            raise InputError(
                f"{next(iter(given))} is for the requests to a server. Give --endpoint too, or leave it out."
            )
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            "With an endpoint, model is its name on that server. Give a name or a policy, not both."
        )
    given = {name.removeprefix("request_"): value for name, value in given.items()}
    return stack.enter_context(ServerPolicy(endpoint, model_name(model), chat_template_kwargs=chat, **given))


def _verifier(spec: Any, recipe: Recipe | None, sandbox: Any, stack: ExitStack, *, started: bool) -> Verifier:
    """What we make from a name, we also close. A verifier or sandbox of the caller's stays open."""
    recipe = recipe if spec is None else None
    if not started and (runs_code(recipe) if recipe else spec in SANDBOXED) and sandbox in (None, *BACK_ENDS):
        sandbox = SimpleNamespace(name=sandbox, start=None)  # Stands in for one, and can run nothing.
    named = "math" if spec is None else spec
    verifier = rebuild(recipe, sandbox) if recipe else as_verifier(named, sandbox=sandbox)
    if started:
        check_sandbox(verifier)
    if started and isinstance(spec, str | None):
        stack.callback(stop_workers)
        if isinstance(sandbox, str | None):
            for box in sandboxes_of(verifier):
                stack.callback(box.close)
    return verifier


def _base(subject: ModelSpec, base: ModelSpec, stack: ExitStack) -> ModelSpec:
    """A served model's base is asked for on the same server."""
    if not isinstance(subject, ServerPolicy) or hasattr(base, "sample"):
        return base
    server = copy.copy(subject)
    server.model, server.answers_as = model_name(base), None
    return stack.enter_context(server)


def _apart(baseline: Path, out: Path) -> Path:
    one, other = baseline.resolve(), out.resolve()
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise InputError(
            f"The baseline needs a folder of its own, beside {out}. Choose another with --baseline."
        )
    return baseline


def _check(plan: Plan | AgentPlan, out: Path, curves: Run | None) -> int | None:
    name = plan.record()["model"]
    if plan.model is not None and not hasattr(plan.model, "sample"):
        weights_source(name)
    elif getattr(plan.model, "chat_template_kwargs", plan.chat_template_kwargs) != plan.chat_template_kwargs:
        raise InputError("The base model has other chat_template_kwargs than the model. Give both the same.")
    # Making a writer refuses a folder that holds another run.
    RunWriter(out, KIND, plan.record(), None)
    if curves:
        step_on(curves, name, find_origin(name))
    return plan.check_overlap()
