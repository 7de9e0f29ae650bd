"""Many-turn episodes as tokens to train on: the model's are marked 1, and the environment's 0.

An episode is one list of tokens that only grows. A reply is added as it was sampled, and never turned into text and
back, so the model is trained on exactly what it wrote, after exactly what it read.
"""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from numbers import Integral
from time import perf_counter
from typing import TYPE_CHECKING, Any

from rlvr_lab.agents import Episode, HarborTask, Trial, load_harbor_tasks, oracle_fault
from rlvr_lab.agents.environment import as_trial
from rlvr_lab.agents.episode import check_options, is_passing
from rlvr_lab.agents.shell import opening
from rlvr_lab.errors import InputError
from rlvr_lab.policy import Completion
from rlvr_lab.runs.digests import digest
from rlvr_lab.sandbox import Sandbox, SandboxError, Snapshot, Unsupported, open_sandbox
from rlvr_lab.verifiers import Score

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy

CONCURRENCY = 16


@dataclass(frozen=True)
class Rollout:
    """`env_mask` is TRL's name. It holds 1 for each of `completion_ids` that the model wrote, and 0 for the rest."""

    trial: Trial
    prompt_ids: list[int]
    completion_ids: list[int]
    env_mask: list[int]


@dataclass
class _Playing:
    episode: Episode
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)

    def add(self, tokens: list[int], *, own: bool) -> None:
        self.tokens += tokens
        self.mask += [int(own)] * len(tokens)

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """A fault of the sandbox leaves this episode unscored, and the others go on."""
        try:
            return action(*arguments) if self.episode.score is None else None
        except (SandboxError, Unsupported) as error:
            self.episode.score = _unscored(error)
            return None


def sample_episodes(
    policy: "LocalPolicy",
    tasks: Sequence[HarborTask],
    *,
    max_turns: int,
    max_tokens: int,
    temperature: float = 1.0,
    seed: int = 0,
    sandbox: Sandbox | str | None = None,
    grading: str = "separate",
    network: bool = False,
    concurrency: int = CONCURRENCY,
    sound: set[str] | None = None,
) -> list[Rollout]:
    """One episode of each task. Repeat a task for a group, which starts from one snapshot.

    A task is unscored if its own solution fails here. `sound` gathers the names of those that need no second check.
    """
    if not policy.tokenizer.chat_template:
        raise InputError("Agent tasks need a model with a chat template. Choose an instruct model.")
    distinct, sound = {task.name: task for task in tasks}, set() if sound is None else sound
    prompts = {name: policy.encode(opening(task)) for name, task in distinct.items()}
    for name, tokens in prompts.items():
        policy.check_fits(f"The prompt of task {name!r}", tokens, max_tokens)
    players: list[_Playing] = []

    def end_machines() -> None:
        for player in players:
            player.episode.__exit__()

    with ExitStack() as held, ExitStack() as working:
        if isinstance(sandbox, str | None):
            sandbox = held.enter_context(open_sandbox(sandbox))
        rules: dict[str, Any] = {"sandbox": sandbox, "grading": grading, "network": network}
        # On the way out: end the machines, which frees the threads; wait; then end any that was just starting.
        held.callback(end_machines)
        pool = working.enter_context(ThreadPoolExecutor(concurrency, "rlvr-lab episode"))
        working.callback(end_machines)
        working.callback(pool.shutdown, wait=False, cancel_futures=True)

        prepared = pool.map(lambda task: _prepare(task, rules, sound, held), distinct.values())
        starts = dict(zip(distinct, prepared, strict=True))
        for task in tasks:
            snapshot, fault = starts[task.name]
            episode = Episode(task, start=snapshot, **rules)
            episode.shown = opening(task)
            episode.score = fault
            players.append(_Playing(episode, prompts[task.name]))
        for first in range(0, len(players), concurrency):
            wave = players[first : first + concurrency]
            _play(policy, wave, pool, max_turns, max_tokens, temperature, seed=[seed, first])

    for player in players:
        if not player.tokens:  # It never began, and TRL takes no empty completion.
            player.add([policy.tokenizer.eos_token_id], own=False)
    return [Rollout(as_trial(p.episode, "shell"), list(p.prompt), p.tokens, p.mask) for p in players]


