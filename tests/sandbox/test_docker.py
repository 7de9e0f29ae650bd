"""What is particular to the docker sandbox: reusing containers, leaving none behind, and an engine that fails."""

import gc
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import psutil
import pytest
from docker.context import ContextAPI
from docker.utils.proxy import ProxyConfig

from rlvr_lab import Limits, NoSandbox, SandboxError, open_sandbox
from rlvr_lab.sandbox.docker import DockerSandbox, engine

ROOMY = Limits(seconds=120)
WAITS = "import time; print('up', flush=True); time.sleep(600)"
full = pytest.mark.full


@pytest.fixture(scope="module")
def api():
    try:
        client, _ = engine.connect()
        engine.image_id(client, engine.BASE_IMAGE)
    except NoSandbox as error:
        pytest.skip(str(error))
    with client:
        yield client


@pytest.fixture(scope="module", params=["runc", pytest.param("runsc", marks=full)])
def box(request, api):
    if request.param not in api.info()["Runtimes"]:
        pytest.skip(f"Docker has no {request.param} runtime")
    with DockerSandbox(runtime=request.param) as sandbox:
        yield sandbox


@pytest.fixture
def image(api):
    """Builds an image from rlvr-base and some more lines."""
    tag = f"rlvr-test-{uuid.uuid4().hex}"

    def build(lines):
        recipe = io.BytesIO(f"FROM rlvr-base\n{lines}".encode())
        list(api.build(fileobj=recipe, tag=tag, forcerm=True, network_mode="none"))
        return tag

    yield build
    if api.images(tag):
        api.remove_image(tag, force=True)


def containers(api, owner):
    return {row["Id"] for row in api.containers(all=True, filters={"label": f"{engine.LABEL}={owner}"})}


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_with_no_engine_it_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix:///{uuid.uuid4().hex}/docker.sock")
    with pytest.raises(NoSandbox, match=r"answers \(No such file or directory\)\. Install and start Docker"):
        DockerSandbox()


def test_the_current_context_is_followed(tmp_path, monkeypatch):
    """Docker Desktop is found this way. The context here leads into a plain file."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"currentContext": "desktop"}))
    (tmp_path / "s").touch()
    ContextAPI.create_context("desktop", host=f"unix://{tmp_path}/s/s")
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    assert ContextAPI.kwargs_from_context()["base_url"].endswith("/s/s")
    with pytest.raises(NoSandbox, match=r"Not a directory|path too long"):
        DockerSandbox()


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("RLVR_DOCKER_RUNTIME", "no runtime called 'absent'"),
        ("RLVR_DOCKER_IMAGE", "no image called 'absent'"),
    ],
)
def test_a_missing_runtime_or_image_is_named(api, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "absent")
    with pytest.raises(NoSandbox, match=message):
        open_sandbox("docker")


def test_the_description_pins_the_image_and_runtime(box, api):
    gvisor = box.run("print(open('/proc/version').read().split()[2])", limits=ROOMY).stdout == "4.4.0\n"
    assert box.describe() == {
        "name": "docker",
        "image": "rlvr-base",
        "image_id": api.inspect_image("rlvr-base")["Id"],
        "runtime": "runsc" if gvisor else "runc",
    }


def test_one_warm_container_serves_job_after_job_and_keeps_no_log(box, api):
    with pickle.loads(pickle.dumps(box)) as copy:
        assert copy.describe() == box.describe()
        (container,) = containers(api, copy._owner)
        for code in ("open('f', 'w')", "bytearray(2**31)", "while True: print('x' * 1000)"):
            copy.run(code, limits=ROOMY)
        with copy.start(WAITS, limits=ROOMY):
            pass
        assert copy.run("print(1)", limits=ROOMY).stdout == "1\n"
        assert containers(api, copy._owner) == {container}
        settings = api.inspect_container(container)
        assert (settings["HostConfig"]["LogConfig"]["Type"], settings["Mounts"]) == ("none", [])
    assert not containers(api, copy._owner)


def test_a_job_has_no_capabilities_and_cannot_reach_its_supervisor(box):
    code = """
