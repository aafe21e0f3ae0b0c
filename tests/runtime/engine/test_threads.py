"""The number of threads that a CPU's stages run on."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import run, wait_for, watching

import antiphon
from antiphon.engine import threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_the_default_follows_the_quota_and_the_affinity(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "CGROUP", tmp_path)
    monkeypatch.setattr(threads, "_cores", lambda: set(range(6)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert threads.default_threads() == expected


@pytest.mark.filterwarnings("ignore::antiphon.NoiseWarning")
def test_threads_apply_to_the_engine_alone():
    before, seen = torch.get_num_threads(), set()
    runtime = antiphon.Runtime("piper", weights="tiny", device="cpu", threads=3)
    with runtime, watching(runtime, before=lambda *_: seen.add(torch.get_num_threads())):
        run(runtime, "Hello.")
    with ThreadPoolExecutor() as other:
        assert (seen, torch.get_num_threads(), other.submit(torch.get_num_threads).result()) == ({3}, before, before)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_bad_count_is_refused(count):
    with pytest.raises(antiphon.InvalidInput, match="threads"):
        antiphon.Runtime("piper", weights="tiny", threads=count)


def test_cores_that_others_take_are_left_to_them_and_taken_back(monkeypatch):
    others = iter([0, 0.1, 2.0, 6.0, 6.1])  # their seconds of work, after each second
    samples = ((float(second), busy) for second, busy in enumerate(others))
    monkeypatch.setattr(threads, "_cores", lambda: set(range(4)))
    monkeypatch.setattr(threads.ThreadGovernor, "_sample", lambda _: next(samples))
    monkeypatch.setattr(threads, "SAMPLE_SECONDS", -1e9)
    governor = threads.ThreadGovernor(4, fixed=False)
    with ThreadPoolExecutor(1) as engine:
        counts = [engine.submit(lambda: governor.adjust() or torch.get_num_threads()).result() for _ in range(4)]
    assert counts == [4, 2, 1, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the load of each core")
def test_real_busy_processes_are_seen():
    cores = len(os.sched_getaffinity(0))
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        governor = threads.ThreadGovernor(cores, fixed=False)
        with ThreadPoolExecutor(1) as engine:
            wait_for(lambda: engine.submit(governor.adjust).result() or governor.threads == 1)
    finally:
        for process in busy:
            process.kill()
            process.wait()
