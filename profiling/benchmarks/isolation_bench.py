"""One live `cascade` caller, on real weights: alone, and then beside each kind of misbehaving client."""

import logging
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from antiphon.audio.files import pcm16
from antiphon.profiling.load import misbehaving
from antiphon.profiling.load.callers import Caller, crowd, spoken_question
from antiphon.profiling.load.dialers import Dial
from antiphon.profiling.load.remote_dialer import Remote
from antiphon.profiling.load.served import Served, served
from antiphon.profiling.tables import Row
from antiphon.scheduler.errors import AntiphonError

MOST_RATIO = 1.5  # of the caller's p99 first audio, over its own when alone
MOST_GROWTH_MB = 50
SETTLE_SECONDS = 4  # for the server to give memory back
LIMITS = "--limit=live_sessions=4", "--limit=connections=150"
PERSONA, QUESTION = "Reply in one short sentence.", "What is the capital of France?"

# The limit on open files that most systems give a service.
_SERVE = """import resource, runpy
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
runpy.run_module("antiphon.serve", run_name="__main__")"""

log = logging.getLogger("antiphon")


def run(
    device: torch.device, seconds: float = 20, ways: Iterable[str] = tuple(misbehaving.WAYS), weights: str | None = None
) -> list[Row]:
    key, flags = (
        secrets.token_hex(),
        [f"--device={device}", "--port=0", *LIMITS, *([f"--weights={weights}"] if weights else [])],
    )
    with served("-c", _SERVE, *flags, ANTIPHON_API_KEY=key) as server, tempfile.TemporaryDirectory() as folder:
        dialer = Remote(server.url, "cascade", key)
        speech = Path(folder, "speech.pcm")
        speech.write_bytes(pcm16(spoken_question(misbehaving.RATE, dialer.generated)).tobytes())

        def call() -> Caller:
            return crowd(dialer, 1, seconds, Dial(instructions=PERSONA), QUESTION)[0]

        log.info("calling alone")
        crowd(dialer, 1, min(seconds, 1), Dial(instructions=PERSONA), QUESTION)  # warms up
        first, rows = call(), []
        before = _megabytes(server)
        for way in ways:
            log.info("calling beside: %s", way)
            with _misbehaving(server.url, key, way, str(speech)) as acts:
                caller, admits = call(), _admits_another(dialer)
            rows.append((way, len(acts), caller, admits))
        log.info("calling alone")
        last = call()
        after, tracebacks = _megabytes(server), server.tracebacks
    alone = (_p99_ms(first) + _p99_ms(last)) / 2
    calls = [_row(*row, alone) for row in [("alone, first", 0, first, True), *rows, ("alone, last", 0, last, True)]]
    grown, mapped = (now - was for was, now in zip(before, after, strict=True))
    whole = {"before_mb": before[0], "grown_mb": grown, "mapped_files_grown_mb": mapped, "tracebacks": tracebacks}
    return [*calls, whole | {"met": grown <= MOST_GROWTH_MB and not tracebacks}]


@contextmanager
def _misbehaving(*arguments: str) -> Iterator[list[bytes]]:
    """Runs a misbehaving client in a process of its own. Afterwards, the list has an entry for each of its acts."""
    command, acts = [sys.executable, "-P", "-m", misbehaving.__name__, *arguments], list[bytes]()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield acts
        finally:
            process.kill()
            acts += process.communicate()[0].splitlines()


def _admits_another(dialer: Remote) -> bool:
    async def dial() -> None:
        async with dialer.call(Dial()):
            pass

    try:
        dialer.run(dial())
    except AntiphonError:
        return False
    return True


def _megabytes(server: Served) -> tuple[float, float]:
    """Its processes' resident memory at rest: their own, and the pages of files such as libraries and weights."""
    while server.metrics()["antiphon_client_bytes"] or server.metrics()["antiphon_sessions"]:
        time.sleep(1)
    time.sleep(SETTLE_SECONDS)
    infos = [process.memory_info() for process in server.processes()]
    mapped = sum(getattr(info, "shared", 0) for info in infos)
    return (sum(info.rss for info in infos) - mapped) / 1e6, mapped / 1e6


def _p99_ms(caller: Caller) -> float:
    return 1000 * float(np.percentile(caller.player.waits or [np.inf], 99, method="higher"))


def _row(way: str, acts: int, caller: Caller, admits: bool, alone_ms: float) -> Row:
    ratio = _p99_ms(caller) / alone_ms
    return {
        "beside": way,
        "its_acts": acts,
        "turns": len(caller.player.waits),
        "first_audio_p99_ms": _p99_ms(caller),
        "over_alone": ratio,
        "gaps": caller.player.gaps,
        "dropped": int(bool(caller.failure)),
        "admits_another": admits,
        "met": caller.served and admits and ratio <= MOST_RATIO and (acts > 0 or way.startswith("alone")),
    }
