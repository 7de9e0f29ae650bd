"""Finding the image, and booting it once for each size of VM that this process asks for."""

import functools
import os
import platform
import shlex
import shutil
import sys
import threading
from pathlib import Path

from rlvr_lab.installation import cache_folder
from rlvr_lab.sandbox.docker import container
from rlvr_lab.sandbox.docker.engine import recipes_folder
from rlvr_lab.sandbox.microvm import qemu
from rlvr_lab.sandbox.protocol import Limits, NoSandbox, SandboxError

_FILES = ("kernel", "initrd", "root.img", "id")
_OWN_MB = 192  # The kernel's, and the first process's.
_LEAST_MB = 4096  # So that one boot serves jobs and a Harbor task's defaults. Untouched memory costs nothing.
_LOADER = """
import sys
for name in ("rlvr_lab.sandbox.docker", "rlvr_lab.sandbox.microvm"):
    sys.modules[name] = type(sys)(name)
for name, source in zip(parts[::2], parts[1::2]):
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""
_booting = threading.Lock()


def image_folder(folder: str | Path | None = None) -> Path:
    named = folder or os.environ.get("RLVR_MICROVM_IMAGE", "").strip()
    return Path(named or cache_folder("microvm")).expanduser().absolute()


def check_present(image: Path) -> None:
    """Raises `NoSandbox`, which says what to do, unless this machine has QEMU and that image."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NoSandbox("The microvm sandbox needs Linux on x86-64. Use docker.")
    lacks = []
    if not shutil.which(qemu.PROGRAM):
        lacks.append("QEMU. Install it (Debian, Ubuntu: sudo apt install qemu-system-x86).")
    if not all(os.access(image / name, os.R_OK) for name in _FILES):
        build = shlex.join(["bash", str(recipes_folder() / "microvm" / "build.sh"), str(image)])
        lacks.append(f"an image. Install mmdebstrap and fakeroot, and build one with: {build}")
    if lacks:
        raise NoSandbox("The microvm sandbox needs " + " It also needs ".join(lacks))


def template(image: Path, image_id: str, limits: Limits) -> qemu.Template:
    """A VM's memory holds its files too. Sizes go up in powers of two, as each costs a boot."""
    needed = (limits.memory_mb + limits.disk_mb) * 33 // 32 + _OWN_MB
    with _booting:
        return _boot(image, image_id, max(_LEAST_MB, 2 ** (needed - 1).bit_length()))


@functools.cache
def _boot(image: Path, _image_id: str, megabytes: int) -> qemu.Template:
    parts = list(container._sources())
    for name in ("supervisor", "guest"):
        parts += [f"{__package__}.{name}", Path(__file__).with_name(f"{name}.py").read_text("utf-8")]
    program = f"exec({_LOADER!a}, {{'parts': {parts!a}}})"
    for accelerator in qemu.accelerators():
        try:
            return qemu.Template(image, accelerator, megabytes, program, container._ENVIRONMENT)
        except SandboxError as error:
            fault = error
    raise fault
