"""Getting a model from the Hugging Face hub, without a long wait or noise. Importing this loads no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

from rlvr_lab.errors import InputError

_SECONDS = 10
_REMEMBERED_SECONDS = 300
_failed_at: dict[str, float] = {}  # A lesson loads its model a dozen times, and should wait once.


def load_pretrained(model: str | Path) -> tuple[Any, Any]:
    """A causal language model, in float32 on the CPU, and its tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    offline = {"local_files_only": check_model(model)}
    try:
        with no_progress_bars():
            weights = AutoModelForCausalLM.from_pretrained(
                str(model), dtype=torch.float32, adapter_kwargs=dict(offline), **offline
            )
            return weights, AutoTokenizer.from_pretrained(str(model), padding_side="left", **offline)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {model}: {str(error).splitlines()[0].rstrip('.')}. Give a hub id that "
            f"this machine can reach, or a folder that holds a causal language model in Hugging Face format."
        ) from error


def check_model(model: str | Path) -> bool:
    """Raise if there is no copy and no hub. Otherwise say whether it must be loaded from this machine alone.

    Left to itself, the hub's client tries a dead network for a minute.
    """
    name = str(model)
    if os.path.exists(name) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):  # noqa: PTH110 - never raises
        return True
    from huggingface_hub import constants, get_session, try_to_load_from_cache

    try:
        is_cached = isinstance(try_to_load_from_cache(name, "config.json"), str)
    except ValueError:  # No hub id either, as loading it will say.
        return True
    if is_cached and name in _failed_at and monotonic() - _failed_at[name] < _REMEMBERED_SECONDS:
        return True
    try:
        get_session().head(f"{constants.ENDPOINT}/{name}/resolve/main/config.json", timeout=_SECONDS)
    except Exception as error:  # Its HTTP library has changed between versions, and offline mode raises too.
        if is_cached:
            _failed_at[name] = monotonic()
            return True
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error).__name__
        raise InputError(
            f"Cannot load the model {name}: it is not cached, and the hub cannot be reached ({why}). "
            "Connect once to download it, or name a folder that holds it."
        ) from None
    return False


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """transformers draws a bar for every load and save, which would litter a notebook."""
    from huggingface_hub.utils import are_progress_bars_disabled
    from transformers import logging

    shown = logging.is_progress_bar_enabled() and not are_progress_bars_disabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
