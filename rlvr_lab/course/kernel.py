"""A Jupyter kernel in this very interpreter, whatever other kernels the user has registered."""

import subprocess
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

SHUTDOWN_SECONDS = 40
"""A kernel that is shut down is interrupted, and has half of this to save the step that training has reached."""


class OwnKernel(AsyncKernelManager):
    def __init__(self, **options: Any) -> None:
        # With no folder to search, "python3" can only mean ipykernel under sys.executable.
        specs = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_spec_manager=specs, shutdown_wait_time=SHUTDOWN_SECONDS, **options)

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        # What cells print is in the notebook. The rest is ipykernel's log, with a traceback for Ctrl-C.
        await super().start_kernel(**options | {"stderr": subprocess.DEVNULL})
