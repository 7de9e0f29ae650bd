"""Sampling and grading, a batch at a time. A batch's samples depend on the seed and its place, and on nothing else."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import chain, islice

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.config import EvalConfig
from rlvr_lab.evaluation.table import Place, RolloutTable
from rlvr_lab.evaluation.table import Row as Row
from rlvr_lab.policy import Completion, Policy, ServerPolicy
from rlvr_lab.policy.dialects import failed
from rlvr_lab.runs.digests import digest
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier

Batch = dict[Place, Completion]
BATCH_ATTEMPTS = 64
_AHEAD = 8
"""How many times its concurrency a server may run ahead of grading."""


def scored_rows(completions: Sequence[Completion], tasks: Sequence[Task], verifier: Verifier) -> list[Row]:
    pairs = list(zip(completions, tasks, strict=True))
    replied = [(completion.text, task) for completion, task in pairs if completion.error is None]
    scores = iter(
        verifier.batch([text for text, _ in replied], [task for _, task in replied]) if replied else ()
    )
    return [
        {"id": task.id, "prompt": task.prompt, "answer": task.answer, "completion": completion.text}
        | (next(scores).to_dict() if completion.error is None else _unsampled(completion))
        | {"tokens": completion.tokens, "truncated": completion.truncated}
        | {"prompt_tokens": completion.prompt_tokens}
        for completion, task in pairs
    ]


def _unsampled(completion: Completion) -> Row:
    score = Score(None, "error", detail=completion.error or "", retry=completion.retry)
    return score.to_dict() | {"sampled": False}


def batch_rows(batch: Batch, tasks: Sequence[Task], verifier: Verifier) -> list[Row]:
    rows = scored_rows(list(batch.values()), [tasks[task] for task, _ in batch], verifier)
    return [{"run": run} | row for (_, run), row in zip(batch, rows, strict=True)]


def attempts(
    policy: Policy,
    tasks: Sequence[Task],
    verifier: Verifier,
    config: EvalConfig,
    table: RolloutTable,
    too_long: Mapping[int, str],
) -> Generator[tuple[list[Row], Row]]:
    """A row for each attempt that `table` has not settled, a batch at a time, with each batch's timings.

    `too_long` says, by its index, why a task cannot be put to the policy.
    """
    missing = table.missing()
    unsampled = sorted(place for place, row in table.lost.items() if row.get("sampled") is False)
    kept = {
        place: Completion(row["completion"], row["tokens"], row["truncated"], row["prompt_tokens"])
        for place, row in sorted(table.lost.items())
        if row.get("sampled", True)
    }
    if isinstance(policy, ServerPolicy):
        sampled = _served(policy, tasks, config, sorted([*unsampled, *missing]))
    else:
        sampled = _together(policy, tasks, config, missing, unsampled, too_long)
    wanted, clock = {*missing, *table.lost}, time.perf_counter()
    with closing(sampled):
        for batch in chain(_in_batches(kept), sampled):
            ready = time.perf_counter()
            rows = batch_rows(batch, tasks, verifier)
            seconds = {"seconds/sample": ready - clock, "seconds/reward": time.perf_counter() - ready}
            new = [row for place, row in zip(batch, rows, strict=True) if place in wanted]
            wanted.difference_update(batch)
            yield new, {"attempts": len(new), "seconds": sum(seconds.values()), **seconds}
            clock = time.perf_counter()


def _in_batches(completions: Batch) -> Iterable[Batch]:
    pairs = iter(completions.items())
    return iter(lambda: dict(islice(pairs, BATCH_ATTEMPTS)), {})


def _seed(config: EvalConfig, *place: int) -> int:
    # Hashed, as a sum would give seed 1 the samples that seed 0 has one batch later.
    return int(digest([config.seed, *place])[:8], 16) >> 1


def _sample(
    policy: Policy, tasks: Sequence[Task], config: EvalConfig, n: int, seed: int, **options: int
) -> list[Completion]:
    groups = policy.sample(
        [config.messages(task) for task in tasks],
        n=n,
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        seed=seed,
        **options,  # type: ignore[arg-type]
    )
    if [len(group) for group in groups] != [n] * len(tasks):
        raise InputError(f"The policy did not return {n} completions for each prompt. Fix its `sample`.")
    return [completion for group in groups for completion in group]


def _together(
    policy: Policy,
    tasks: Sequence[Task],
    config: EvalConfig,
    missing: Sequence[Place],
    lost: Sequence[Place],
    too_long: Mapping[int, str],
) -> Generator[Batch]:
    """A task's runs share its prompt's computation. A batch that a kill cut into is sampled again whole."""
    for task, run in lost:
        yield {(task, run): _sample(policy, [tasks[task]], config, 1, _seed(config, task, run))[0]}
    size = max(1, BATCH_ATTEMPTS // config.runs)
    for first in sorted({task - task % size for task, _ in missing}):
        some = range(first, min(first + size, len(tasks)))
        fit = [tasks[task] for task in some if task not in too_long]
        completions = iter(_sample(policy, fit, config, config.runs, _seed(config, first)) if fit else ())
        yield {
            (task, run): failed(too_long[task]) if task in too_long else next(completions)
            for task in some
            for run in range(config.runs)
        }


def _served(
    server: ServerPolicy, tasks: Sequence[Task], config: EvalConfig, places: Sequence[Place]
) -> Generator[Batch]:
    """The server is kept busy while we grade, and whatever is ready is the next batch."""

    def ask(task: int, run: int) -> Completion:
        return _sample(server, [tasks[task]], config, 1, _seed(config, task), skip=run)[0]

    pool, unasked = ThreadPoolExecutor(server.concurrency, "rlvr-lab evaluation"), iter(places)
    calls: dict[Future[Completion], Place] = {}
    fault: BaseException | None = None
    try:
        while True:
            if fault is None:
                for place in islice(unasked, _AHEAD * server.concurrency - len(calls)):
                    calls[pool.submit(ask, *place)] = place
            else:  # Nothing more is sent, but what is on its way is kept.
                calls = {call: place for call, place in calls.items() if not call.cancel()}
            if not calls:
                break
            ended = {calls.pop(call): call for call in wait(calls, return_when=FIRST_COMPLETED).done}
            fault = fault or next(filter(None, (call.exception() for call in ended.values())), None)
            if ready := {p: ended[p].result() for p in sorted(ended) if not ended[p].exception()}:
                yield ready
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        while not all(call.done() for call in calls):
            server.close()  # Ends the calls in flight, and any that had only just begun.
            time.sleep(0.01)
        pool.shutdown()
    if fault:
        raise fault
