"""A language model that is small enough to train in a second, and plain enough to score with no code of a candidate's.

It reads the last 8 characters and predicts the next (Bengio et al., 2003). Its weights are five arrays:

    hidden = relu(embed[context].flatten() @ inner + inner_bias)
    logits = hidden @ outer + outer_bias

A candidate chooses the widths. The evaluator reads only those arrays, so a script cannot report its own loss.
"""

import functools
import re
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import safetensors
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax

from rlvr_lab.tasks import Task
from rlvr_lab.tasks.generators import arithmetic, word_problems

CONTEXT, LETTERS = 8, 128
MOST_WEIGHTS = 1_000_000
_NAMES = ("embed", "inner", "inner_bias", "outer", "outer_bias")
_WORD = re.compile(rb"[A-Za-z]+")

Weights = dict[str, np.ndarray]


class BadWeights(ValueError):
    pass


@dataclass(frozen=True)
class Measure:
    loss: float
    """In nats for each character."""
    accuracy: float
    """The share of characters that were its first guess."""


def fresh_texts() -> tuple[bytes, bytes]:
    """Text to train on and held-out text, with every word given a new random spelling of the same length.

    Spelling is most of what this model learns, so weights that were trained earlier know nothing of use. A cipher of
    letters would not do: a script could undo that from their frequencies.
    """

    @functools.cache
    def respelt(word: bytes) -> bytes:
        return bytes(secrets.choice(string.ascii_lowercase.encode()) for _ in word)

    def replaced(match: re.Match[bytes]) -> bytes:
        word = respelt(match[0].lower())
        return word.capitalize() if match[0].istitle() else word

    return _WORD.sub(replaced, training_text()), _WORD.sub(replaced, heldout())


@functools.cache
def training_text() -> bytes:
    return _text(word_problems(2000, difficulty="medium"))


def sums() -> bytes:
    """What the base model was trained on, which has no word problems in it."""
    return _text(arithmetic(2000, difficulty="medium"))


def heldout() -> bytes:
    """Word problems with other calculations, drawn afresh. They never enter a sandbox."""
    return _text(word_problems(200, split="test", difficulty="medium", seed=secrets.randbits(62)))


def read_weights(data: bytes) -> Weights:
    try:
        weights = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise BadWeights("its weights are not a safetensors file of float32 arrays") from None
    if sorted(weights) != sorted(_NAMES):
        raise BadWeights(f"its weights must be called {', '.join(_NAMES)}, and no more")
    width, hidden = (weights[name].shape[-1] if weights[name].ndim else 0 for name in ("embed", "inner"))
    shapes = [(LETTERS, width), (CONTEXT * width, hidden), (hidden,), (hidden, LETTERS), (LETTERS,)]
    for name, shape in zip(_NAMES, shapes, strict=True):
        if weights[name].shape != shape or weights[name].dtype != np.float32:
            raise BadWeights(f"{name} should be float32, with the shape {shape}")
        if not np.isfinite(weights[name]).all():
            raise BadWeights(f"{name} holds numbers that are not finite")
    if sum(array.size for array in weights.values()) > MOST_WEIGHTS:
        raise BadWeights(f"it has over {MOST_WEIGHTS:,} weights")
    return weights


def measure(weights: Weights, text: bytes) -> Measure:
    windows = sliding_window_view(np.frombuffer(text, np.uint8), CONTEXT + 1)  # (characters, context + 1)
    embed, inner, inner_bias, outer, outer_bias = (weights[name].astype(np.float64) for name in _NAMES)
    loss = right = 0.0
    for batch in np.array_split(windows, len(windows) // 1024 + 1):
        context, target = batch[:, :-1], batch[:, -1]
        hidden = np.maximum(embed[context].reshape(len(batch), -1) @ inner + inner_bias, 0)
        logprobs = log_softmax(hidden @ outer + outer_bias, axis=1)  # (batch, letters)
        loss -= logprobs[np.arange(len(batch)), target].sum()
        right += (logprobs.argmax(axis=1) == target).sum()
    return Measure(float(loss / len(windows)), float(right / len(windows)))


def _text(tasks: Iterable[Task]) -> bytes:
    return "".join(f"{task.prompt} {task.answer}\n" for task in tasks).encode("ascii")