import os
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(int(status["CapEff"], 16), int(status["CapPrm"], 16), os.getgroups())
for pid in (1, os.getppid()):
    for attempt in (lambda: os.kill(pid, 0), lambda: open(f"/proc/{pid}/fd/1", "w"), lambda: open(f"/proc/{pid}/mem")):
        try:
            attempt()
        except PermissionError:
            print("refused")
"""
    assert box.run(code, limits=ROOMY).stdout == "0 0 []\n" + "refused\n" * 6


# What a job leaves, and how to find it.
TRACES = {
    "shared memory": ("c.shmget(7, 4096, 0o1666)", "c.shmget(7, 0, 0) >= 0"),
    "semaphore": ("c.semget(7, 1, 0o1666)", "c.semget(7, 0, 0) >= 0"),
    "message queue": ("c.msgget(7, 0o1666)", "c.msgget(7, 0) >= 0"),
    "connection": (
        "s = socket.create_server(('127.0.0.1', 7777)); socket.create_connection(('127.0.0.1', 7777))",
        "open('/proc/net/dev').read().partition('lo:')[2].split()[1] != '0'",
    ),
    "locked folder": ("os.makedirs('/tmp/a/b'); os.chmod('/tmp/a', 0)", "os.path.exists('/tmp/a')"),
    "hidden link": ("os.symlink('/usr', '/dev/shm/.a')", "os.path.lexists('/dev/shm/.a')"),
}


@full
@pytest.mark.parametrize("trace", TRACES)
def test_what_outlives_a_process_does_not_reach_the_next_job(box, trace):
    leave, find = TRACES[trace]
    start = "import ctypes, os, socket; c = ctypes.CDLL(None)\n"
    limits = Limits(
        seconds=120, processes=5
    )  # No other container has this shape, so the same one is due next.
    assert box.run(f"{start}{leave}\nprint({find})", limits=limits).stdout == "True\n"
    assert box.run(f"{start}print({find})", limits=limits).stdout == "False\n"


def test_a_posix_queue_is_wiped_or_cannot_be_made(box):
    code = "import ctypes, os; c = ctypes.CDLL(None, use_errno=True); c.mq_open(b'/q', {}, 0o666, None)\n"
    code += "print(os.strerror(ctypes.get_errno()))"
    limits = Limits(seconds=120, processes=5)
    seen = [box.run(code.format(flags), limits=limits).stdout.strip() for flags in ("os.O_CREAT", "0")]
    wiped, refused = ["Success", "No such file or directory"], ["Operation not permitted"] * 2
    assert seen == (refused if box.runtime == "runsc" else wiped)


def test_a_process_with_children_can_ask_for_a_session(box):
    """This deadlocks gVisor's kernel, if the call reaches it."""
    code = """
import os, time
def in_a_child(then):
    if not os.fork():
        os.fork() or time.sleep(600)
        os.setsid()
        print(os.getsid(0) == os.getpid(), flush=True)
        then()
        os._exit(0)
    os.wait()
in_a_child(lambda: in_a_child(int))
"""
    result = box.run(code, limits=ROOMY)
    assert (result.exit_code, result.stdout) == (0, f"{box.runtime == 'runc'}\n" * 2)


@full
def test_a_container_that_hangs_is_a_timeout_and_is_replaced(api, monkeypatch):
    with DockerSandbox(runtime="runc") as sandbox:
        with sandbox.start(WAITS, limits=ROOMY) as job, monkeypatch.context() as patch:
            assert job.receive()
            api.exec_start(api.exec_create(job._peer.id, ["sh", "-c", "kill -STOP -1"]))
            patch.setattr(engine, "WAIT_SECONDS", 0.1)
            job._deadline = 0
            assert job.finish().status == "timeout"
        assert sandbox.run("print(1)", limits=ROOMY).stdout == "1\n"
    assert not containers(api, sandbox._owner)


