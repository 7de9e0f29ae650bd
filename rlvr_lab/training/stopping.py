"""Keeping the last finished step when training is interrupted or fails.

A checkpoint is too large to write at every step. But until a step's first update, the weights and the optimiser
are still those of the step before, so they can be saved after the fact. From that update to the end of the step
they belong to neither step, and Ctrl-C waits.
"""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # No interrupt is raised here.
        return
    signal.signal(signal.SIGINT, lambda *press: pressed.append(press))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        handler(*pressed[0])


class LastStep:
    """Inside `kept`, call `leave` before each update of the weights and `reach` at the end of each step."""

    def __init__(self) -> None:
        self._trainer: Any = None
        self._held = ExitStack()
        self._is_at_step = self._is_between = False

    @contextmanager
    def kept(self, trainer: Any, on_save: Callable[[], None]) -> Iterator[None]:
        """If the block raises, a checkpoint of the last finished step is written first."""
        with tempfile.TemporaryDirectory() as self._random_state, self._held:
            self._trainer = trainer
            try:
                yield
            except BaseException:
                if self._is_at_step:
                    # If this fails too, as on a full disk, the first error is the one to report.
                    with interrupts_held(), suppress(Exception):
                        trainer.save_checkpoint(self._random_state)
                        on_save()
                raise
            finally:
                self._trainer = None

    def leave(self) -> None:
        if self._trainer and not self._is_between:
            self._held.enter_context(interrupts_held())
            self._is_at_step, self._is_between = False, True

    def reach(self) -> None:
        if self._trainer:
            self._trainer.save_random_state(self._random_state)
            self._is_at_step, self._is_between = True, False
            self._held.close()

    def saved(self) -> None:
        """The step has a checkpoint already."""
        self._is_at_step = False
