"""`preload` and `gpu`, as far as they can be seen with no GPU."""

import pickle

import pytest

from rlvr_lab import InputError, Limits, NoSandbox
from rlvr_lab.kernels.workers import has_gpu
from rlvr_lab.sandbox import Image
from rlvr_lab.sandbox.docker import DockerSandbox
from rlvr_lab.sandbox.local import LocalSandbox
from rlvr_lab.sandbox.remote.cloud import dockerfile

# What CUDA's driver does: reserve far more than it uses, share memory, look for the card, and name a thread.
AS_CUDA_DOES = """
import ctypes, mmap, os
def memfd_create():
    if ctypes.CDLL(None, use_errno=True).memfd_create(b"x", 0) < 0:
        raise OSError(ctypes.get_errno(), "")
for step in (
    lambda: mmap.mmap(-1, 2**36, flags=mmap.MAP_PRIVATE, prot=0),
    lambda: mmap.mmap(-1, 4096),
    memfd_create,
    lambda: os.listdir("/sys/devices"),
    lambda: os.open(f"/proc/self/task/{os.getpid()}/comm", os.O_WRONLY),
):
    try:
        step(), print("ok")
    except OSError as error:
        print(error.errno)
"""


def opened(kind, **options):
    try:
        kind().close()
    except NoSandbox as error:
        pytest.skip(str(error))
    return kind(**options)


@pytest.mark.parametrize("kind", [LocalSandbox, DockerSandbox])
def test_a_preloaded_module_is_there_and_fresh_for_every_job(kind):
    probe = "import sys; m = sys.modules['colorsys']; print(hasattr(m, 'mark')); m.mark = 1"
    with opened(kind, preload=["colorsys", "absent"]) as first, pickle.loads(pickle.dumps(first)) as sandbox:
        assert [sandbox.run(probe).stdout for _ in range(2)] == ["False\n"] * 2
    with pytest.raises(InputError, match="list of modules"):
        kind(preload="torch")


def test_a_gpu_lifts_what_cuda_needs_and_not_the_cap_on_memory(local):
    assert local.run(AS_CUDA_DOES).stdout.split() == ["12", "1", "1", "2", "30"]
    with LocalSandbox(gpu=True) as sandbox:
        assert sandbox.run(AS_CUDA_DOES).stdout.split() == ["ok"] * 5
        hog = "import time; x = b'x' * 2**27; time.sleep(9)"
        assert sandbox.run(hog, limits=Limits(memory_mb=64)).status == "memory"
        assert sandbox.describe()["gpu"] is True


@pytest.mark.skipif(has_gpu(), reason="this engine may have a GPU to give")
def test_docker_is_asked_for_the_gpu():
    with pytest.raises(NoSandbox, match=r"(?i)gpu.*Container Toolkit"):
        opened(DockerSandbox, gpu=True)


def test_an_image_of_ours_is_named_with_its_recipe():
    assert "FROM nvidia/cuda" in dockerfile(Image("rlvr-gpu"))
    with pytest.raises(NoSandbox, match=r"docker build -t rlvr-gpu .*sandboxes/rlvr-gpu"):
        opened(DockerSandbox, image="rlvr-gpu")
