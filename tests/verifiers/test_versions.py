"""A built-in verifier's scores do not change unless its version does."""

import json

import pytest

import rlvr_lab
from rlvr_lab.experiments import spurious
from rlvr_lab.verifiers.identity import VERSIONS
from tests.verifiers import golden

STORED = json.loads(golden.FILE.read_text())
SLOW = ("KernelVerifier", "GymVerifier")


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.full] * (k in SLOW)) for k in VERSIONS])
def test_the_scores_are_those_of_this_version(kind):
    try:
        now = {"version": VERSIONS[kind].number, "scores": golden.scores(kind)}
    except rlvr_lab.NoSandbox as error:
        pytest.skip(str(error))
    assert len(set(now["scores"].values())) > 1
    assert now == STORED[kind], (
        "Raise the version if a score has changed, then: python -m tests.verifiers.golden"
    )


def test_changed_scores_cannot_be_recorded_under_the_same_version(monkeypatch):
    stored = json.loads(golden.FILE.read_text())
    changed = dict.fromkeys(stored["Gate"]["scores"], "pass 1.0")
    with pytest.raises(SystemExit, match="Raise its version"):
        golden.record(stored, "Gate", changed)
    monkeypatch.setitem(VERSIONS, "Gate", VERSIONS["Gate"]._replace(number=99))
    golden.record(stored, "Gate", changed)
    assert stored["Gate"] == {"version": 99, "scores": changed}


def test_every_verifier_that_we_offer_has_a_version():
    offered = [getattr(rlvr_lab, name) for name in rlvr_lab.__all__ if name.endswith("Verifier")]
    kinds = [*offered, *(kind for name, kind in vars(spurious).items() if name.endswith("Reward"))]
    assert {kind.__name__ for kind in kinds} - VERSIONS.keys() <= {"Verifier", "FunctionVerifier"}
