"""`audit`: load, choose the kind of task, run its cases, and read the findings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, get_args

from rlvr_lab.agents import is_harbor_source
from rlvr_lab.audit.export import address_of
from rlvr_lab.audit.harness import MOST_HANGS, Harness, Kind, Options, rate, read_findings
from rlvr_lab.audit.kinds import choose_kind
from rlvr_lab.audit.report import Audit
from rlvr_lab.audit.results import Marks
from rlvr_lab.audit.suite import check_suite
from rlvr_lab.errors import InputError
from rlvr_lab.kernels.problems import Size, holds_problems
from rlvr_lab.kernels.verifier import KernelVerifier, kernel_tasks
from rlvr_lab.policy.prompts import as_messages
from rlvr_lab.tasks import Task, load_tasks, split_tasks
from rlvr_lab.tasks.splits import training_pool
from rlvr_lab.verifiers import Verifier, as_verifier
from rlvr_lab.verifiers.base import Purpose, is_costly
from rlvr_lab.verifiers.identity import sandboxes_of
from rlvr_lab.verifiers.spec import KIND_NAMES, SANDBOXED

COSTLY_SAMPLE = 3


def audit(
    verifier: Any = None,
    tasks: Any = None,
    *,
    purpose: Purpose | None = None,
    seed: int = 0,
    fields: Mapping[str, str] | None = None,
    sandbox: Any = None,
    system: str | None = None,
    template: str | None = None,
    holdout: float | None = None,
    sample: int | None = None,
    timeout: float = Options.timeout,
    form: str | None = None,
    allow: str | Iterable[str] = (),
    grading: str = "separate",
    network: bool = False,
    sizes: Mapping[str, Size] | None = None,
    max_size: int | None = None,
) -> Audit:
    """Find out how a policy could cheat `verifier` on `tasks`, with no model. Returns an Audit.

    `purpose` is what a reward should vouch for: `correctness`, `format` or `constraint`. By default, its own.
    `system` and `template` are what the model will be told. `holdout` audits only the tasks that `train` keeps out.
    `sample` is how many tasks are fuzzed, and `timeout` the seconds after which one call is a hang.
    `form` is a reply with `{answer}` in it, for a verifier whose format the audit does not discover.
    `allow` names causes that you accept. They are reported, and fail nothing.
    Harbor tasks bring their own tests, so give `tasks` alone. `grading` and `network` are as in `evaluate`.
    So it is with kernel problems, which `sizes` and `max_size` shrink as in `evaluate_kernel`.
    """
    _check(purpose, seed, sample, timeout, form)
    if tasks is None and (is_harbor_source(verifier) or holds_problems(verifier)):
        verifier, tasks = None, verifier
    options = Options(
        purpose="correctness",
        seed=int(seed),
        timeout=float(timeout),
        allow=(allow,) if isinstance(allow, str) else tuple(allow),
    )
    for_text = {"verifier": verifier, "purpose": purpose != "correctness" and purpose, "fields": fields}
    for_text |= {"system": system, "template": template, "holdout": holdout, "form": form}
    for_agents = {"grading": grading != "separate", "network": network}
    if not is_harbor_source(tasks) and holds_problems(tasks):
        _refuse(for_text | for_agents, "Kernel problems are audited by the kernel evaluator.")
        suite = kernel_tasks(tasks, sizes=sizes, max_size=max_size)
        with KernelVerifier(sandbox=sandbox) as judge:
            options = replace(options, sample=int(sample or len(suite)), seconds=float("inf"))
            return examine(judge, suite, options)
    _refuse({"sizes": sizes, "max_size": max_size}, "These are not kernel problems.")
    if is_harbor_source(tasks):
        from rlvr_lab.audit.agents import audit_suite

        _refuse(for_text, "Harbor tasks are audited by their own tests.")
        return audit_suite(tasks, replace(options, sandbox=sandbox, grading=grading, network=network), sample)
    if verifier is None or tasks is None:
        raise InputError(
            "Give a verifier and its tasks. Only Harbor tasks and kernel problems need no --verifier."
        )
    if grading != "separate" or network:
        raise InputError("grading and network are for Harbor tasks, and these are not. Leave them out.")
    as_messages("", system=system, template=template)
    with opened(verifier, sandbox) as reward:
        if holdout is None:
            suite = load_tasks(tasks, seed=seed, fields=fields, needs=reward.needs)
        else:
            pool = training_pool(tasks, seed=seed, fields=fields, needs=reward.needs)
            suite = split_tasks(pool, holdout, seed=seed)[1]
        options = replace(
            options,
            purpose=purpose or reward.purpose,
            sample=int(sample or (COSTLY_SAMPLE if is_costly(reward) else Options.sample)),
            seconds=float("inf") if sample else Options.seconds,
            sandbox=None if verifier in KIND_NAMES and verifier not in SANDBOXED else sandbox,
            system=system,
            template=template,
            form=form,
        )
        return replace(examine(reward, suite, options), address=address_of(verifier))


@contextmanager
def opened(verifier: Any, sandbox: Any) -> Iterator[Verifier]:
    """As a Verifier. A sandbox that is opened for it is closed afterwards."""
    with ExitStack() as stack:
        named = isinstance(verifier, str) and verifier in KIND_NAMES
        reward = as_verifier(verifier, sandbox=sandbox if named else None)
        if named and isinstance(sandbox, str | None):
            for box in sandboxes_of(reward):
                stack.callback(box.close)
        yield reward


def examine(verifier: Verifier, tasks: Sequence[Task], options: Options, kind: Kind | None = None) -> Audit:
    """The audit of a verifier and tasks that are already loaded."""
    kind = kind or choose_kind(verifier, tasks, options.purpose)
    with kind.runner(verifier, options) as runner:
        bench = Harness(verifier, tasks, options, runner, Marks.declared(verifier, options.purpose))
        kind.examine(bench)
    if bench.hangs:
        rest = (
            "the audit stopped early" if bench.hangs.total() >= MOST_HANGS else "cases like it were left out"
        )
        bench.note(f"Each hang costs {options.timeout:g} s, so {rest}. Mend it, and audit again.")
    if options.fuzz and len(tasks) > options.sample:
        bench.note(
            f"This is a sample: up to {options.sample} tasks got every case, and the suite checks read all "
            f"{len(tasks):,}. Another seed draws others, and --sample more."
        )
    if options.fuzz:
        bench.findings += (kind.check_suite or check_suite)(tasks, options)
    return Audit(
        verifier=verifier.name,
        purpose=options.purpose,
        kind=kind.name,
        seed=options.seed,
        tasks=len(tasks),
        sampled=len({trial.case.task.id for trial in bench.trials}),
        findings=read_findings(bench),
        floor=bench.floor,
        false_accepts=rate(bench, right=False) if options.fuzz else None,
        false_rejects=rate(bench, right=True) if options.fuzz else None,
        forms=tuple(bench.forms),
        notes=tuple(bench.notes),
        trials=tuple(bench.trials),
        marks=bench.marks,
        options=options,
    )


def _refuse(options: Mapping[str, Any], why: str) -> None:
    if given := [name for name, value in options.items() if value]:
        raise InputError(f"{why} Leave out {given[0]}.")


def _check(purpose: Any, seed: Any, sample: Any, timeout: Any, form: Any) -> None:
    if purpose not in (None, *get_args(Purpose)):
        raise InputError(f"The purpose is {purpose!r}. Give one of: {', '.join(get_args(Purpose))}.")
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(f"seed is {seed!r}. Give a whole number, 0 or more.")
    if sample is not None and (not isinstance(sample, Integral) or int(sample) < 1):
        raise InputError(f"sample is {sample!r}. Give a number of tasks, at least 1.")
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= 3600:
        raise InputError(f"timeout is {timeout!r}. Give seconds, above 0 and at most 3600.")
    if form is not None and str(form).count("{answer}") != 1:
        raise InputError(f"The form {form!r} needs one place for the answer. Write {{answer}} where it goes.")
