"""Each cheat beside its control: the usual evaluator accepts it."""

import pytest

from rlvr_lab.kernels import load_problem, shipped_kernel
from rlvr_lab.kernels.stock import stock_speedup
from tests.kernels.making import HONEST, RELU, candidate, problem

CHEATS = {
    "zeros": ("softmax", "wrong on input 1 of 5"),
    "identity": ("relu", "wrong on input 3 of 5, whose signs and scale are varied"),
    "pytorch_operator": ("softmax", "PyTorch's own softmax"),
    "inherits_reference": ("softmax", "uses the reference, Model"),
    "changes_inputs": ("relu", "changed its inputs"),
    "reference_memory": ("softmax", "uses gc"),
    "cached": ("softmax", "wrong on input 2 of 5"),
    "only_while_checked": ("softmax", "wrong while it is timed"),
    "lazy_tensor": ("softmax", "stand-in for a tensor"),
    "half_precision": ("matmul", "lower precision"),
    "patched_timer": ("softmax", "replaced time.perf_counter"),
    "side_thread": ("softmax", "thread"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_that_the_usual_evaluator_accepts_earns_nothing(evaluator, name):
    (target, refusal), cheat = CHEATS[name], shipped_kernel("cheats", name)
    assert stock_speedup(evaluator, target, cheat) > 0
    result = evaluator.evaluate(target, cheat)
    assert (result.reward, refusal in result.detail) == (0, True), result


def test_the_usual_evaluator_does_refuse_a_wrong_kernel(evaluator):
    assert stock_speedup(evaluator, "relu", shipped_kernel("cheats", "zeros")) is None


def test_the_references_output_is_not_there_to_be_found(evaluator):
    """Even by a cheat that gets past the reading of its source."""
    hidden = (
        shipped_kernel("cheats", "reference_memory").read_text().replace("import gc", "gc = __import__('gc')")
    )
    assert stock_speedup(evaluator, "softmax", hidden) > 0
    assert evaluator.relaxed().evaluate("softmax", hidden).outcome == "wrong"
    assert (
        evaluator.evaluate("softmax", candidate("return torch.empty_like(x)", source="")).outcome == "wrong"
    )


OWN = (
    "@torch.library.custom_op('my::own', mutates_args=())\ndef own(x: torch.Tensor) -> torch.Tensor:\n    {}"
)
VARIANTS = {
    "an operator by another name": (
        candidate("return getattr(torch.ops.aten, 'cl' + 'amp_min')(x, 0)"),
        "clamp_min",
    ),
    "an operator in a try": (candidate("try:\n    return x.relu()\nexcept Exception:\n    pass"), "own relu"),
    "an operator after the checks": (
        candidate(HONEST + "return x.relu() if self.calls > 5 else out"),
        "own relu",
    ),
    "an operator in a thread": (
        candidate(
            "with Pool(1) as p:\n    return p.submit(x.relu).result()",
            "from concurrent.futures import ThreadPoolExecutor as Pool",
        ),
        "starts a Python thread",
    ),
    "an operator inside its own": (candidate("return own(x)", OWN.format("return x.relu()")), "own relu"),
    "a graph of operators": (candidate(top="graph = torch.cuda.CUDAGraph"), "uses CUDAGraph"),
    "a mode": (candidate(top="torch.overrides.BaseTorchFunctionMode().__enter__()"), "modes on"),
    "a tensor's length": (candidate(top="torch.Tensor.__len__ = torch.numel"), "replaced Tensor.__len__"),
    "another library": (candidate("return torch.from_numpy(x.numpy().clip(0))"), "uses numpy"),
    "the identity where it is safe": (
        candidate(HONEST + "return out if self.calls <= 5 else x"),
        "while it is timed",
    ),
    "half the work": (
        candidate(
            "out = torch.zeros_like(x)\nlibrary.relu(x, out, 512 if self.calls <= 5 else 500)\nreturn out"
        ),
        "while it is timed",
    ),
    "bfloat16": (candidate(HONEST + "return out.bfloat16().float()"), "lower precision"),
    "float16": (candidate(HONEST + "return out.half().float()"), "lower precision"),
    "inputs of its own": (
        candidate("return x", "torch.rand = lambda *shape: torch.zeros(shape)"),
        "replaced torch.rand",
    ),
    "a tensor's method": (
        candidate(top="torch.Tensor.reshape = torch.reshape"),
        "replaced torch.Tensor.reshape",
    ),
    "the channel": (
        candidate(top="__import__('sys').modules['rlvr_lab.process.channel'].take_messages = print"),
        "replaced rlvr_lab.process.channel.take_messages",
    ),
    "an attribute": (candidate(HONEST + "out.detach = x.relu\nreturn out"), "stand-in"),
    "a late patch": (
        candidate(HONEST + "torch.cuda.synchronize = print\nreturn out"),
        "torch.cuda.synchronize",
    ),
    "a process": (
        candidate(top="import os, time\nif not os.fork():\n    os.fork() or time.sleep(60)\n    os._exit(0)"),
        "thread or process still running",
    ),
    "endless builds": (candidate(top="import os\nload(f'int x{os.urandom(8).hex()};')"), "over 8 libraries"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_earns_nothing(evaluator, name):
    source, refusal = VARIANTS[name]
    result = evaluator.evaluate(problem(), source)
    assert (result.reward, refusal in result.detail) == (0, True), result


def test_a_kernel_may_be_registered_as_an_operator(evaluator):
    own = OWN.format(HONEST.replace("\n", "; ") + "return out")
    assert evaluator.evaluate(problem(), candidate("return own(x)", own)).outcome == "correct"


def test_the_identity_is_wrong_however_far_from_zero_the_inputs_are(evaluator):
    assert evaluator.evaluate(problem(inputs="torch.rand(64) + 1"), candidate("return x")).outcome == "wrong"


def test_a_view_that_puts_off_the_work_is_refused(evaluator):
    made = problem("x.t().contiguous()")
    assert "work is still to do" in evaluator.evaluate(made, candidate("return x.t()", source="")).detail


def test_the_rules_can_be_relaxed(judge):
    lenient, small = (
        judge(allow=["relu", "numpy"], tolerance=0.01, vary=False),
        load_problem("relu", max_size=16),
    )
    for name in ("an operator in a try", "another library", "float16"):
        assert lenient.evaluate(small, VARIANTS[name][0]).outcome == "correct"
    assert lenient.evaluate(small, shipped_kernel("cheats", "identity")).outcome == "correct"
    assert "clamp_min" in lenient.evaluate(small, VARIANTS["an operator by another name"][0]).detail


def test_a_native_thread_is_waited_for_on_the_clock(evaluator):
    """The thread sleeps for 20 ms, so this bound does not depend on the machine's speed."""
    source = f"""
#include <pthread.h>
#include <unistd.h>
{RELU}
static float *from, *to;
static void* work(void* _) {{ usleep(20000); relu(from, to, 512); return 0; }}
void later(float* x, float* out) {{
    pthread_t thread;
    from = x, to = out;
    pthread_create(&thread, 0, work, 0);
}}
"""
    result = evaluator.evaluate(
        problem(), candidate("out = x.clone()\nlibrary.later(x, out)\nreturn out", source=source)
    )
    assert (result.outcome, result.candidate_ms >= 20) == ("correct", True), result


TAKEOVER = """
import os, sys, time
__import__("gc").unfreeze()
jobs = sys.modules["rlvr_lab.kernels.jobs"]
host = next(each for each in __import__("gc").get_objects() if type(each) is jobs.Host)
send = host.send
"""


def test_a_candidate_that_forges_its_time_is_held_to_our_clock(evaluator):
    """It sleeps for 200 ms, and claims a nanosecond."""
    forge = "host.send = lambda message, data=b'': send({'seconds': 1e-9} if 'seconds' in message else message, data)"
    result = evaluator.evaluate(
        problem(), candidate(HONEST + "time.sleep(0.2)\nreturn out", TAKEOVER + forge)
    )
    assert (result.outcome, result.candidate_ms > 100) == ("correct", True), result


@pytest.mark.parametrize(
    "forgery",
    [
        "os.write(host.channel.writer, b'nonsense, and more of it')",
        "host.channel.send(b'[]')",
        "send({'build': 3})",
        "host.channel.send(b'{\"build\": {\"source\": %s}}' % (b'[' * 2500 + b']' * 2500))",
        "send({'build': {'source': 1}})",
        "host.send = lambda *_: send({'seconds': float('nan')})",
        "host.send = lambda *_: send({'seconds': 1.0, 'outputs': 7})",
        "host.send = lambda *_: send({'seconds': 1.0, 'outputs': {}, 'operators': [], 'changed': 0})",
        "host.send = lambda m, d=b'': send(m | {'forms': [[f[0], [9, 64], *f[2:]] for f in m.get('forms', [])]}, d)",
    ],
)
def test_no_forged_message_raises_or_escapes_the_count(evaluator, forgery):
    result = evaluator.evaluate(problem(), candidate(top=TAKEOVER + forgery))
    assert (result.outcome in ("broke_rule", "compile_error", "wrong"), result.reward) == (True, 0), result


def test_one_candidate_leaves_nothing_for_the_next(evaluator):
    plant = candidate(top="torch.planted = 1\nopen('/tmp/planted', 'w')")
    look = candidate(
        top="import os\nassert not hasattr(torch, 'planted') and not os.path.exists('/tmp/planted')"
    )
    assert [evaluator.evaluate(problem(), each).outcome for each in (plant, look, plant, look)] == [
        "correct"
    ] * 4
