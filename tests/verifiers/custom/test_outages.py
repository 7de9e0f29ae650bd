"""A reward whose service, database or GPU is out says nothing about the completion."""

import socket
import sqlite3
import time
import urllib.request

import pytest

from rlvr_lab import Task, as_verifier, reward_info
from rlvr_lab.verifiers.identity import identify

TASK = Task(answer="4")


def outcome(reward, completion="4", **options):
    score = as_verifier(reward, **options)(completion, TASK)
    return score.status, score.retry


@pytest.mark.parametrize("options", [{}, {"timeout": 0.3}], ids=["here", "in a worker"])
def test_a_hang_is_an_outage_only_if_the_reward_calls_a_service(options):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"

        @reward_info(time_limit=0.3)
        def asks(completion):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read()

        @reward_info(time_limit=0.3)
        def sleeps(completion):
            time.sleep(600)

        assert outcome(asks, **options) == ("error", True)
        assert outcome(sleeps, **options) == ("timeout", False)


def test_a_locked_database_is_an_outage_and_a_bad_query_is_not(tmp_path):
    def queries(completion):
        return bool(sqlite3.connect(tmp_path / "db", timeout=0).execute(completion).fetchall())

    holder = sqlite3.connect(tmp_path / "db")
    holder.execute("create table t (x)")
    assert queries("select count(*) from t")
    assert as_verifier(queries)("select nothing", Task()).reward == 0
    holder.execute("begin exclusive")
    assert outcome(queries, "select count(*) from t") == ("error", True)
    holder.close()


def test_a_gpu_out_of_memory_is_an_outage_unless_the_completion_says_so():
    def full(completion):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

    assert outcome(full) == ("error", True)
    assert as_verifier(full)("CUDA out of memory", Task()).reward == 0


def test_a_sibling_that_importlib_loads_is_attested_and_read_afresh(tmp_path):
    source = (
        "import importlib\ndef reward(completion):\n    return importlib.import_module('its_limits').VALUE\n"
    )
    (tmp_path / "reward.py").write_text(source)
    seen = []
    for value in (0, 1):
        (tmp_path / "its_limits.py").write_text(f"VALUE = {value}")
        verifier = as_verifier(f"{tmp_path}/reward.py:reward")
        seen.append(identify(verifier))
        assert verifier("4", TASK).reward == value
    assert seen[0] != seen[1]
