"""A real JupyterLab server on loopback, and a real browser to look at it."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

QUIET = "gpu quic background-networking component-update sync domain-reliability"
LAB = [sys.executable, "-m", "rlvr_lab.cli", "lab"]


def listening(server):
    return {link.laddr.ip for link in server.net_connections() if link.status == "LISTEN"}


@dataclass
class Lab:
    process: psutil.Process
    port: int
    token: str

    def url(self, notebook):
        return f"http://127.0.0.1:{self.port}/lab/tree/{notebook}?reset&token={self.token}"

    def end_kernels(self):
        for session in json.loads(self.get("/api/sessions")[1]):
            self.get(f"/api/sessions/{session['id']}", method="DELETE")

    def get(self, page, token=None, method="GET"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as link:
            link.request(method, page, headers={"Authorization": f"token {token or self.token}"})
            response = link.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def lab(home, command, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    runtime = home / "runtime"
    folders = {
        "JUPYTER_RUNTIME_DIR": runtime,
        "JUPYTER_CONFIG_DIR": home / "config",
        "JUPYTER_DATA_DIR": home / "data",
    }
    environment = os.environ | {name: str(value) for name, value in (folders | environment).items()}
    with subprocess.Popen(
        [*command, "--no-browser", "--port", str(port)], cwd=home, env=environment
    ) as server:
        try:
            # The server writes its files a moment before it listens.
            while not (any(runtime.glob("jpserver-*-open.html")) and listening(psutil.Process(server.pid))):
                assert server.poll() is None
                time.sleep(0.1)
            info = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
            yield Lab(psutil.Process(server.pid), info["port"], info["token"])
        finally:
            server.terminate()


def prefer(home, plugin, **settings):
    """Set a user's preference, before the page is opened."""
    file = home / "config" / "lab" / "user-settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(settings))


@contextlib.contextmanager
def chromium():
    """It can look up no name, so it reaches nothing but loopback."""
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    flags = [f"--disable-{name}" for name in QUIET.split()]
    flags += [
        "--no-first-run",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        # Chromium's own sandbox does not start as root.
        browser = driver.chromium.launch(
            executable_path=program, args=flags, chromium_sandbox=os.geteuid() != 0
        )
        with contextlib.closing(browser):
            yield browser
