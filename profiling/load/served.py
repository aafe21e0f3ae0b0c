"""A server of a benchmark's own, on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from antiphon.scheduler.errors import AntiphonError

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Served:
    url: str
    pid: int
    tracebacks: int = 0  # in its log

    def processes(self) -> list[Any]:
        """Its process and all below that, as psutil's."""
        import psutil

        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]

    def model(self) -> dict[str, Any]:
        with _DIRECT.open(f"{self.url}/v1/models") as response:
            return dict(json.load(response)["data"][0])

    def metrics(self) -> dict[str, float]:
        with _DIRECT.open(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples if not sample.labels}


@contextmanager
def served(*arguments: str, **variables: str) -> Iterator[Served]:
    """Runs Python with these arguments and environment variables, and waits until it serves."""
    keyless = {name: value for name, value in os.environ.items() if name != "ANTIPHON_API_KEY"}
    with subprocess.Popen(
        [sys.executable, "-P", *arguments], stderr=subprocess.PIPE, text=True, env=keyless | variables
    ) as process:
        log, last = process.stderr, deque([""], maxlen=1)
        assert log

        def watch() -> None:
            for line in log:
                server.tracebacks += line.startswith("Traceback")

        try:
            while not (found := re.search(r"serving \S+ at (\S+)", last[0])):
                if not (line := log.readline()):
                    raise AntiphonError(f"the server did not start: {last[0].removeprefix('antiphon: ')}")
                last.append(line)
            server, watcher = Served(found[1], process.pid), threading.Thread(target=watch, daemon=True)
            watcher.start()
            yield server
        finally:
            process.terminate()
            process.wait()
        watcher.join()
