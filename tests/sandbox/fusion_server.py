"""A stand-in for SandboxFusion on loopback, with the habits that the real server (469de08) showed.

It runs Python in a fresh folder with no isolation, and reads the output only after the job has exited.
"""

import base64
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

CUT_AT = 2**15
"""Output past this is dropped without a word. A job that writes more than a pipe holds hangs until its time-out."""


def run_code(request):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for path, data in request.get("files", {}).items():
            (folder / path).write_bytes(base64.b64decode(data))
        (folder / "tmp1234.py").write_text(request["code"])
        started, pipe = time.monotonic(), subprocess.PIPE
        # The shell replaces itself with Python, so a signal is a negative code.
        command = [sys.executable, "-S", "tmp1234.py"]
        with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            process.stdin.close()
            try:
                code = process.wait(request.get("run_timeout", 10))
            except subprocess.TimeoutExpired:
                code = None
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()
            stdout, stderr = (stream.read(CUT_AT).decode() for stream in (process.stdout, process.stderr))
        found = [path for path in request.get("fetch_files", []) if (folder / path).is_file()]
        files = {path: base64.b64encode((folder / path).read_bytes()).decode() for path in found}
    ran = {"status": "TimeLimitExceeded" if code is None else "Finished", "return_code": code}
    ran |= {"execution_time": time.monotonic() - started, "stdout": stdout, "stderr": stderr}
    return response("Success" if code == 0 else "Failed", run_result=ran, files=files)


def response(status, message="", run_result=None, files=()):
    body = {"status": status, "message": message, "compile_result": None, "run_result": run_result}
    return 200, json.dumps(body | {"executor_pod_name": None, "files": dict(files)})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = self.server.answer(request) if self.path == "/run_code" else (404, "{}")
        if status:  # 0 drops the connection.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def fusion_server():
    """It has a `url`, keeps the `requests`, and responds with `answer(request)`, which a test may replace."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.requests, server.answer = f"http://127.0.0.1:{server.server_port}", [], run_code
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
