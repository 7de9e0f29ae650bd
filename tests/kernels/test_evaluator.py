import inspect
import json
import threading

import pytest

from rlvr_lab import InputError, KernelVerifier, NoSandbox, evaluate_kernel
from rlvr_lab.cli import main
from rlvr_lab.kernels import KernelEvaluator, load_problem, shipped_kernel
from rlvr_lab.kernels import evaluator as module
from rlvr_lab.kernels.trial import Trial
from rlvr_lab.sandbox import SandboxError, Unsupported
from tests.kernels.making import HONEST, RELU, candidate, problem

FULL = pytest.mark.full
NAMES = sorted(path.stem for path in shipped_kernel("problems").glob("*.py"))
ODD = {"rows": 5, "columns": 333}


def test_our_c_kernels_pass_though_some_sum_in_another_order(evaluator):
    suite = evaluator.suite("kernels", shipped_kernel("c"))
    assert {name: result.outcome for name, result in suite.results.items()} == dict.fromkeys(NAMES, "correct")
    for result in suite.results.values():
        assert 0 < result.low < result.speedup < result.high
        assert result.reward in (1.3, 0.3 + result.speedup)
        assert result.iterations == 10
        assert result.seconds.keys() >= {"reference", "load", "check", "time"}
    assert suite.fast_p(0) == 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=[FULL] * (name != "rms_norm")) for name in NAMES])
def test_with_no_gpu_triton_is_checked_cuda_is_compiled_and_neither_gets_a_speed(evaluator, name):
    if not (evaluator.machine["triton"] and evaluator.machine["nvcc"]):
        pytest.skip("needs Triton and nvcc")
    small = load_problem(name, sizes=ODD)
    triton, cuda = (evaluator.evaluate(small, shipped_kernel(kind, name)) for kind in ("triton", "cuda"))
    assert (triton.outcome, triton.reward, triton.speedup, triton.candidate_ms) == (
        "untimed",
        0.3,
        None,
        None,
    )
    assert (cuda.status, cuda.reward, cuda.speedup) == ("error", None, None)
    assert cuda.detail == "Its CUDA compiles. There is no GPU here, so it was not run or timed."


def test_with_no_gpu_a_fault_in_triton_or_cuda_is_still_found(evaluator):
    if not (evaluator.machine["triton"] and evaluator.machine["nvcc"]):
        pytest.skip("needs Triton and nvcc")
    small, triton = load_problem("relu", sizes=ODD), shipped_kernel("triton", "relu").read_text()
    assert evaluator.evaluate(small, triton.replace("0.0)", "-1.0)")).outcome == "wrong"
    cuda = evaluator.evaluate(small, shipped_kernel("cuda", "relu").read_text().replace("fmaxf", "biggest"))
    assert (cuda.outcome, '"biggest" is undefined' in cuda.detail) == ("compile_error", True)

    tuned = (
        "@triton.autotune([triton.Config({'BLOCK': n}) for n in (4096, 8192)], key=['count'])\n@triton.jit"
    )
    for_a_gpu = triton.replace("@triton.jit", tuned).replace(", BLOCK=4096", "")
    for_a_gpu = for_a_gpu.replace(
        "torch.empty_like(x)", "torch.empty(x.shape, device='cuda'); assert x.cuda().is_cuda"
    )
    for_a_gpu = for_a_gpu.replace(
        "        grid =",
        "        assert x.device == triton.runtime.driver.active.get_active_torch_device() == torch.device('cuda:0')\n"
        "        assert x.device.type == 'cuda' and x.dtype in (torch.float32, torch.bfloat16)\n        grid =",
    )
    assert evaluator.evaluate(small, for_a_gpu).outcome == "untimed"
    assert evaluator.evaluate(problem(inputs="torch.rand(9).bfloat16()"), triton).outcome == "not_run"


@pytest.mark.parametrize(
    ("lacking", "kind", "words"),
    [("nvcc", "cuda", "no nvcc"), ("triton", "triton", "install triton"), ("g++", "c", "g++")],
)
def test_a_missing_tool_is_said_and_is_not_the_candidates_fault(evaluator, monkeypatch, lacking, kind, words):
    monkeypatch.setitem(evaluator.machine, lacking, "")
    result = evaluator.evaluate(problem(), shipped_kernel(kind, "relu"))
    assert (result.outcome, result.reward, words in result.detail) == ("not_run", None, True)


