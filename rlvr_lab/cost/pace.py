"""How long a unit of work takes. The rates are first guesses from arithmetic; a measured run corrects them."""

from dataclasses import dataclass, replace
from math import inf, sqrt

# Across Llama-like models from 135M to 70B parameters, both of these go as the square root of the size.
_CACHED_NUMBERS = 0.73  # Keys and values, for each token of context.
_LONG_CONTEXT = 0.6
_TRAINING_COPIES = 4  # Weights, gradients and Adam's two moments.
_UPDATE_BYTES = 28  # For each parameter, Adam reads four float32 numbers and writes three.


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Seconds, but for the last three."""

    forward: float = 0.0
    """A pass through the weights, which gives each rollout of a batch its next token."""
    token: float = 0.0
    """Computing one token, read or written."""
    cached_token: float = 0.0
    """A new token's look at one earlier token."""
    trained_token: float = 0.0
    update: float = 0.0
    long_context: float = inf
    """The length at which attention doubles a token's arithmetic."""
    batch: int = 1
    """The most rollouts that are sampled at once."""
    heldout: float = 1.0
    """How much slower a held-out point is than the rest predicts."""

    def slower_sampling(self, by: float) -> "Pace":
        return replace(
            self, forward=by * self.forward, token=by * self.token, cached_token=by * self.cached_token
        )


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """An entry of the price file, which explains each key."""

    device: str
    price: float
    teraflops: float
    gigabytes: float
    weight_bytes: float
    batch: int
    memory_gb: float | None = None
    source: str = "your price file"

    def least_gb(self, parameters: float, *, training: bool) -> float:
        """A lower bound, with no activations, KV cache or float32 copy. `training` is of every weight."""
        return parameters * self.weight_bytes * (_TRAINING_COPIES if training else 1) / 1e9

    def pace(self, parameters: float, count: float = 1) -> Pace:
        """On `count` of these, each with a copy of the model and its share of the rollouts."""
        flops, speed = self.teraflops * 1e12 * count, self.gigabytes * 1e9
        return Pace(
            forward=parameters * self.weight_bytes / speed,
            token=2 * parameters / flops,
            cached_token=_CACHED_NUMBERS * sqrt(parameters) * self.weight_bytes / (speed * count),
            trained_token=6 * parameters / flops,
            update=_UPDATE_BYTES * parameters / (speed * count),
            long_context=_LONG_CONTEXT * sqrt(parameters),
            batch=max(1, round(self.batch * count)),
        )
