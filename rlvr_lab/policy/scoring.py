"""Log-probabilities of given completions, and their gradient, one bounded pack at a time.

Where sampling filled an `ActivationCache`, the gradient is taken from that, with no forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlvr_lab.policy.attention import Pack, hidden_states, own_attention, packs
from rlvr_lab.policy.matmul import gradients_in_place

ACTIVATION_BYTES = 800 * 2**20  # About what a pack's backward pass needs, and never held at the same time.
_HEAD_TOKENS = 256  # Each has a logit for every token of the vocabulary, three times over.

Pair = tuple[tuple[int, ...], tuple[int, ...]]
"""A prompt's tokens and its completion's."""

Record = Callable[[int, Sequence[Tensor]], None]
"""(layer, its input and then the outputs of `_projections`), each with a column for each token.

After the last layer comes one more call, with the input of the final norm.
"""


def _projections(layer: Any) -> list[torch.nn.Linear]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        attention.q_proj,
        attention.k_proj,
        attention.v_proj,
        attention.o_proj,
        mlp.gate_proj,
        mlp.up_proj,
    ]


class ActivationCache:
    """What each layer gave for each token during sampling.

    It holds only while the weights stand still, and only for a plain Llama or Qwen2. Tokens past its capacity are
    left out, and their completions get a forward pass as usual.
    """

    def __init__(self, model: Any, most_tokens: int) -> None:
        self.body = model.base_model
        self.widths = [model.config.hidden_size, *(p.out_features for p in _projections(self.body.layers[0]))]
        layers = len(self.body.layers)
        self.capacity = min(most_tokens, ACTIVATION_BYTES // (4 * layers * sum(self.widths)))
        # A tensor for each layer fits the gaps that the allocator has. One large one would need new memory.
        self.layers = [torch.empty(self.capacity, sum(self.widths)) for _ in range(layers)]
        self.layers.append(torch.empty(self.capacity, self.widths[0]))
        self.rows: dict[tuple[int, ...], int] = {}  # From a sequence to the row of its last token.
        self.used = 0

    def __contains__(self, sequence: tuple[int, ...]) -> bool:
        return sequence in self.rows

    def clear(self) -> None:
        self.layers, self.rows, self.capacity = [], {}, 0

    def recorder(self, sequences: Sequence[tuple[int, ...]]) -> Record | None:
        """For a pass that reads the last token of each sequence, in order. None once the cache is full."""
        start, end = self.used, self.used + len(sequences)
        self.used = end
        if end > self.capacity:
            return None
        self.rows.update(zip(sequences, range(start, end), strict=True))

        def record(layer: int, columns: Sequence[Tensor]) -> None:
            self.layers[layer][start:end] = torch.cat(tuple(columns))[:, : end - start].T

        return record

    def backward(self, pack: Pack, at_the_end: Callable[[Tensor], Tensor]) -> None:
        """Go back through the model a layer at a time, which uses the cache up.

        `at_the_end` is given the last layer's output, and returns the gradient with respect to it.
        """
        rows = torch.tensor([self.rows[sequence] for sequence in pack.sequences()])
        x = self.layers.pop()[rows].requires_grad_()
        hidden = self.body.norm(x)
        hidden.backward(at_the_end(hidden.detach()))
        angles = self.body.rotary_emb(x, pack.positions)
        known: dict[Tensor, Tensor] = {}
        with own_attention(self.body), gradients_in_place(self.body, known):
            for layer in self.body.layers[::-1]:
                upstream = x.grad
                x, *outputs = self.layers.pop().index_select(0, rows).split(self.widths, dim=1)
                x = x.clone().requires_grad_()
                known.clear()
                for linear, output in zip(_projections(layer), outputs, strict=True):
                    known[linear.weight] = output if linear.bias is None else output - linear.bias.detach()
                known[layer.mlp.down_proj.weight] = torch.zeros_like(x)  # No gradient depends on its value.
                layer(x[None], position_embeddings=angles, attend=pack.attend)[0].backward(upstream)
        if self.body.embed_tokens.weight.requires_grad:
            self.body.embed_tokens(pack.tokens[0]).backward(x.grad)


@dataclass(frozen=True)
class Scored:
    """The completion tokens of one pack. Each is token `columns[i]` of completion `rows[i]`."""

    rows: Tensor
    columns: Tensor
    logprobs: Tensor
    entropies: Tensor | None


def _read(pair: Pair) -> tuple[int, ...]:
    """A completion's last token is predicted and never read."""
    return pair[0] + pair[1][:-1]


