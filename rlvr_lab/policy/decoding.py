"""One step of decoding: the model reads one new token for each branch.

For so few rows, transformers' layers spend much of the step outside their matrix products. So a plain Llama or
Qwen2 is written out here in fewer operations, with a column for each branch. Any other model, and one with
LoRA layers, runs its own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rlvr_lab.policy.attention import Attend, hidden_states
from rlvr_lab.policy.matmul import arranged, matmul
from rlvr_lab.policy.scoring import Record

Step = Callable[[Tensor, Tensor, Attend, Record | None], Tensor]
"""(tokens, positions, attend, record) -> the last layer's output, (branches, hidden size)."""


def decoding_step(model: Any) -> Step:
    return partial(_fused_step if is_plain_llama(model) else _model_step, model)


def is_plain_llama(model: Any) -> bool:
    """False too if anyone has replaced a layer or hooked into one, since `_fused_step` calls none."""
    return (
        model.config.model_type in ("llama", "qwen2")
        and model.config.hidden_act == "silu"
        and all(
            (type(m) in (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU))
            or type(m).__module__.startswith(("transformers.models.", "transformers.activations"))
            for m in model.modules()
        )
        and not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    )


def _model_step(
    model: Any, tokens: Tensor, positions: Tensor, attend: Attend, record: Record | None
) -> Tensor:
    return hidden_states(model, tokens[:, None], positions[:, None], attend)[:, 0]


def _fused_step(
    model: Any, tokens: Tensor, positions: Tensor, attend: Attend, record: Record | None
) -> Tensor:
    body, count = model.base_model, len(tokens)
    x = body.embed_tokens(tokens).T.contiguous()  # (hidden size, branches)
    cos, sin = (part[0].T.contiguous().view(2, -1, count) for part in body.rotary_emb(x, positions[None]))
    sin[0].neg_()

    def rotated(heads: Tensor) -> Tensor:
        halves = heads.view(-1, *cos.shape)  # (heads, 2, head size / 2, branches)
        return halves.flip(1).mul_(sin).addcmul_(halves, cos)

    def by_branch(heads: Tensor) -> Tensor:
        return heads.view(-1, 2 * cos.shape[1], 1, count).permute(
            3, 0, 2, 1
        )  # (branches, heads, 1, head size)

    for index, layer in enumerate(body.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, _norm(layer.input_layernorm, x)
        query, key, value = (
            _linear(p, normed) for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        heads = by_branch(rotated(query)), by_branch(rotated(key)), by_branch(value)
        mixed = _linear(attention.o_proj, attend(index, *heads, attention.scaling).reshape(count, -1).T)
        middle = x + mixed
        normed = _norm(layer.post_attention_layernorm, middle)
        gate, up = _linear(mlp.gate_proj, normed), _linear(mlp.up_proj, normed)
        if record:
            record(index, (x, query, key, value, mixed, gate, up))
        x = middle.add_(_linear(mlp.down_proj, arranged(silu(gate, inplace=True).mul_(up))))
    if record:
        record(len(body.layers), (x,))
    return _norm(body.norm, x).T.contiguous()


def _norm(norm: Any, x: Tensor) -> Tensor:
    scale = (x * x).mean(dim=0).add_(norm.variance_epsilon).rsqrt_()
    return arranged((x * scale).mul_(norm.weight[:, None]))


def _linear(layer: Any, x: Tensor) -> Tensor:
    out = matmul(layer.weight, x)
    return out if layer.bias is None else out.add_(layer.bias[:, None])