ENDINGS = {
    "nothing": ("\n", "no_answer", "no candidate"),
    "prose": ("Here is my kernel:", "compile_error", "not Python: invalid syntax, on line 1"),
    "no class": ("x = 1", "crash", "does not define ModelNew"),
    "bad C": (candidate(source=RELU.replace("out[i]", "put[i]")), "compile_error", "kernel.c:3:38: error:"),
    "mangled": (candidate(load=", 'c++'"), "crash", 'declare it extern "C"'),
    "raises": (
        candidate("return x.nonsense"),
        "crash",
        "AttributeError at line 9 of candidate.py (return x.nonsense)",
    ),
    "exits": (candidate("__import__('os')._exit(0)"), "crash", "exited with status 0"),
    "segfault": (
        candidate("library.relu(0, 0, 9)"),
        "crash",
        "(Segmentation fault), at line 9 of candidate.py",
    ),
    "no tensor": (candidate("return None"), "crash", "returned NoneType"),
    "memory": (candidate("return torch.empty(2**34)"), "crash", "allocate memory"),
    "shape": (
        candidate(HONEST + "return out[0]"),
        "wrong",
        "shape of its output is [64], and should be [8, 64]",
    ),
    "dtype": (candidate(HONEST + "return out.double()"), "wrong", "float64, and should be float32"),
    "two": (candidate(HONEST + "return out, out"), "wrong", "returned 2 tensors"),
    "nan": (candidate("return torch.full_like(x, torch.nan)"), "wrong", "The worst is nan"),
    "one element": (candidate(HONEST + "out[7, 63] = 9\nreturn out"), "wrong", "1 of the 512 elements"),
    "escapes": (candidate("raise ValueError('\\x1b[2J<b>')"), "crash", "):  [2J<b>"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_ending_is_a_result_with_a_useful_message(evaluator, name):
    source, outcome, words = ENDINGS[name]
    result = evaluator.evaluate(problem(), source)
    assert (result.outcome, result.reward, result.speedup) == (outcome, 0, None)
    assert words in result.detail
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize("hang", ["library.spin()", "__import__('time').sleep(999)"])
def test_a_hang_is_a_timeout(judge, hang):
    result = judge(timeout=3).evaluate(problem(), candidate(hang, source="void spin(void) { for (;;); }"))
    assert (result.status, result.reward) == ("timeout", 0)


def test_a_kernel_may_print_and_may_build_for_itself(evaluator):
    top = f"""
import ctypes, subprocess
print("building")
subprocess.run("gcc -shared -fPIC -x c - -o own.so".split(), input={RELU!r}, text=True, check=True)
own = ctypes.CDLL("./own.so")
"""
    body = "out = torch.empty_like(x)\nown.relu(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), 512)))\nreturn out"
    assert evaluator.evaluate(problem(), candidate(body, top, source="")).outcome == "correct"


def test_a_source_is_built_once_even_for_another_evaluator(evaluator, judge):
    source = candidate(source=RELU + "// new")
    assert "compile" in evaluator.evaluate(problem(), source).seconds
    again = judge().evaluate(problem(), source)
    assert (again.outcome, "compile" in again.seconds) == ("correct", False)


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("x.log()", "torch.rand(64) + 0.1"),
        ("torch.nn.functional.binary_cross_entropy(x, x)", "torch.rand(64)"),
        ("x.max(dim=1)", "torch.rand(8, 64)"),
        ("x.relu_()", "torch.rand(64)"),
        ("x.t()", "torch.rand(8, 64).cuda()"),
        ("torch.fft.fft(x)", "torch.rand(64)"),
        ("x > 0.5", "torch.rand(64).half()"),
        ("torch.dropout(x, 0.5, True)", "torch.rand(64)"),
    ],
)
def test_an_unusual_reference_agrees_with_itself(evaluator, body, inputs):
    result = evaluator.relaxed().evaluate(problem(body, inputs), candidate(f"return {body}", source=""))
    assert result.outcome == "correct", result
    assert ("not varied" in result.detail) == ("log" in body or "entropy" in body)


def test_a_single_sum_in_another_order_passes_even_when_it_is_near_zero(judge):
    backwards = "void sum(float* x, float* out, long n) { float s = 0; while (n--) s += x[n]; *out = s; }"
    source = candidate("out = x.new_empty(())\nlibrary.sum(x, out, len(x))\nreturn out", source=backwards)
    assert judge(iterations=300).evaluate(problem("x.sum()", "torch.rand(4096)"), source).outcome == "correct"


def test_a_fault_of_the_problem_or_the_sandbox_has_no_reward(evaluator, monkeypatch):
    result = evaluator.evaluate(problem("x @ x"), candidate())
    assert (result.outcome, result.reward) == ("fault", None)
    assert "RuntimeError at line 5 of problem.py" in result.detail

    def broken(*_, **__):
        raise SandboxError("It is down.")

    monkeypatch.setattr(evaluator.sandbox, "start", broken)
    assert evaluator.evaluate(problem(), candidate()).reward is None


