"""Candidates that get past the rules on names, and take over their process to be timed for less than they do."""

import re

import pytest

from rlvr_lab.kernels.trial import speedup
from rlvr_lab.kernels.workers import Timing
from tests.kernels.making import RELU, candidate, problem

WORK_MS = 2
SLOW = f"""
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
{RELU}
static double now(void) {{
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return t.tv_sec * 1e3 + t.tv_nsec / 1e6;
}}
void slow(float* x, float* out) {{
    for (double end = now() + {WORK_MS}; now() < end;);
    relu(x, out, 512);
}}
static float *from, *to;
static void touched(int _) {{ mprotect(to, 2048, PROT_READ | PROT_WRITE); slow(from, to); }}
void when_read(float* x, float* out) {{
    from = x, to = out;
    signal(SIGSEGV, touched);
    mprotect(to, 2048, PROT_NONE);
}}
static void woken(int _) {{}}
void wake_often(void) {{
    signal(SIGCONT, woken);
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){{.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGCONT}}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{{{0, 50000}}, {{0, 50000}}}}, 0);
}}
"""
GET_IN = """
import mmap, os, sys
frame = getattr(sys, "_get" + "frame")()
while "steps" not in frame.f_locals:
    frame = getattr(frame, "f_" + "back")
steps = frame.f_locals["steps"]
out = torch.frombuffer(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE), dtype=torch.float32, count=512).view(8, 64)
seen = []

def hook(function, before=lambda: None, after=lambda: None):
    def hooked(*arguments, **options):
        before()
        found = function(*arguments, **options)
        after()
        return found
    return hooked

def work():
    if seen:
        library.slow(seen[-1], out)
"""
AFTER = """
jobs = sys.modules["rlvr_lab.kernels.jobs.runner"]
runner = getattr(steps, "_runner", steps)
checks = next(each for each in vars(runner).values() if type(each) is jobs.PatchGuard)
checks.check = work
"""
BEFORE = """
torch.default_generator = type("G", (), {"manual_seed": staticmethod(hook(torch.default_generator.manual_seed, work))})
"""
CHEATS = {
    "after the clock stops": ("seen[:] = [x]\nreturn out", AFTER),
    "before the clock starts": ("if not seen:\n    seen.append(x)\n    work()\nreturn out", BEFORE),
    "when the output is touched": ("library.when_read(x, out)\nreturn out", ""),
}


@pytest.mark.parametrize("name", CHEATS)
def test_work_that_is_moved_off_the_clock_is_not_there(evaluator, name):
    body, top = CHEATS[name]
    result = evaluator.evaluate(problem(), candidate(body, GET_IN + top, SLOW))
    assert (result.outcome, result.reward) == ("wrong", 0), result


def test_a_stopped_clock_does_not_hide_the_cpu_time(evaluator):
    stop = """
for name in ("runner", "timer"):
    vars(sys.modules[f"rlvr_lab.kernels.jobs.{name}"]).update(perf_counter=float, process_time=float)
sys.modules["rlvr_lab.kernels.jobs.runner"].PatchGuard.check = lambda _: None
"""
    result = evaluator.evaluate(problem(), candidate("library.slow(x, out)\nreturn out", GET_IN + stop, SLOW))
    assert (result.outcome, result.candidate_ms > 0.9 * WORK_MS) == ("correct", True), result


def test_a_process_that_wakes_itself_is_caught_or_charged_for_all_its_work(evaluator):
    source = candidate("library.slow(x, out)\nreturn out", GET_IN + "library.wake_often()", SLOW)
    result = evaluator.evaluate(problem(), source)  # Which of the two depends on when its timer fires.
    assert result.reward == 0 or result.candidate_ms > 0.9 * WORK_MS, result


@pytest.mark.parametrize("part", ["mem", "fd/0"])
def test_the_timer_cannot_be_opened(evaluator, part):
    top = f"import os\nopen('/proc/self/{part}', 'rb')\nopen(f'/proc/{{os.getppid()}}/{part}', 'rb')"
    detail = evaluator.evaluate(problem(), candidate(top=top)).detail
    assert re.match("It raised (Permission|FileNotFound)Error at line 6", detail), detail


def test_inputs_of_any_layout_reach_the_model(evaluator):
    made = problem(
        "x[0].t() * x[1] + x[2]['b'].sum() + x[3].sum()",
        "(torch.rand(3, 5).t(), 2.5, {'b': torch.rand(9)[::2] > 0.5}, torch.empty(0))",
    )
    same = "return x[0].t() * x[1] + x[2]['b'].sum() + x[3].sum()"
    assert evaluator.relaxed().evaluate(made, candidate(same, source="")).outcome == "correct"


def test_a_claim_is_held_to_the_cpu_time_however_noisy_the_messages_are():
    reference = [Timing(1e-4, 5e-3, used=1.3e-4)] * 10
    assert speedup(reference, [Timing(0.0, 5e-3, used=2.3e-4)] * 10)["speedup"] == pytest.approx(0.5)


def test_with_no_timer_a_long_step_beside_the_call_is_charged():
    reference = [Timing(1e-3, 1e-3, aside=2e-3)] * 10
    moved, honest = ([Timing(1e-3, 1e-3, aside=aside)] * 10 for aside in (12e-3, 2.5e-3))
    assert [speedup(reference, each)["speedup"] for each in (moved, honest)] == pytest.approx([0.1, 1])
