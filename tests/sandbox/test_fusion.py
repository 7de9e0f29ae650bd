import base64
import json
import pickle
import socket
import sys
import sysconfig

import pytest

from rlvr_lab import CodeVerifier, InputError, Limits, NoSandbox, Task, open_sandbox
from rlvr_lab.cli import main
from rlvr_lab.sandbox import Image, SandboxError, Unsupported, fusion
from rlvr_lab.sandbox.fusion import FusionSandbox
from rlvr_lab.sandbox.guards import ALLOWED, GUARDS
from rlvr_lab.verifiers.code import trial as replay
from tests.sandbox.fusion_server import CUT_AT, fusion_server, response, run_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in runs its jobs here, on Linux")
ROOMY = Limits(seconds=120)
DOUBLE = "def double(x):\n    return 2 * x"


@pytest.fixture(scope="module")
def opened():
    with fusion_server() as server:
        yield server, FusionSandbox(url=server.url, isolate=False)


@pytest.fixture
def server(opened):
    opened[0].answer = run_code
    opened[0].requests.clear()
    return opened[0]


@pytest.fixture
def sandbox(opened, server):
    return opened[1]


@pytest.fixture
def verifier(sandbox, local):
    return CodeVerifier(sandbox=sandbox, timeout=120)


def all_sent(server):
    files = [base64.b64decode(data) for request in server.requests for data in request["files"].values()]
    return b"".join(files) + json.dumps(server.requests).encode()


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("print(__name__, input(), open('a/b').read()); exit(3)", ("exited", 3, "__main__ é☃ $(x)\n")),
        ("import os; os.write(1, b'\\xff'); os._exit(137)", ("exited", 137, "\ufffd")),
        ("import os; os.kill(os.getpid(), 15)", ("killed", None, "")),
        ("import os; os.kill(os.getppid(), 9)", ("killed", None, "")),
        ("import os; os.remove('../report')", ("killed", None, "")),
        ("import os; os.truncate('../report', 0)", ("killed", None, "")),
        ("import os; os.remove('../report'); os.kill(os.getppid(), 9)", ("killed", None, "")),
        ("import sys; print([name for name in sys.modules if 'rlvr' in name])", ("exited", 0, "[]\n")),
        ("bytes(2**30)", ("memory", None, "")),
        ("import os; print(os.listdir(), os.environ['PYTHONHASHSEED'])", ("exited", 0, "['a'] 0\n")),
    ],
)
def test_a_job_ends_as_on_any_back_end(sandbox, code, ending):
    result = sandbox.run(code, stdin="é☃", files={"a/b": "$(x)"}, limits=ROOMY)
    assert (result.status, result.exit_code, result.stdout) == ending


@pytest.fixture(scope="module")
def isolated(opened):
    opened[0].answer = run_code
    return pickle.loads(pickle.dumps(FusionSandbox(url=opened[0].url)))


@pytest.mark.parametrize(
    "name", ["network", "your files", "your variables", "your processes", "user", "system files"]
)
def test_by_default_a_job_has_nothing_of_the_servers(sandbox, isolated, canaries, name):
    (guard,) = (guard for guard in GUARDS if guard.name == name)
    assert guard.try_on(isolated, canaries) == guard.refusals[0]
    assert guard.try_on(sandbox, canaries) == ALLOWED


def test_an_isolated_job_runs_as_any_other(server, isolated, sandbox):
    result = isolated.run(
        "print(input(), open('a').read()); exit(3)", stdin="é", files={"a": "b"}, limits=ROOMY
    )
    assert (result.exit_code, result.stdout) == (3, "é b\n")
    assert isolated.run("import os; os.kill(os.getppid(), 9)", limits=ROOMY).status == "killed"
    assert isolated.describe() == sandbox.describe()


FORBID_NAMESPACES = f"""
import sys; sys.path.append({sysconfig.get_path("purelib")!r})
import errno, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
rules.load()
"""