def test_unread_input_and_output_do_not_reach_the_next_job(box):
    limits = Limits(seconds=120, processes=5)
    with box.start("import os, time; os.write(1, b'o' * 200_000); time.sleep(600)", limits=limits) as job:
        job.send(b"i" * 200_000)
        assert job.receive()
    assert box.run("import sys; print(sys.stdin.read())", stdin="new", limits=limits).stdout == "new\n"


@full
def test_a_session_takes_a_file_larger_than_its_memory_and_survives_a_hog(box):
    data = os.urandom(2**20) * 40
    with box.session(limits=Limits(seconds=120, memory_mb=32, disk_mb=48)) as session:
        session.write("big/file", data)
        assert session.exec("wc -c < big/file").stdout == f"{len(data)}\n"
        with pytest.raises(OSError, match="No space left"):
            session.write("more", data[: 10 * 2**20])
        hog = "import os; f = os.memfd_create('x'); [os.write(f, bytes(2**20)) for _ in range(200)]"
        assert session.exec(["python", "-c", hog]).status == "memory"
        # Under gVisor the container has gone, files and all, which is still the job's doing and no fault.
        assert session.exec("true").status == ("memory" if box.runtime == "runsc" else "exited")


def test_a_container_that_is_killed_is_a_fault_and_is_replaced(box, api):
    with box.start(WAITS, limits=ROOMY) as job:
        assert job.receive()
        api.kill(job._peer.id)
        with pytest.raises(SandboxError, match="container ended"):
            job.finish()
    assert box.run("print(1)", limits=ROOMY).stdout == "1\n"


@full
def test_an_idle_container_that_has_gone_costs_no_job(api):
    with DockerSandbox() as sandbox:
        (container,) = containers(api, sandbox._owner)
        api.kill(container)
        eventually(lambda: not containers(api, sandbox._owner))
        assert sandbox.run("print(1)", limits=ROOMY).stdout == "1\n"


