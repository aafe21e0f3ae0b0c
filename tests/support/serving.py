"""The one way that tests start a server: the real command, on a free loopback port."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from harness import PATIENCE, wait_for
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process):
        self.process = process
        self.lines = []  # of its log
        self._reader = threading.Thread(target=lambda: self.lines.extend(process.stderr), daemon=True)
        self._reader.start()
        self.http = httpx.Client(base_url=self.logged(r"listening at (\S+)")[1], timeout=PATIENCE, trust_env=False)
        self.url = str(self.http.base_url).rstrip("/")
        self.ws = self.url.replace("http", "ws", 1)

    @property
    def log(self):
        return "".join(self.lines)

    @property
    def engine(self):
        (engine,) = self._children("antiphon.server.engine.process")
        return engine

    @property
    def workers(self):
        return self._children("antiphon.server.worker")

    def _children(self, module):
        return [child for child in psutil.Process(self.process.pid).children() if module in child.cmdline()]

    def logged(self, pattern):
        wait_for(lambda: re.search(pattern, self.log) or not self._reader.is_alive())
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def metrics(self):
        """By name, or by `name:label` for one with labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {":".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}

    def resources(self):
        metrics = self.metrics()
        return [metrics[f"antiphon_{name}"] for name in ("sessions", "slots_free", "pages_free")]

    def wait_until_empty(self):
        wait_for(lambda: self.metrics()["antiphon_sessions"] == 0)

    def exit_status(self):
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status


@contextmanager
def serving(*flags, ready=True, program=("-m", "antiphon.serve"), env=None):
    """Fails if the server has logged a traceback: nothing that a client does may cause one."""
    support = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(support), str(support / "seeded"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", *program, "--port", "0", *map(str, flags)]
    environment = os.environ | {"PYTHONPATH": path} | (env or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            server = Server(process)
            if ready:
                server.logged("serving .* at")
            yield server
            server.http.close()
            process.terminate()
            server.exit_status()
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()


def tiny(model, *flags, **how):
    return serving("--model", model, "--weights", "tiny", "--device", "cpu", "--precision", "float32", *flags, **how)


def certificate(folder):
    """The files of a self-signed certificate for 127.0.0.1, and of its key."""
    files = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files
