"""Attention over a prefix tree, so that a token which several sequences share is computed once.

A group shares its prompt, all prompts share the chat template's opening, and completions often begin alike.
In a `Pack` each token keeps its true position and attends only to its ancestors, so every result is the one that
the sequence would get alone. Everything but attention stays the model's own code, LoRA layers included.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ARCHITECTURES = ("llama", "qwen2", "olmo2", "gpt2")  # Those that the tests hold to transformers' results.
PACK_TOKENS = 512  # Bounds the memory of a backward pass. A longer sequence gets a pack to itself.
_BLOCK = 96
_NAME = "rlvr_lab_shared"

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""(layer, query, key, value, scale) -> output. Tensors are (batch, heads, tokens, head size)."""


@dataclass(frozen=True)
class Pack:
    tokens: Tensor  # (1, nodes), depth first
    positions: Tensor  # (1, nodes)
    paths: dict[int, list[int]]  # From a sequence's index to its nodes.
    blocks: list[tuple[Tensor, Tensor]]  # For each run of queries: the nodes that it can see, and its mask.

    def sequences(self) -> list[tuple[int, ...]]:
        """For each node, the tokens from the root down to it."""
        found: list[tuple[int, ...]] = []
        for token, position in zip(self.tokens[0].tolist(), self.positions[0].tolist(), strict=True):
            found.append((*found[-1][:position], token) if position else (token,))
        return found

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = [
            scaled_dot_product_attention(
                queries,
                key.index_select(2, seen),
                value.index_select(2, seen),
                mask,
                scale=scale,
                enable_gqa=True,
            )
            for queries, (seen, mask) in zip(query.split(_BLOCK, dim=2), self.blocks, strict=True)
        ]
        return torch.cat(outputs, dim=2)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def packs(sequences: Sequence[Sequence[int]], limit: int = PACK_TOKENS) -> Iterator[Pack]:
    """Cover every sequence with prefix trees of at most `limit` nodes."""
    paths: dict[int, list[int]] = {}
    tokens: list[int] = []
    previous: Sequence[int] = ()
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = sequences[index]
        # In sorted order, no earlier sequence shares more with this one than its neighbour does.
        shared = common_length(previous, sequence)
        if paths and shared < len(sequence) and len(tokens) + len(sequence) - shared > limit:
            yield _pack(tokens, paths)
            paths, tokens, shared = {}, [], 0
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(sequence) - shared))
        tokens += sequence[shared:]
        paths[index], previous = path, sequence
    if paths:
        yield _pack(tokens, paths)


def _pack(tokens: list[int], paths: dict[int, list[int]]) -> Pack:
    nodes = torch.arange(len(tokens))
    positions, last = torch.empty_like(nodes), nodes.clone()  # `last` is each node's last descendant.
    for path in paths.values():
        positions[path] = torch.arange(len(path))
        last[path] = last[path].clamp(min=path[-1])
    blocks = []
    for queries in nodes.split(_BLOCK):
        visible = (nodes <= queries[:, None]) & (queries[:, None] <= last)  # (queries, nodes)
        seen = nodes[visible.any(dim=0)]
        blocks.append((seen, torch.where(visible[:, seen], 0.0, -torch.inf)))
    return Pack(torch.tensor([tokens]), positions[None], paths, blocks)


def why_not_shared(model: Any) -> str | None:
    """Why this model cannot be served exactly, or None when it can."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"the {config.model_type} architecture is not one of {', '.join(ARCHITECTURES)}"
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return "the fast path is for float32 on a CPU"
    if getattr(config, "use_sliding_window", False):
        return "the model uses sliding-window attention"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "the model's position encoding depends on the longest sequence in a batch"
    if getattr(config, "attention_dropout", 0):
        return "the model has attention dropout"
    return None


def hidden_states(model: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last layer's output for `tokens` at `positions`: (batch, tokens, hidden size)."""
    backbone = (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model
    with own_attention(backbone):
        return backbone(
            input_ids=tokens, position_ids=positions, use_cache=False, attend=attend
        ).last_hidden_state


@contextmanager
def own_attention(backbone: Any) -> Iterator[None]:
    """Inside, each layer hands its attention to the `attend` that it is called with."""
    usual = backbone.config._attn_implementation
    backbone.config._attn_implementation = _NAME
    try:
        yield
    finally:
        backbone.config._attn_implementation = usual


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value, kwargs.get("scaling")).transpose(1, 2), None


AttentionInterface.register(_NAME, _dispatch)