@full
def test_an_engine_that_goes_away_is_a_fault(api, tmp_path_factory, monkeypatch):
    """The engine is reached through a relay, and the relay is killed."""
    relay = """
import socket, sys, threading
def copy(source, target):
    while data := source.recv(2**16):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
server = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
print(flush=True)
while True:
    near, far = server.accept()[0], socket.socket(socket.AF_UNIX)
    far.connect(sys.argv[2])
    for ends in ((near, far), (far, near)):
        threading.Thread(target=copy, args=ends).start()
"""
    path = tmp_path_factory.mktemp("r") / "s"
    command = [sys.executable, "-c", relay, path, api._custom_adapter.socket_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, ExitStack() as stack:
        stack.callback(process.kill)
        process.stdout.readline()
        monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
        with DockerSandbox() as sandbox, sandbox.start(WAITS, limits=ROOMY) as job:
            assert job.receive()
            process.kill()
            process.wait()
            with pytest.raises(SandboxError, match="engine stopped answering"):
                job.finish()
            with pytest.raises(SandboxError, match=r"could not start a container \(Connection refused"):
                sandbox.run("")
    eventually(lambda: not containers(api, sandbox._owner))


@full
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda ending: ending.name)
def test_containers_end_with_the_process_that_made_them(box, api, ending):
    """One is idle, one runs a job whose output nobody reads, and one is a session's."""
    script = f"""
from rlvr_lab import Limits
from rlvr_lab.sandbox.docker import DockerSandbox
box, limits = DockerSandbox(runtime={box.runtime!r}), Limits(seconds=600, output_bytes=2**30)
job, session = box.start("while True: print('x' * 1000)", limits=limits), box.session(limits=limits)
box.run("")
print(box._owner, flush=True)
session.exec("sleep 600")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        owner = process.stdout.readline().strip()
        made = containers(api, owner)
        process.send_signal(ending)
    assert len(made) == 3
    eventually(lambda: not containers(api, owner))


@full
def test_many_jobs_at_once_leave_no_descriptor_or_container_once_it_is_collected(api):
    gc.collect()
    before = psutil.Process().num_fds()
    sandbox = DockerSandbox()
    with ExitStack() as stack:  # Enough of them that the SDK drops its oldest connection pools.
        jobs = [stack.enter_context(sandbox.start("print(input())", limits=ROOMY)) for _ in range(14)]
        for number, job in enumerate(jobs):
            job.send(b"%d\n" % number)
        assert [int(job.finish().stdout) for job in jobs] == list(range(14))
    owner = sandbox._owner
    del sandbox, jobs, job, stack
    gc.collect()
    assert psutil.Process().num_fds() <= before
    eventually(lambda: not containers(api, owner))


@full
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_containers_of_its_own(api):
    with DockerSandbox() as sandbox:
        ours = containers(api, sandbox._owner)
        if not (child := os.fork()):
            try:
                with sandbox:
                    code = sandbox.run("exit(7)", limits=ROOMY).exit_code
                os._exit(code)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert sandbox.run("print(1)", limits=ROOMY).stdout == "1\n"
        assert containers(api, sandbox._owner) == ours


def test_a_container_that_was_made_and_never_started_is_removed_later(api):
    owner = uuid.uuid4().hex
    api.create_container("rlvr-base", labels={engine.LABEL: owner})
    engine.remove_stale(api, api.info())
    assert containers(api, owner)
    with pytest.MonkeyPatch.context() as patch:  # Ours alone grows old, as others may be starting theirs.
        listing = api.containers
        aged = lambda row: {**row, "Created": 0} if row["Labels"][engine.LABEL] == owner else row  # noqa: E731
        patch.setattr(api, "containers", lambda **options: list(map(aged, listing(**options))))
        engine.remove_stale(api, api.info())
    assert not containers(api, owner)


@full
def test_an_image_of_your_own_is_used_and_the_hosts_proxy_is_not(image):
    name = image('ENV MINE=1\nUSER nobody\nENTRYPOINT ["false"]')
    with DockerSandbox(image=name) as sandbox:
        sandbox.close()
        sandbox._api._proxy_configs = ProxyConfig(http="http://user:secret@127.0.0.1:9")
        printed = sandbox.run("import os; print(dict(os.environ))", limits=ROOMY).stdout
    assert "'MINE': '1'" in printed
    assert "secret" not in printed


@full
@pytest.mark.parametrize(
    ("lines", "message"), [("VOLUME /data", "volume at /data"), ("ENV PATH=/nowhere", "python3.*not found")]
)
def test_an_unfit_image_is_refused_and_leaves_nothing(api, image, lines, message):
    name = image(lines)
    with pytest.raises(NoSandbox, match=message):
        DockerSandbox(image=name)
    assert not api.containers(all=True, filters={"ancestor": name})


@full
def test_the_image_is_built_on_first_use_or_one_message_says_how(api, image, tmp_path, monkeypatch, capsys):
    name = image("")
    api.remove_image(name)
    shutil.copytree(engine.recipes_folder() / "rlvr-base", tmp_path / name)
    monkeypatch.setattr(engine, "BASE_IMAGE", name)
    monkeypatch.setattr(engine, "recipes_folder", lambda: tmp_path)
    recipe = tmp_path / name / "Dockerfile"
    sound = recipe.read_text()
    recipe.write_text(sound + "COPY absent /\n")
    with pytest.raises(NoSandbox, match=f"could not be built .*absent.* docker build -t {name}"):
        DockerSandbox()
    recipe.write_text(sound)
    with DockerSandbox() as sandbox:
        assert sandbox.describe()["image_id"] == api.inspect_image(name)["Id"]
    assert f"Building the Docker image {name}" in capsys.readouterr().err
