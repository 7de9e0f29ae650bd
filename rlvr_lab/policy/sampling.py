"""Sampling that does no work twice.

Rows with the same history are one *branch*: one slot of a preallocated cache, and one row of each forward
pass. A branch forks when its rows draw different tokens, and gives up its slot when they end.
Each row still draws its own tokens from the model's full distribution.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlvr_lab.policy.attention import Pack, common_length, hidden_states, packs
from rlvr_lab.policy.decoding import decoding_step
from rlvr_lab.policy.device import reusing_memory
from rlvr_lab.policy.matmul import round_rows, thin_matmuls
from rlvr_lab.policy.scoring import ActivationCache, Record

KV_BYTES = 800 * 2**20
MAX_ROWS = 128
_PROMPT_TOKENS = 1536  # In one pass. No gradient is kept, so it can be more than in training.


@dataclass(frozen=True)
class Sample:
    """One completion, with its stop token if it reached one, and each token's log-probability and entropy."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@torch.inference_mode()
def sample_tokens(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    temperature: float,
    stop: Collection[int],
    generator: torch.Generator | None = None,
    activations: ActivationCache | None = None,
) -> list[Sample]:
    """One completion to each prompt; repeat a prompt for a group. Temperature 0 is greedy. It fills `activations`."""
    # Drawn up front, so that a row's completion does not depend on how the rows are batched.
    draws = torch.rand(len(prompts), max_tokens, generator=generator)
    samples: list[Sample] = []
    if not prompts:
        return samples
    batches = -(-len(prompts) // max(1, min(MAX_ROWS, KV_BYTES // _row_bytes(model, prompts, max_tokens))))
    with reusing_memory(), thin_matmuls(model):
        for rows in torch.arange(len(prompts)).tensor_split(batches):
            samples += _sample_batch(
                model, [tuple(prompts[row]) for row in rows], draws[rows], temperature, stop, activations
            )
    return samples


def _sample_batch(
    model: Any,
    prompts: list[tuple[int, ...]],
    draws: Tensor,
    temperature: float,
    stop: Collection[int],
    activations: ActivationCache | None,
) -> list[Sample]:
    samples = [Sample() for _ in prompts]
    distinct = list(dict.fromkeys(prompts))
    branches = [[row for row, prompt in enumerate(prompts) if prompt == one] for one in distinct]
    cache = KVCache(model, distinct, slots=len(prompts), max_tokens=draws.shape[1])
    hidden = cache.read_prompts(activations)  # (branches, hidden size)
    for step in range(draws.shape[1]):
        logits = model.get_output_embeddings()(hidden)[: len(branches)].contiguous()  # (branches, vocabulary)
        logprobs = (logits if temperature in (0, 1) else logits.div_(temperature)).log_softmax(dim=-1)
        probabilities = logprobs.exp()
        entropies = (-torch.linalg.vecdot(probabilities, logprobs)).tolist()
        cumulative = probabilities.cumsum_(dim=-1)
        if not cumulative[:, -1].isfinite().all():
            raise FloatingPointError("The model's output holds NaN: its weights have diverged.")

        children: dict[tuple[int, int], list[int]] = {}  # (slot, token) -> rows
        for slot, rows in enumerate(branches):
            if temperature == 0:
                tokens = logprobs[slot].argmax().expand(len(rows))
            else:  # The inverse of the cumulative distribution. Far cheaper than torch.multinomial.
                tokens = torch.searchsorted(cumulative[slot], (1 - draws[rows, step]) * cumulative[slot, -1])
            for row, token, logprob in zip(
                rows, tokens.tolist(), logprobs[slot, tokens].tolist(), strict=True
            ):
                samples[row].tokens.append(token)
                samples[row].logprobs.append(logprob)
                samples[row].entropies.append(entropies[slot])
                if token not in stop:
                    children.setdefault((slot, token), []).append(row)
        if not children or step + 1 == draws.shape[1]:
            break
        order = cache.fork(list(children))
        branches = [children[child] for child in order]
        record = (
            activations.recorder([(*prompts[row], *samples[row].tokens) for row, *_ in branches])
            if activations
            else None
        )
        hidden = cache.read_next([token for _, token in order], record)
    return samples


class KVCache:
    """The keys and values of every branch that is being sampled.

    The prefix that all prompts share, such as a system message and worked examples, is stored once. The rest has
    one slot a branch, with prompts right-aligned so that all branches write the same column.
    """

    def __init__(self, model: Any, prompts: list[tuple[int, ...]], *, slots: int, max_tokens: int) -> None:
        self.model, self.prompts, self.step = model, prompts, decoding_step(model)
        self.prefix = _shared_prefix(prompts)
        longest = max(map(len, prompts))
        self.filled = longest - self.prefix
        self.shared = torch.empty(_shape(model, 1, self.prefix))[:, :, 0]
        self.store = torch.empty(_shape(model, slots, self.filled + max_tokens))
        self.padding = torch.zeros(slots, dtype=torch.long)
        self.padding[: len(prompts)] = torch.tensor([longest - len(prompt) for prompt in prompts])

    def read_prompts(self, activations: ActivationCache | None = None) -> Tensor:
        """Fill one slot for each prompt, and return the hidden state after each."""
        hidden = torch.empty(len(self.prompts), self.model.config.hidden_size)
        for pack in packs(self.prompts, _PROMPT_TOKENS):
            record = activations.recorder(pack.sequences()) if activations else None
            hidden[list(pack.paths)] = self._read_pack(pack, record)
        return hidden

    def _read_pack(self, pack: Pack, record: Record | None) -> Tensor:
        slots, paths = torch.tensor(list(pack.paths)), list(pack.paths.values())
        # Padding repeats a real node: it is masked, but must be finite.
        own = [[0] * (self.prefix + self.filled - len(path)) + path[self.prefix :] for path in paths]
        nodes = torch.tensor(own, dtype=torch.long)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            for kind, states in enumerate((key, value)):
                self.shared[layer, kind] = states[0, :, : self.prefix]
                self.store[layer, kind, slots, :, : self.filled] = states[0, :, nodes].transpose(0, 1)
            return pack.attend(layer, query, key, value, scale)

        def attend_as_branches(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
        ) -> Tensor:
            query, key, value = (states.transpose(0, 2).contiguous() for states in (query, key, value))
            return attend(layer, query, key, value, scale).transpose(0, 2)

        last = [path[-1] for path in paths]
        if record:  # Only the decoding step can record activations.
            return self.step(pack.tokens[0], pack.positions[0], attend_as_branches, record)[last]
        return hidden_states(self.model, pack.tokens, pack.positions, attend)[0, last]

    def fork(self, children: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Give the (parent slot, token) pairs the first slots, copying as few as possible. Returns them by slot."""
        placed: dict[int, tuple[int, int]] = {}
        for child in children:
            if child[0] < len(children):
                placed.setdefault(child[0], child)
        moving = [child for child in children if placed.get(child[0]) != child]
        free = [slot for slot in range(len(children)) if slot not in placed]  # No child descends from these.
        for slot, child in zip(free, moving, strict=True):
            self.store[:, :, slot, :, : self.filled] = self.store[:, :, child[0], :, : self.filled]
            self.padding[slot] = self.padding[child[0]]
            placed[slot] = child
        return [placed[slot] for slot in range(len(children))]

    def read_next(self, tokens: list[int], record: Record | None = None) -> Tensor:
        """Add one token to each of the first slots, and return the hidden state after each, then some spare rows."""
        count, column = len(tokens), self.filled
        self.filled += 1
        padding = self.padding[:count, None]
        mask = torch.where(torch.arange(self.filled) < padding, -torch.inf, 0.0)[:, None, None]
        live = self.store[:, :, :count, :, : self.filled]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            (shared_keys, shared_values), (keys, values) = self.shared[layer], live[layer]
            keys[:, :, column:], values[:, :, column:] = key[:count], value[:count]
            # b: branch, h: key head, q: the query heads that use it, t: token, d: head size.
            grouped = query[:count].reshape(count, keys.shape[1], -1, query.shape[-1]).contiguous()
            grouped = grouped * (scale or query.shape[-1] ** -0.5)
            scores = [torch.einsum("bhqd,htd->bhqt", grouped, shared_keys), (grouped @ keys.mT).add_(mask)]
            on_shared, on_own = (
                torch.cat(scores, dim=-1).softmax(dim=-1).split([self.prefix, self.filled], dim=-1)
            )
            out = (on_own @ values).add_(torch.einsum("bhqt,htd->bhqd", on_shared, shared_values))
            out = out.view(count, *query.shape[1:])
            return out if len(rows) == count else out.index_select(0, rows)

        rows = torch.arange(round_rows(count)).clamp(max=count - 1)  # Spare rows repeat the last.
        positions = self.prefix + column - padding
        return self.step(torch.tensor(tokens)[rows], positions[rows, 0], attend, record)


def _shape(model: Any, slots: int, length: int) -> torch.Size:
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return torch.Size((config.num_hidden_layers, 2, slots, heads, length, head_size))


def _shared_prefix(prompts: Sequence[Sequence[int]]) -> int:
    return common_length(min(prompts, key=tuple), max(prompts, key=tuple))


def _row_bytes(model: Any, prompts: Sequence[Sequence[int]], max_tokens: int) -> int:
    return 4 * _shape(model, 1, max(map(len, prompts)) - _shared_prefix(prompts) + max_tokens).numel()
