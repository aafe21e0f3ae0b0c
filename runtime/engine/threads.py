"""How many threads a CPU's stages run on."""

import math
import os
import threading
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

CGROUP = Path("/sys/fs/cgroup")
SAMPLE_SECONDS = 0.2  # the least time between two looks at the machine's load
STALE_SECONDS = 1.0  # a mean over longer than this, as after a rest, says little about the present
TAKEN_SHARE = 0.35  # of a core, from which another process is taken to need it


def default_threads() -> int:
    """torch's own number, which follows $OMP_NUM_THREADS, within the cores and the CPU quota that this process has."""
    return max(1, min(torch.get_num_threads(), len(_cores()), math.floor(min(_quota(), 2**20))))


class ThreadGovernor:
    """Gives the engine's thread the cores that other processes leave free, up to `most`.

    Threads wait for each other after every operation, so one that has to share its core slows them all.
    """

    def __init__(self, most: int, fixed: bool) -> None:
        self.most, self.threads = most, 0
        self._cores, self._usual = _cores(), torch.get_num_threads()
        self._last = None if fixed or most == 1 else self._sample()

    def adjust(self) -> None:
        """Sets the calling thread's number of threads. Call it before each batch."""
        wanted, last = self.threads or self.most, self._last
        if last and time.monotonic() - last[0] >= SAMPLE_SECONDS and (now := self._sample()):
            self._last, seconds = now, now[0] - last[0]
            if seconds <= STALE_SECONDS:
                free = len(self._cores) - max(0.0, now[1] - last[1]) / seconds
                wanted = max(1, min(self.most, math.floor(free + TAKEN_SHARE)))
        if wanted != torch.get_num_threads():
            torch.set_num_threads(wanted)
            # That also became the default of threads that have yet to use torch. Any other thread can put it back.
            (restoring := threading.Thread(target=torch.set_num_threads, args=[self._usual])).start()
            restoring.join()
        self.threads = wanted

    def _sample(self) -> tuple[float, float] | None:
        """The time, and the seconds for which other processes have used our cores. None where Linux does not say."""
        with suppress(OSError, ValueError), open("/proc/stat") as file:
            rows = (line.split() for line in takewhile(lambda line: line.startswith("cpu"), file))
            ours = [row for row in rows if row[0] != "cpu" and int(row[0][3:]) in self._cores]
            ticks = sum(int(value) for row in ours for value in row[1:4])  # user, nice and system
            return time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
        return None


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quota() -> float:
    """The cores' worth of time that the process's control group allows, in either version of cgroups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
