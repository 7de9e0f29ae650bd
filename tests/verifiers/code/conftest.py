import pytest

from rlvr_lab import CodeVerifier, Task


@pytest.fixture(scope="module")
def verifier(sandbox):
    return CodeVerifier(sandbox=sandbox, timeout=120)  # Long, as the machine may be busy.


@pytest.fixture(scope="module")
def score(verifier):
    return lambda completion, tests, prompt="", **meta: verifier(
        completion, Task(prompt=prompt, tests=tests, meta=meta)
    )
