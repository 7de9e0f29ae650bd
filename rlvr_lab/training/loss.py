"""GRPO and its relatives as one loss with switches. Lesson 02 builds it line by line.

    A     = (reward - the group's mean) / the group's standard deviation
    ratio = exp(logp - old_logp)
    loss  = -min(ratio * A, clip(ratio) * A) + beta * KL

Tests hold its values and gradients to TRL's trainers. It is for reading and for small experiments: it takes
whole groups on one device, and knows nothing of gradient accumulation. It follows TRL where TRL departs from
the papers: the KL term is weighted by the ratio, RLOO is clipped, and DAPO does not resample uniform groups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from rlvr_lab.errors import InputError

if TYPE_CHECKING:  # Only tensors' own methods are used, so reading VARIANTS does not load torch.
    from torch import Tensor

STD_FLOOR = 1e-4  # Keeps a group of equal rewards from dividing zero by zero.

Ratio = Literal["token", "geometric_mean", "product"]
Average = Literal["sequence", "token", "constant"]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The switches of the loss. Change one with `dataclasses.replace(VARIANTS["grpo"], beta=0)`."""

    scale: bool = True
    """Divide advantages by the standard deviation of the group's rewards."""
    leave_one_out: bool = False
    """A rollout's baseline is the mean reward of the others, not of the whole group."""
    ratio: Ratio = "token"
    """An importance ratio for each token, or one for each rollout: the geometric mean or the product of its tokens'."""
    clip_low: float = 0.2
    clip_high: float = 0.2
    """The gradient stops once the ratio is below 1 - clip_low, or above 1 + clip_high."""
    beta: float = 0.0
    """The weight of the KL penalty."""
    kl_in_reward: bool = False
    """Take the KL penalty out of the reward, instead of adding it to the loss."""
    average: Average = "sequence"
    """Divide a rollout's sum by its own length, by the batch's mean length, or by the length limit."""

    def __post_init__(self) -> None:
        for name, choices in (("ratio", get_args(Ratio)), ("average", get_args(Average))):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}. Use one of: {', '.join(choices)}.")
        for name in ("clip_low", "clip_high", "beta"):
            if not getattr(self, name) >= 0:
                raise InputError(f"{name} is {getattr(self, name)}. Use a number that is 0 or more.")


VARIANTS: dict[str, Variant] = {
    "grpo": Variant(beta=0.04),  # As in DeepSeekMath.
    "dr_grpo": Variant(scale=False, average="constant"),
    "dapo": Variant(clip_high=0.28, average="token"),
    "rloo": Variant(scale=False, leave_one_out=True, ratio="product", beta=0.05, kl_in_reward=True),
    "gspo": Variant(ratio="geometric_mean", clip_low=3e-4, clip_high=4e-4),
}


def group_advantages(rewards: Tensor, *, scale: bool = True, leave_one_out: bool = False) -> Tensor:
    """How much better each rollout did than the others on the same prompt. `rewards` is (..., group).

    A reward of NaN marks a rollout that could not be scored: it gets 0, and is left out of the baseline.
    """
    if rewards.ndim == 0 or rewards.shape[-1] < 2:
        raise InputError(
            f"rewards has shape {tuple(rewards.shape)}. Put groups of at least 2 rollouts on the last axis."
        )
    rewards = rewards if rewards.is_floating_point() else rewards.float()
    count = (~rewards.isnan()).sum(-1, keepdim=True)  # (..., 1)
    centred = rewards - rewards.nanmean(-1, keepdim=True)  # (..., group)
    # Stretched so, it equals the reward minus the mean of the others.
    advantages = centred * count / (count - 1) if leave_one_out else centred
    if scale:
        std = (centred.square().nansum(-1, keepdim=True) / (count - 1)).sqrt()
        advantages = advantages / (std + STD_FLOOR)
    return advantages.nan_to_num(nan=0.0)


def grpo_loss(
    logps: Tensor,
    old_logps: Tensor,
    rewards: Tensor,
    mask: Tensor,
    *,
    variant: Variant | str = "grpo",
    ref_logps: Tensor | None = None,
    max_tokens: int | None = None,
) -> Tensor:
    """The number to minimise. `rewards` is (..., group), and every other tensor is (..., group, tokens).

    `logps`, `old_logps` and `ref_logps` are each token's log-probability under the policy now, the policy
    that sampled it, and the reference. `mask` is false on padding. `max_tokens` is the length limit.
    """
    variant = _named(variant)
    _check_shapes(logps, rewards, old_logps=old_logps, mask=mask, ref_logps=ref_logps)
    mask = mask.bool()
    lengths = mask.sum(-1).clamp(min=1)  # (..., group)
    log_ratio = (logps - old_logps.detach()).where(mask, 0.0)  # (..., group, tokens)

    penalty: Tensor | float = 0.0  # The KL penalty, which keeps the policy near the reference.
    if variant.beta:
        if ref_logps is None:
            raise InputError(f"beta is {variant.beta}, which needs ref_logps. Pass them, or set beta to 0.")
        if variant.kl_in_reward:
            rewards = rewards - variant.beta * (old_logps - ref_logps).detach().where(mask, 0.0).sum(-1)
        else:
            gap = (ref_logps.detach() - logps).where(mask, 0.0)
            # Schulman's k3 estimator. The ratio makes its gradient that of the KL itself, even where it is 1.
            penalty = variant.beta * (gap.exp() - gap - 1) * log_ratio.exp()

    advantages = group_advantages(rewards, scale=variant.scale, leave_one_out=variant.leave_one_out)
    advantages = advantages.unsqueeze(-1)  # (..., group, 1): every token shares its rollout's advantage.

    if variant.ratio == "geometric_mean":
        log_ratio = (log_ratio.sum(-1) / lengths).unsqueeze(-1)
    elif variant.ratio == "product":
        log_ratio = log_ratio.sum(-1, keepdim=True)
    ratio = log_ratio.exp()  # 1 on-policy, where the gradient of `gain` is the plain policy gradient.
    clipped = ratio.clamp(1 - variant.clip_low, 1 + variant.clip_high)
    gain = (ratio * advantages).minimum(clipped * advantages)  # PPO's clipped surrogate objective.

    sums = (penalty - gain).where(mask, 0.0).sum(-1)  # (..., group)
    if variant.average == "sequence":
        return (sums / lengths).mean()
    if variant.average == "token":
        return sums.sum() / mask.sum().clamp(min=1)
    if max_tokens is None or max_tokens < 1:
        raise InputError(
            f"max_tokens is {max_tokens}, and this variant divides by it. Pass the length limit."
        )
    return sums.mean() / max_tokens


def _named(variant: Variant | str) -> Variant:
    if isinstance(variant, Variant):
        return variant
    if variant not in VARIANTS:
        raise InputError(f"There is no variant {variant!r}. Use one of: {', '.join(VARIANTS)}.")
    return VARIANTS[variant]


def _check_shapes(logps: Tensor, rewards: Tensor, **per_token: Tensor | None) -> None:
    """Broadcasting would turn most wrong shapes into a wrong number, with no error."""
    for name, tensor in {"rewards": rewards, **per_token}.items():
        wanted = tuple(logps.shape[:-1] if name == "rewards" else logps.shape)
        if tensor is not None and tensor.shape != wanted:
            raise InputError(f"{name} has shape {tuple(tensor.shape)}. To match logps, make it {wanted}.")