def test_a_server_that_cannot_isolate_is_refused_unless_the_user_says_so(
    isolated, server, monkeypatch, tmp_path
):
    server.answer = lambda request: run_code(request | {"code": FORBID_NAMESPACES + request["code"]})
    monkeypatch.setenv("RLVR_FUSION_URL", server.url)
    with pytest.raises(
        NoSandbox, match=r'unshare: Operation not permitted.*sandbox="fusion-unsafe"'
    ) as raised:
        open_sandbox("fusion")
    assert "--sandbox fusion-unsafe" in raised.value.in_shell
    touch = f"open({str(tmp_path / 'canary')!r}, 'w')"
    with pytest.raises(SandboxError, match="cannot be isolated"):  # One that has changed since it was opened.
        isolated.run(touch, limits=ROOMY)
    assert not (tmp_path / "canary").exists()
    open_sandbox("fusion-unsafe").run(touch, limits=ROOMY)
    assert (tmp_path / "canary").exists()


def test_output_that_the_server_would_cut_or_hang_on_comes_back_whole(sandbox):
    def asked_directly(size, seconds):
        return json.loads(run_code({"code": f"print('x' * {size})", "run_timeout": seconds})[1])["run_result"]

    assert len(asked_directly(CUT_AT + 99, 120)["stdout"]) == CUT_AT
    assert asked_directly(2 * 10**6, 0.1)["status"] == "TimeLimitExceeded"
    result = sandbox.run("print('x' * 2 * 10**6)", limits=Limits(seconds=120, output_bytes=2**22))
    assert (result.exit_code, result.stdout) == (0, "x" * 2 * 10**6 + "\n")


def test_limits_are_kept_by_the_runner(sandbox):
    assert sandbox.run("import time; time.sleep(600)", limits=Limits(seconds=0.2)).status == "timeout"
    busy = "import time\nwhile time.process_time() < 0.1: pass"
    assert sandbox.run(busy, limits=Limits(seconds=120, cpu_seconds=0.05)).status == "timeout"
    result = sandbox.run("while 1: print('x' * 99)", limits=Limits(seconds=120, output_bytes=10))
    assert (result.status, result.stdout) == ("output", "x" * 10)
    result = sandbox.run("open('f', 'wb').write(bytes(2**21))", limits=Limits(seconds=120, disk_mb=1))
    assert "File too large" in result.stderr


def timed_out(report):
    ran = {"status": "TimeLimitExceeded", "execution_time": 9.0, "return_code": None}
    ran |= {"stdout": "", "stderr": ""}
    return response("Failed", run_result=ran, files={"report": base64.b64encode(report).decode()})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (response("SandboxError", f"exception on running code {fusion._CODE}: no conda"), r"\(no conda\)"),
        (timed_out(b""), "did not start: TimeLimitExceeded"),
        ((504, ""), "504"),
        ((422, "{}"), "422"),
        ((0, ""), "closed connection"),
        ((200, "<html>"), "not one of SandboxFusion's"),
        ((200, "[]"), "not one of SandboxFusion's"),
    ],
    ids=range(7),
)
def test_a_fault_of_the_server_is_not_the_jobs(sandbox, server, answer, message):
    server.answer = lambda _: answer
    with pytest.raises(SandboxError, match=message):
        sandbox.run("")
    with pytest.raises(NoSandbox, match="Check that it runs"):
        FusionSandbox(url=server.url)


def test_the_servers_time_out_counts_only_if_the_job_had_not_ended(sandbox, server):
    server.answer = lambda _: timed_out(b"s\n")
    assert sandbox.run("").status == "timeout"
    server.answer = lambda _: timed_out(b"s\nx" + base64.b64encode(b"exited 0 0.1") + b"\n")
    assert sandbox.run("").exit_code == 0


def test_what_it_cannot_do_is_named(sandbox):
    with sandbox.start("print(1)") as job, pytest.raises(Unsupported, match="sends no output before"):
        job.receive()
    for call in (sandbox.session, sandbox.machine, lambda: sandbox.check_image(Image())):
        with pytest.raises(Unsupported, match="fusion sandbox has no"):
            call()


def test_it_claims_no_isolation_and_keeps_its_address_to_itself(sandbox):
    described = pickle.loads(pickle.dumps(sandbox)).describe()
    assert described == {"name": "fusion", "python": sys.version.split()[0], "isolation": "unknown"}


