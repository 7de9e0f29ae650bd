"""What this machine cannot run is unscored, and a model cannot get there by pretending."""

import pytest

from rlvr_lab import KernelVerifier, kernel_tasks, refine
from rlvr_lab.kernels import shipped_kernel
from rlvr_lab.sandbox import SandboxError
from tests.kernels.making import HONEST, RELU, candidate, problem
from tests.kernels.test_gpu import INLINE
from tests.kernels.test_verifier import RIGHT, WRONG, Scripted

CUDA, TRITON = (shipped_kernel(kind, "relu").read_text() for kind in ("cuda", "triton"))
LAUNCH = "        library.relu(x, out, x.numel())\n"
LIBDEVICE = "from triton.language.extra import libdevice as ld\n"


@pytest.fixture
def bare(evaluator, monkeypatch):
    for tool in ("nvcc", "triton"):
        monkeypatch.setitem(evaluator.machine, tool, "")
    return evaluator


def score(evaluator, kernel):
    return KernelVerifier(evaluator).batch([f"```python\n{kernel}\n```"], kernel_tasks(problem()))[0]


@pytest.mark.parametrize("kernel", [CUDA, INLINE, LIBDEVICE + TRITON], ids=["cuda", "load_inline", "triton"])
def test_a_kernel_that_cannot_run_here_is_unscored(bare, kernel):
    found = score(bare, kernel)
    assert (found.reward, found.status, found.retry) == (None, "error", False), found


PRETENCES = {
    "an import": (candidate("return x", "import triton", source=""), "is wrong"),
    "no launch": (CUDA.replace(LAUNCH, ""), "is wrong"),
    "a launch only as it loads": (
        CUDA.replace(LAUNCH, "") + "library.relu(torch.ones(1))",
        "is wrong",
    ),
    "no kernel": (candidate(load=", 'cuda'"), "launches no kernel"),
    "no such function": (CUDA.replace("library.relu", "library.other"), "no function other"),
    "an operator": (CUDA.replace("return out", "return x.relu()"), "PyTorch's own relu"),
    "another shape": (TRITON.replace("return out", "return out[0]"), "shape of its output"),
    "a crash": (TRITON.replace("return out", "return oot"), "NameError"),
}


@pytest.mark.parametrize("name", PRETENCES)
def test_one_that_fails_on_any_machine_earns_0(bare, name):
    kernel, why = PRETENCES[name]
    found = score(bare, kernel)
    assert (found.reward, why in found.detail) == (0, True), found


@pytest.mark.full
def test_libdevice_excuses_only_a_kernel_that_calls_it(evaluator):
    if not evaluator.machine["triton"]:
        pytest.skip("needs Triton")
    calls = ("ld.tanh(1.0) * tl.maximum", "tl.minimum", "tl.nothing")
    kernels = [TRITON.replace("tl.maximum", call) for call in calls]
    outcomes = [evaluator.evaluate(problem(), LIBDEVICE + each).outcome for each in kernels]
    assert outcomes == ["not_run", "wrong", "crash"]


def test_refinement_goes_on_after_an_unscored_turn(bare):
    policy = Scripted([WRONG], [CUDA], [RIGHT])
    first, second, third = refine(policy, problem(), trajectories=1, turns=3, evaluator=bare).rows
    assert (second["reward"], second["return"], second["advantage"]) == (None, None, None)
    assert first["return"] == pytest.approx(0.16 * third["reward"])


def test_a_toolchain_that_fails_on_a_sound_kernel_is_not_charged(evaluator, monkeypatch):
    if not evaluator.machine["nvcc"]:
        pytest.skip("needs nvcc")
    monkeypatch.setitem(evaluator.machine, "arch", "11")
    result = evaluator.evaluate(problem(), CUDA)
    assert (result.outcome, "fails on a sound kernel too" in result.detail) == ("not_run", True), result


def test_a_candidates_own_flags_are_not_the_toolchains_fault(evaluator):
    kernel = candidate(source=RELU, load=", flags=['-march=none']")
    assert evaluator.evaluate(problem(), kernel).outcome == "compile_error"


def test_running_out_of_memory_is_charged_only_if_there_was_room(evaluator, monkeypatch):
    full = "raise torch.OutOfMemoryError('CUDA out of memory.')"
    assert score(evaluator, candidate(f"{HONEST}{full}")).reward == 0

    job, started = evaluator.jobs.model_job, []

    def on_a_card_that_fills(*arguments, **plan):
        started.append(plan)
        return job(*arguments, **plan | {"problem": plan["problem"] + full * (len(started) > 1)})

    monkeypatch.setattr(evaluator.jobs, "model_job", on_a_card_that_fills)
    found = score(evaluator, candidate())
    assert (found.reward, found.retry, "no room" in found.detail) == (None, True, True)


def test_a_sandbox_that_died_is_worth_another_try(evaluator, monkeypatch):
    def broken(*_, **__):
        raise SandboxError("It is down.")

    monkeypatch.setattr(evaluator.sandbox, "start", broken)
    assert score(evaluator, candidate()).retry