def _places(pack: Pack, pairs: Sequence[Pair]) -> Tensor:
    """A line for each completion token: its row, its column, the node that predicts it, and the token."""
    return torch.tensor(
        [
            (row, column, path[len(pairs[row][0]) - 1 + column], token)
            for row, path in pack.paths.items()
            for column, token in enumerate(pairs[row][1])
        ]
    )


def _score(
    model: Any, hidden: Tensor, places: Tensor, temperature: float, *, entropy: bool = False
) -> Scored:
    rows, columns, nodes, tokens = places.T
    predictors, which = nodes.unique(return_inverse=True)
    logits = model.get_output_embeddings()(hidden[predictors])  # (predictors, vocabulary)
    logprobs = (logits if temperature == 1 else logits.div_(temperature)).log_softmax(dim=-1)
    with torch.no_grad():
        entropies = -logits.copy_(logprobs).exp_().mul_(logprobs).sum(dim=-1)[which] if entropy else None
    return Scored(rows, columns, logprobs[which, tokens], entropies)


def score_packs(
    model: Any, pairs: Sequence[Pair], *, temperature: float, entropy: bool = False
) -> Iterator[Scored]:
    """Score every completion token. Call backward on a pack before taking the next, and memory stays bounded."""
    for pack in packs([_read(pair) for pair in pairs]):
        if len(places := _places(pack, pairs)):
            hidden = hidden_states(model, pack.tokens, pack.positions, pack.attend)[0]
            yield _score(model, hidden, places, temperature, entropy=entropy)


def add_gradient(
    model: Any,
    pairs: Sequence[Pair],
    weights: Tensor,
    *,
    temperature: float,
    activations: ActivationCache | None = None,
) -> None:
    """Add the gradient of `sum(weights * logprobs)` to the model's. `weights` is (completions, tokens).

    Tokens after a completion's last non-zero weight cannot affect that sum, so they are never computed.
    That skips uniform groups whole. `activations` must come from these very weights, and are used up.
    """
    needed = ((weights != 0) * torch.arange(1, weights.shape[1] + 1)).amax(dim=1).tolist()
    uncached = {row: (pairs[row][0], pairs[row][1][:length]) for row, length in enumerate(needed) if length}
    cached = {
        row: uncached.pop(row)
        for row in list(uncached)
        if activations and _read(uncached[row]) in activations
    }
    # A pack reads a few hundred rows of the embedding table, so only those are added to its gradient.
    table = model.get_input_embeddings()
    if table.weight.requires_grad and table.weight.grad is None:
        table.weight.grad = torch.zeros_like(table.weight)
    was_sparse, table.sparse = table.sparse, True
    try:
        if activations and cached:
            _add_from_cache(model, activations, list(cached.values()), weights[list(cached)], temperature)
        if activations:
            activations.clear()
        with gradients_in_place(model):
            for scored in score_packs(model, list(uncached.values()), temperature=temperature):
                scored.logprobs.backward(weights[list(uncached)][scored.rows, scored.columns])
    finally:
        table.sparse = was_sparse


def _add_from_cache(
    model: Any, activations: ActivationCache, pairs: Sequence[Pair], weights: Tensor, temperature: float
) -> None:
    [pack] = packs([_read(pair) for pair in pairs], activations.capacity)
    places = _places(pack, pairs)

    def through_the_head(hidden: Tensor) -> Tensor:
        hidden.requires_grad_()
        with gradients_in_place(model):
            for some in places[places[:, 2].argsort()].tensor_split(-(-len(places) // _HEAD_TOKENS)):
                scored = _score(model, hidden, some, temperature)
                scored.logprobs.backward(weights[scored.rows, scored.columns])
        assert hidden.grad is not None
        return hidden.grad

    activations.backward(pack, through_the_head)
