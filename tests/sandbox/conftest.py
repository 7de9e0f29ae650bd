import functools

import pytest

from rlvr_lab import NoSandbox, open_sandbox
from rlvr_lab.sandbox.docker import DockerSandbox
from rlvr_lab.sandbox.guards import plant_canaries
from rlvr_lab.sandbox.microvm import MicroVMSandbox, image_folder

BACK_ENDS = {
    "local": lambda: open_sandbox("local"),
    "docker": lambda: DockerSandbox(runtime="runc"),
    "gvisor": lambda: DockerSandbox(runtime="runsc"),
    # Its image is found now, before the tests are given a cache folder of their own.
    "microvm": functools.partial(MicroVMSandbox, image=image_folder()),
    "unsafe": lambda: open_sandbox("unsafe"),
}
PARAMS = [
    pytest.param(name, marks=[pytest.mark.full] * (name in ("gvisor", "microvm"))) for name in BACK_ENDS
]


@pytest.fixture(scope="module")
def canaries():
    with plant_canaries() as planted:
        yield planted


def opened(name):
    try:
        sandbox = BACK_ENDS[name]()
    except NoSandbox as error:
        pytest.skip(str(error))
    with sandbox:
        yield sandbox


@pytest.fixture(scope="module", params=PARAMS)
def any_sandbox(request, canaries):
    """Every back end."""
    yield from opened(request.param)


@pytest.fixture(scope="module", params=[param for param in PARAMS if param.values != ("unsafe",)])
def sandbox(request, canaries):
    """Every back end that isolates."""
    yield from opened(request.param)


@pytest.fixture
def local():
    yield from opened("local")
