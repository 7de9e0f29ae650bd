import pytest

from rlvr_lab.kernels import KernelEvaluator
from rlvr_lab.kernels.workers import torch_sandbox
from rlvr_lab.sandbox import NoSandbox


@pytest.fixture(scope="session")
def warm():
    try:
        sandbox = torch_sandbox("local")
    except NoSandbox as error:
        pytest.skip(str(error))
    with sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def evaluator(warm):
    opened = KernelEvaluator(sandbox=warm, device="cpu", iterations=10)
    if not opened.machine["g++"]:
        pytest.skip("there is no g++")
    return opened


@pytest.fixture
def judge(warm, evaluator):
    """An evaluator with other options, on the same workers."""
    return lambda **options: KernelEvaluator(sandbox=warm, **{"device": "cpu", "iterations": 10} | options)