@pytest.mark.parametrize(
    "typed", ["http://h:1", " http://h:1/\n", "http://h:1/run_code", "http://h:1/run_code/"]
)
def test_an_address_is_taken_as_people_write_it(typed):
    assert fusion.endpoint(typed) == "http://h:1/run_code"


@pytest.mark.parametrize("typed", ["", "localhost:8080", "file:///x", "http://h:port", "http://me:secret@h"])
def test_there_is_no_default_address(monkeypatch, typed):
    monkeypatch.setenv("RLVR_FUSION_URL", typed)
    with pytest.raises(NoSandbox, match="Set RLVR_FUSION_URL") as raised:
        fusion.endpoint()
    assert "secret" not in str(raised.value)


def test_a_server_that_is_down_is_refused_at_once():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(NoSandbox, match="refused"):
            FusionSandbox(url=f"http://127.0.0.1:{ours.getsockname()[1]}")


def test_the_variable_cannot_choose_it(server, monkeypatch):
    monkeypatch.setenv("RLVR_FUSION_URL", server.url)
    monkeypatch.setenv("RLVR_SANDBOX", "fusion")
    with pytest.raises(InputError, match="only in the call"):
        open_sandbox()
    assert server.requests == []


@pytest.mark.parametrize(
    "tests",
    [
        "assert double(1) == 2\nassert double(61728394) == 123456788",
        "for x in [61728394]:\n    assert abs(double(x) - 123456788) < 1",
    ],
    ids=["literal", "code"],
)
def test_code_is_graded_and_what_the_tests_expect_never_reaches_the_server(verifier, server, tests):
    scores = verifier.batch([DOUBLE, "def double(x):\n    return 2"], [Task(tests=tests)] * 2)
    assert [score.status for score in scores] == ["pass", "fail"]
    assert b"61728394" in all_sent(server)
    assert b"123456788" not in all_sent(server)


def test_an_object_keeps_its_state_and_its_random_draws_between_calls(verifier):
    code = "import random\nclass Box:\n    def fill(s): s.x = random.random(); return s.x\n    def get(s): return s.x"
    assert verifier(code, Task(tests="box = Box()\nassert box.fill() == box.get()")).status == "pass"


def test_code_that_exits_or_never_stops_yielding_earns_nothing_and_counts(verifier, monkeypatch):
    monkeypatch.setattr(replay, "SPARE_CALLS", 3)
    completions = ["def f():\n    while True: yield 1", "import os\ndef f(): os._exit(0)"]
    scores = verifier.batch(completions, [Task(tests="assert list(f()) == [1]")] * 2)
    assert [(score.reward, score.status) for score in scores] == [(0, "timeout"), (0, "fail")]


def test_with_no_sandbox_of_our_own_only_tests_that_are_data_can_run(sandbox, monkeypatch):
    monkeypatch.setenv("RLVR_SANDBOX", "none")
    verifier, literal = CodeVerifier(sandbox=sandbox, timeout=120), Task(tests="assert double(1) == 2")
    scores = verifier.batch([DOUBLE, "def double(x):\n    return object()"], [literal] * 2)
    assert [score.reward for score in scores] == [1, 0]
    assert verifier("print(2 * int(input()))", Task(tests=[{"input": "4\n", "output": "8"}])).reward == 1
    with pytest.raises(Unsupported, match="may not enter the fusion sandbox"):
        verifier(DOUBLE, Task(tests="assert abs(double(1) - 2) < 1"))


def test_grade_takes_it_by_name(server, local, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RLVR_FUSION_URL", server.url)
    row = {"completion": DOUBLE, "tests": "assert double(2) == 4"}
    (tmp_path / "completions.jsonl").write_text(json.dumps(row))
    flags = ["--verifier", "code", "--sandbox", "fusion", "--json"]
    assert main(["grade", str(tmp_path / "completions.jsonl"), *flags]) == 0
    assert '"pass"' in capsys.readouterr().out
    assert b"return 2 * x" in all_sent(server)