def test_a_problem_that_is_too_slow_for_the_timeout_is_not_the_candidates_fault(judge):
    result = judge(timeout=4).evaluate(
        problem(inputs="__import__('time').sleep(0.2) or torch.rand(9)"), candidate()
    )
    assert (result.outcome, "Raise the timeout" in result.detail) == ("fault", True)


def test_one_evaluation_at_a_time_has_the_device(evaluator, judge, monkeypatch):
    events, time = [], Trial.time

    def noted(*arguments):
        events.append("in")
        figures = time(*arguments)
        events.append("out")
        return figures

    monkeypatch.setattr(Trial, "time", noted)
    threads = [
        threading.Thread(target=each.evaluate, args=(problem(), candidate())) for each in (evaluator, judge())
    ]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert events == ["in", "out"] * 2


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "tpu"}, InputError, "cpu, cuda or cuda:N"),
        ({"iterations": 3}, InputError, "from 10"),
        ({"tolerance": 1}, InputError, "at most 0.1"),
        ({"timeout": float("nan")}, InputError, "timeout is nan"),
        ({"gpu": "H100", "sandbox": "local"}, InputError, "Only modal rents"),
        ({"device": "cuda", "sandbox": "modal"}, InputError, 'gpu="H100"'),
        ({"sandbox": "microvm"}, Unsupported, "has no torch"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        KernelEvaluator(**options)


def test_a_gpu_that_is_not_there_is_refused(judge):
    with pytest.raises(NoSandbox, match=r'cannot run on cuda:99 .* device="cpu"') as refusal:
        judge(device="cuda:99")
    assert refusal.value.in_shell.endswith("give --device cpu.")


def test_every_way_in_takes_the_evaluators_settings():
    settings = inspect.signature(KernelEvaluator).parameters
    assert dict(settings).items() <= dict(inspect.signature(evaluate_kernel).parameters).items()
    assert list(inspect.signature(KernelVerifier).parameters) == ["evaluator", *settings]


def test_the_command(warm, evaluator, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(module, "torch_sandbox", lambda *_, **__: warm)
    monkeypatch.setattr(warm, "close", lambda: None)

    def command(*arguments):
        status = main(["kernel", *map(str, arguments), "--iterations", "10", "--device", "cpu", "--json"])
        said = capsys.readouterr()
        return status, json.loads(said.out) if said.out else said.err

    status, printed = command("relu", shipped_kernel("c", "relu"), "--size", "rows=3")
    assert (status, printed["status"], printed["speedup"] > 0) == (0, "pass", True)
    cheat = "softmax", shipped_kernel("cheats", "pytorch_operator"), "--max-size", "64"
    status, printed = command(*cheat)
    assert (status, printed["status"], printed["reward"], printed["speedup"]) == (1, "fail", 0, None)
    assert command(*cheat, "--allow", "softmax")[0] == 0

    (tmp_path / "relu.py").write_text(candidate())
    (tmp_path / "matmul.py").write_bytes(b"\xff")
    status, printed = command("kernels", tmp_path, "--max-size", "16")
    assert (status, printed["solved"], printed["scored"], printed["fast_p"]["0"]) == (0, 1, 8, 1 / 8)
    for arguments, words in [
        (("relu", "absent.py"), "Cannot read absent.py"),
        (("rleu", tmp_path / "relu.py"), "one of: distance"),
        (("kernels", tmp_path / "relu.py"), "holds no candidate"),
        ((*cheat, "--size", "rows=many"), "NAME=NUMBER"),
    ]:
        status, said = command(*arguments)
        assert (status, words in said) == (2, True), said


INLINE = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
torch::Tensor relu(torch::Tensor x, bool borrow) {
    if (borrow) return at::relu(x);
    auto out = torch::empty_like(x);
    for (long i = 0; i < x.numel(); i++) out.data_ptr<float>()[i] = std::max(x.data_ptr<float>()[i], 0.f);
    return out;
}
"""
module = load_inline(name="own", cpp_sources=SOURCE, functions=["relu"], verbose=True)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.relu(x, False)
'''


@FULL
def test_load_inline_works_unchanged_and_an_operator_is_seen_from_cpp(evaluator):
    assert evaluator.evaluate(problem(), INLINE).outcome == "correct"
    borrowed = evaluator.evaluate(problem(), INLINE.replace("False", "True"))
    assert "PyTorch's own relu" in borrowed.detail
    assert "compile" not in borrowed.seconds
