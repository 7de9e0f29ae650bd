"""Checkpoints that count only once they are whole, and the final model."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from rlvr_lab.evaluation.origin import CARD

_WHOLE = "complete"


def _whole(folder: Path) -> list[Path]:
    return sorted((mark.parent for mark in folder.glob(f"checkpoint-*/{_WHOLE}")), key=updates_in)


def updates_in(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def latest(folder: Path) -> Path | None:
    return next(reversed(_whole(folder)), None)


def mark_whole(folder: Path, updates: int) -> None:
    """Once this returns the checkpoint would survive a power cut, and so an older one may go."""
    checkpoint = folder / f"checkpoint-{updates}"
    _flush(*checkpoint.rglob("*"), checkpoint)
    (checkpoint / _WHOLE).touch()
    _flush(checkpoint, folder)


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def prune(folder: Path, keep: int) -> None:
    """Remove half-written checkpoints, and all but the newest `keep` whole ones."""
    kept = _whole(folder)[::-1][:keep]
    for checkpoint in set(folder.glob("checkpoint-*")).difference(kept):
        (checkpoint / _WHOLE).unlink(missing_ok=True)  # First, in case the removal is cut short.
        shutil.rmtree(checkpoint)


def save_model(model: Any, tokenizer: Any, folder: Path, card: dict[str, Any] | None = None) -> None:
    """Save in Hugging Face format with any LoRA adapter merged in. `folder` appears whole or not at all."""
    if folder.exists():
        return
    draft = folder.with_suffix(".draft")
    merged = model.merge_and_unload() if hasattr(model, "peft_config") else model
    merged.config.use_cache = True  # The trainer turns it off, which would slow everyone's generation.
    merged.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    if card:
        (draft / CARD).write_text(json.dumps(card, default=str))
    _flush(*draft.rglob("*"), draft)
    draft.rename(folder)
    _flush(folder.parent)
