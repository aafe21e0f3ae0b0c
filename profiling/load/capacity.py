"""The most live callers that a model holds, in this process or behind a URL."""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from antiphon.profiling.load.callers import WAIT_SECONDS, Caller, crowd
from antiphon.profiling.load.dialers import Dial, Dialer
from antiphon.profiling.tables import Row
from antiphon.scheduler.errors import FellBehind

SHARE = 0.99  # of callers, who must never hear a gap
PRECISION = 0.05  # the search ends when a count that holds and one that fails are this close

log = logging.getLogger("antiphon")


def next_count(tried: Mapping[int, bool], start: int, most: int) -> int | None:
    """The next number of callers to try, or None. It doubles or halves from `start`, and then bisects."""
    good = max((count for count in tried if tried[count]), default=0)
    bad = min((count for count in tried if not tried[count]), default=most + 1)
    if bad - good <= max(1, good * PRECISION):
        return None
    if not tried:
        return min(start, most)
    return min(2 * good, most) if bad > most else (good + bad) // 2


def run(dialer: Dialer, seconds: float, most: int, start: int = 1, dial: Dial | None = None) -> list[Row]:
    """Searches for the capacity. Returns a row for each probe, by its number of callers."""
    warm_up(dialer, seconds, dial)
    return sorted(probes(dialer, seconds, most, start, dial), key=lambda row: row["callers"])


def probes(
    dialer: Dialer, seconds: float, most: int, start: int, dial: Dial | None, first_audio_ms: float = math.inf
) -> Iterator[Row]:
    """Runs the search, and yields a row for each probe."""
    tried: dict[int, bool] = {}
    while callers := next_count(tried, start, most):
        row = probe(dialer, callers, seconds, dial, first_audio_ms)
        tried[callers] = row["holds"]
        yield row


def warm_up(dialer: Dialer, seconds: float, dial: Dial | None) -> None:
    """Holds one short call. Raises whatever ends it, other than slowness."""
    log.info("warming up")
    (first,) = crowd(dialer, 1, min(seconds, WAIT_SECONDS), dial)
    if first.failure and not isinstance(first.failure, FellBehind):
        raise first.failure


def probe(dialer: Dialer, callers: int, seconds: float, dial: Dial | None, first_audio_ms: float = math.inf) -> Row:
    """Runs one crowd. It holds if SHARE of it hears no gap, and p99 first audio is within the limit."""
    log.info("trying %d callers", callers)
    with dialer.ticks() as ticks:
        outcome = crowd(dialer, callers, seconds, dial)
    row = _row(outcome, ticks)
    return row | {"holds": row["holds"] and row["first_audio_p99_ms"] < first_audio_ms}


def best(rows: list[Row]) -> Row | None:
    return max((row for row in rows if row["holds"]), key=lambda row: row["callers"], default=None)


def verdict(rows: list[Row]) -> str:
    held = best(rows)
    beyond = next((row for row in rows if not row["holds"]), None)
    if beyond is None:
        cause = "no more were tried"
    elif beyond["refused"] or beyond["failed"]:
        cause = f"of {beyond['callers']}, {beyond['refused']} were refused and {beyond['failed']} failed"
    elif beyond["served"] >= SHARE:
        cause = f"of {beyond['callers']}, first audio took {beyond['first_audio_p99_ms']:,.0f} ms at p99"
    else:
        cause = f"of {beyond['callers']}, {1 - beyond['served']:.0%} heard a gap"
    return f"{held['callers'] if held else 0} live callers; {cause}"


def _row(callers: list[Caller], ticks: list[float]) -> Row:
    served = sum(caller.served for caller in callers) / len(callers)
    return {
        "callers": len(callers),
        "served": served,
        "holds": served >= SHARE,
        "refused": sum(caller.refused for caller in callers),
        "failed": sum(bool(caller.failure) and not caller.refused for caller in callers),
        **_percentiles("first_audio", [wait for caller in callers for wait in caller.player.waits], 50, 99),
        **_percentiles("tick", ticks, 50, 99),
        **_percentiles("sent_late", [late for caller in callers for late in caller.late], 99),
    }


def _percentiles(name: str, seconds: list[float], *ranks: int) -> Row:
    return {
        f"{name}_p{rank}_ms": 1000 * float(np.percentile(seconds, rank, method="higher")) if seconds else None
        for rank in ranks
    }
