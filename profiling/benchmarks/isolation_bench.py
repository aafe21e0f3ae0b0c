"""One live `cascade` caller, on real weights: beside each kind of misbehaving client, and alone in between."""

import logging
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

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
        alone, rows = call(), []
        before = _megabytes(server)
        for way in ways:
            log.info("calling beside: %s, and then alone", way)
            with _misbehaving(server.url, key, way, str(speech)) as acts:
                caller, admits = call(), _admits_another(dialer)
            _wait_until_idle(server)
            rows.append(_row(way, len(acts), caller, admits, (alone, alone := call())))
        after, tracebacks = _megabytes(server), server.tracebacks
    grown, mapped = (now - was for was, now in zip(before, after, strict=True))
    whole = {"before_mb": before[0], "grown_mb": grown, "mapped_files_grown_mb": mapped, "tracebacks": tracebacks}
    return [*rows, whole | {"met": grown <= MOST_GROWTH_MB and not tracebacks}]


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


def _wait_until_idle(server: Served) -> None:
    while server.metrics()["antiphon_client_bytes"] or server.metrics()["antiphon_sessions"]:
        time.sleep(0.2)


def _megabytes(server: Served) -> tuple[float, float]:
    """Its processes' resident memory at rest: their own, and the pages of files such as libraries and weights."""
    _wait_until_idle(server)
    time.sleep(SETTLE_SECONDS)
    infos = [process.memory_info() for process in server.processes()]
    mapped = sum(getattr(info, "shared", 0) for info in infos)
    return (sum(info.rss for info in infos) - mapped) / 1e6, mapped / 1e6


def _first_audio_ms(caller: Caller, percentile: int) -> float:
    return 1000 * float(np.percentile(caller.player.waits or [np.inf], percentile, method="higher"))


def _row(way: str, acts: int, caller: Caller, admits: bool, alone: tuple[Caller, Caller]) -> Row:
    """`alone` has the calls just before and after, as a machine's speed drifts."""
    p50, p99 = (_first_audio_ms(caller, at) for at in (50, 99))
    alone_p50, alone_p99 = (fmean(_first_audio_ms(each, at) for each in alone) for at in (50, 99))
    served = all(each.served for each in (caller, *alone))
    return {
        "beside": way,
        "its_acts": acts,
        "turns": len(caller.player.waits),
        "first_audio_p99_ms": p99,
        "alone_p99_ms": alone_p99,
        "p99_over_alone": p99 / alone_p99,
        "p50_over_alone": p50 / alone_p50,
        "gaps": caller.player.gaps,
        "dropped": int(bool(caller.failure)),
        "admits_another": admits,
        "met": served and admits and p99 <= MOST_RATIO * alone_p99 and acts > 0,
    }