def _prepare(
    task: HarborTask, rules: dict[str, Any], sound: set[str], held: ExitStack
) -> tuple[Snapshot | None, Score | None]:
    """The state that a task's group starts from, or why the task cannot be scored."""
    if task.name not in sound and (fault := oracle_fault(task, **rules)):
        return None, Score(None, "error", detail=fault)
    sound.add(task.name)
    try:
        with Episode(task, **rules) as first:
            try:
                return held.enter_context(first.machine.snapshot()), None
            except Unsupported:  # This back end has no snapshots, so each episode starts from the image.
                return None, None
    except (SandboxError, Unsupported, OSError) as error:
        return None, _unscored(error)


def _unscored(error: Exception) -> Score:
    return Score(None, "error", detail=str(error), retry=is_passing(error))


def _play(
    policy: "LocalPolicy",
    players: list[_Playing],
    pool: Executor,
    max_turns: int,
    max_tokens: int,
    temperature: float,
    seed: list[int],
) -> None:
    """The episodes take their turns together: one batch for the model, then all the commands at once."""
    room, stop = getattr(policy.model.config, "max_position_embeddings", None), policy.stop_tokens()
    list(pool.map(lambda player: player.attempt(player.episode.__enter__), players))
    live = [player for player in players if player.episode.score is None]
    for turn in count(1):
        if not live:
            break
        began, contexts = perf_counter(), [player.prompt + player.tokens for player in live]
        turn_seed = int(digest([*seed, turn])[:8], 16) >> 1
        replies = policy.sample_ids(contexts, max_tokens=max_tokens, temperature=temperature, seed=turn_seed)
        share, said = (perf_counter() - began) / len(live), []
        for player, context, reply in zip(live, contexts, replies, strict=True):
            player.add(reply, own=True)
            player.episode.seconds["model"] += share
            text = policy.tokenizer.decode(reply, skip_special_tokens=True)
            said.append(Completion(text, len(reply), reply[-1] not in stop, len(context)))

        outputs = pool.map(lambda player, reply: player.attempt(player.episode.act, reply), live, said)
        waiting = [(player, seen) for player, seen in zip(live, outputs, strict=True) if seen is not None]
        live = []
        for player, seen in waiting:
            shown = _between_replies(policy, player.tokens[-1], seen)
            if turn == max_turns:
                player.episode.stop = "turns"
            elif room and len(player.prompt) + len(player.tokens) + len(shown) + max_tokens > room:
                player.episode.stop = "context"
            else:
                player.add(shown, own=False)
                live.append(player)

    def finish(player: _Playing) -> None:
        player.attempt(player.episode.grade)
        player.episode.__exit__()

    list(pool.map(finish, players))


def _between_replies(policy: "LocalPolicy", last: int, output: str) -> list[int]:
    """What the chat template puts after a reply: its end, unless the model wrote that, the output, and the next cue."""
    turns = [("user", "?"), ("assistant", "REPLY"), ("user", output)]
    chat = policy.tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        add_generation_prompt=True,
        tokenize=False,
        **policy.chat_template_kwargs,
    )
    tokens = policy.tokenizer.encode(chat.partition("REPLY")[2], add_special_tokens=False, verbose=False)
    return tokens[1:] if tokens[0] == last and last in policy.tokenizer.added_tokens_decoder else tokens


# Harbor tasks for your own TRL trainer: a data set, a `rollout_func` and a reward. Importing this loads no torch.


if TYPE_CHECKING:
    from datasets import Dataset

    from rlvr_lab.policy.local import LocalPolicy

