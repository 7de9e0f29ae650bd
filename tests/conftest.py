import functools
import gc
import os
import shutil
import signal
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")

# A shell starts background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads an audit that an earlier run left."""
    os.environ["RLVR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def datasets():
    """The folder of public data sets, which is kept outside the project."""
    folder = Path(os.environ.get("RLVR_DATASETS", ROOT.parent / "shared" / "datasets"))
    if not folder.is_dir():
        pytest.skip("the public data sets are not here; set RLVR_DATASETS to their folder")
    return folder


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny random model of that kind."""
    from tests.tiny import save_tiny_model

    return functools.cache(lambda kind: str(save_tiny_model(kind, tmp_path_factory.mktemp(kind))))


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    """The folder of a tiny random Llama with a chat tokenizer."""
    return tiny_models("llama")


@pytest.fixture(scope="session")
def real_server(tiny_model, tmp_path_factory):
    """The address of a `transformers serve` whose model is named `tiny_model`. For tests marked `full`."""
    from tests.servers import transformers_serve

    with transformers_serve(tiny_model, tmp_path_factory.mktemp("serve") / "log") as url:
        yield url


@pytest.fixture(scope="module")
def sandbox():
    """The default back end."""
    from rlvr_lab import NoSandbox, open_sandbox

    try:
        opened = open_sandbox()
    except NoSandbox as error:
        pytest.skip(str(error))
    with opened:
        yield opened


def pytest_configure(config):
    """A lesson shows a finished run instead of making it again, so nbmake must find none from an earlier test."""

    def clear():
        for folder in ROOT.glob("notebooks/runs/*-smoke-*"):
            shutil.rmtree(folder)

    if config.getoption("nbmake", False) and not hasattr(config, "workerinput"):
        clear()
        config.add_cleanup(clear)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports only the files that have such a test, and so needs only their packages."""
    if config.option.markexpr != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(b"pytest.mark.gpu" in file.read_bytes() for file in files) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a process. So do the lessons, which need gigabytes, and folders that share workers."""
    for item in items:
        together = item.path.parent.name in ("notebooks", "sandbox", "kernels")
        group = (item.path.parent if together else item.path).relative_to(ROOT).as_posix()
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Training collects garbage to free its model, and would walk every imported library's objects each time."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With RLVR_NO_SKIPS set, as in CI, only a test that needs a GPU may skip."""
    report = yield
    if report.skipped and os.environ.get("RLVR_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip here. {report.longrepr[2]}"
    return report
