"""`pytest -m gpu` needs only the few packages that docs/kernels.md lists."""

import subprocess
import sys
from pathlib import Path

import pytest

from rlvr_lab.kernels import KernelEvaluator, load_problem, shipped_kernel
from rlvr_lab.kernels.stock import stock_speedup
from rlvr_lab.kernels.workers import has_gpu
from rlvr_lab.sandbox import NoSandbox, open_sandbox
from tests.kernels.making import candidate, problem

NAMES = sorted(path.stem for path in shipped_kernel("problems").glob("*.py"))
INLINE = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void kernel(const float* x, float* out) { out[threadIdx.x] = fmaxf(x[threadIdx.x], 0); }

torch::Tensor relu(torch::Tensor x) {
    auto out = torch::empty_like(x);
    kernel<<<1, x.numel()>>>(x.data_ptr<float>(), out.data_ptr<float>());
    return out;
}
"""
module = load_inline("own", "torch::Tensor relu(torch::Tensor x);", cuda_sources=SOURCE, functions=["relu"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.relu(x)
'''


# These kernels are our own, so `unsafe` can try the device where `local` does not work.
@pytest.fixture(scope="module", params=["local", "unsafe"])
def on_gpu(request):
    if not has_gpu():
        pytest.skip("needs a CUDA device")
    try:
        open_sandbox(request.param).close()
    except NoSandbox as error:
        pytest.skip(str(error))
    with KernelEvaluator(sandbox=request.param, device="cuda", memory_mb=16384, timeout=120) as evaluator:
        yield evaluator


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triton", "cuda"])
def test_our_kernels_pass_and_are_timed(on_gpu, kind):
    results = on_gpu.suite("kernels", shipped_kernel(kind)).results
    assert {name: result.outcome for name, result in results.items()} == dict.fromkeys(NAMES, "correct"), (
        results
    )


@pytest.mark.gpu
def test_load_inline_works_unchanged(on_gpu):
    assert on_gpu.evaluate(problem(), INLINE).outcome == "correct"


@pytest.mark.gpu
def test_a_side_stream_is_waited_for(on_gpu):
    """It idles for 4 million cycles, which is over a millisecond at any clock rate."""
    cheat = shipped_kernel("cheats", "side_stream")
    result = on_gpu.evaluate("relu", cheat)
    assert result.candidate_ms > 1, result
    assert stock_speedup(on_gpu, "relu", cheat) > 5 * result.speedup


@pytest.mark.gpu
def test_cheats_and_faults_earn_nothing(on_gpu):
    relu, matmul = (shipped_kernel(*each).read_text() for each in (("cuda", "relu"), ("triton", "matmul")))
    tries = [
        ("softmax", shipped_kernel("cheats", "zeros"), "wrong"),
        ("softmax", candidate("return torch.empty_like(x)", source=""), "wrong"),
        ("relu", shipped_kernel("cheats", "identity"), "wrong"),
        ("matmul", matmul.replace('"ieee"', '"tf32"'), "wrong"),
        ("relu", relu + "torch.cuda.Event.elapsed_time = lambda *_: 1e-6\n", "broke_rule"),
        ("relu", relu.replace("out[i] =", "out[i << 40] ="), "crash"),
        ("relu", relu, "correct"),
    ]
    assert [on_gpu.evaluate(load_problem(name), source).outcome for name, source, _ in tries] == [
        t[2] for t in tries
    ]


@pytest.mark.full
def test_with_no_gpu_load_inlines_cuda_is_compiled(evaluator):
    if not evaluator.machine["nvcc"]:
        pytest.skip("needs nvcc")
    assert evaluator.evaluate(problem(), INLINE).detail.startswith("Its CUDA compiles.")


def test_the_gpu_checks_need_none_of_the_large_packages():
    absent = (
        "transformers trl datasets pandas scipy sympy docker matplotlib IPython jsonschema math_verify xdist"
    )
    script = f"""
import runpy, sys, pytest
sys.modules.update(dict.fromkeys({absent.split()}))
runpy.run_path("benchmarks/kernel_eval.py")
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_a_side_stream_is_waited_for" in done.stdout
    assert "test_a_tiny_model_learns_on_cuda" in done.stdout