# Episodes are drawn from the trainer's own model, and from its whole distribution. These are the values that say so.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "use_vllm": (False,),
    "use_transformers_continuous_batching": (False,),
    "top_p": (1.0,),
    "top_k": (0, None),
    "min_p": (0, None),
    "repetition_penalty": (1.0,),
    "generation_kwargs": ({}, None),
    "fsdp": ([], "", False, None),
    "deepspeed": (None,),
}


def check_trl_options(options: dict[str, Any]) -> None:
    if unserved := [name for name, values in _NEUTRAL.items() if options.get(name, values[0]) not in values]:
        raise InputError(
            f"Episodes are sampled from the whole distribution of one unsharded model in this process, "
            f"so TRL's {unserved[0]} does not apply. Leave it out."
        )


class TrlRollout:
    """A TRL `rollout_func`. It holds no machine between calls."""

    def __init__(self, tasks: Any, sandbox: Sandbox | str | None, rules: dict[str, Any]) -> None:
        check_options(rules["grading"], rules["network"])
        for name, most in (("max_turns", 10_000), ("concurrency", 1024)):
            value = rules[name]
            if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
                raise InputError(f"{name} is {value!r}. Give a whole number from 1 to {most:,}.")
            rules = rules | {name: int(value)}
        self.tasks = {task.name: task for task in load_harbor_tasks(tasks)}
        self.sandbox, self.rules = open_sandbox(sandbox), rules
        if self.sandbox is not sandbox:  # Kept open between calls, for the images that it has built.
            weakref.finalize(self, self.sandbox.close)
        self._sound: set[str] = set()

    @property
    def dataset(self) -> "Dataset":
        """A row for each task. Its `prompt` is the task's name, as two tasks may share an instruction."""
        from datasets import Dataset

        return Dataset.from_dict({"prompt": list(self.tasks)})

    @staticmethod
    def reward(trial: Sequence[Trial], **unused: Any) -> list[float | None]:
        """What the task's tests gave. As a trainer's only reward, its None leaves a trial out of its group."""
        return [each.score.reward for each in trial]

    def sample(self, policy: "LocalPolicy", names: Sequence[str], **sampling: Any) -> list[Rollout]:
        if unknown := [name for name in names if not isinstance(name, str) or name not in self.tasks]:
            raise InputError(
                f"The prompt {unknown[0]!r:.60} is no task's name. Train on the rollout's .dataset."
            )
        tasks = [self.tasks[name] for name in names]
        return sample_episodes(
            policy, tasks, sandbox=self.sandbox, sound=self._sound, **self.rules, **sampling
        )

    def __call__(self, prompts: Sequence[str], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt for its group."""
        import torch

        from rlvr_lab.policy.local import borrow

        args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
        check_trl_options(vars(args))
        if not args.max_completion_length:
            raise InputError(
                "max_completion_length is the limit on each reply of an episode. Give it a number."
            )
        seed = int(torch.randint(2**31, ()))  # TRL seeds torch for each process, and restores it on resume.
        was_training = model.training
        model.eval()
        try:
            rollouts = self.sample(
                borrow(model, trainer.processing_class, args.chat_template_kwargs),
                prompts,
                max_tokens=args.max_completion_length,
                temperature=args.temperature,
                seed=seed,
            )
        finally:
            model.train(was_training)
        columns = ("prompt_ids", "completion_ids", "env_mask", "trial")
        return {name: [getattr(each, name) for each in rollouts] for name in columns} | {"logprobs": None}


def trl_rollout(
    tasks: Any,
    *,
    max_turns: int = 20,
    sandbox: Sandbox | str | None = None,
    grading: str = "separate",
    network: bool = False,
    concurrency: int = CONCURRENCY,
) -> TrlRollout:
    """Harbor tasks, for `GRPOTrainer(rollout_func=it, reward_funcs=it.reward, train_dataset=it.dataset)`.

    The trainer's `max_completion_length` is the limit on each reply. At most `concurrency` episodes run at once.
    """
    rules = {"max_turns": max_turns, "grading": grading, "network": network, "concurrency": concurrency}
    return TrlRollout(tasks, sandbox, rules)
