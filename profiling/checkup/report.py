"""Runs the scripted call on a checkpoint: as it was asked for, and then with each narrower setting."""

import gc
import logging
from typing import Any, NamedTuple

from torch import Tensor

from antiphon.api.backend import Backend
from antiphon.engine import devices
from antiphon.kernels.linear import int8_available
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.profiling.checkup.caches import CacheWatcher, relative_error
from antiphon.profiling.checkup.judge import Judge
from antiphon.profiling.checkup.script import Finding, try_stages
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.limits import Limits

log = logging.getLogger("antiphon")


class _Run(NamedTuple):
    findings: list[Finding]
    ranges: list[dict[str, Any]]
    sample: Tensor | None

    @property
    def failed(self) -> str | None:
        return next((finding.stage for finding in self.findings if not finding.passed), None)


def check(model: str, arguments: dict[str, Any], recogniser: str | None, quick: bool) -> dict[str, Any]:
    """The report. `arguments` are those of `Runtime`, and their precision defaults to the device's most exact."""
    device = devices.choose_device(arguments["device"])
    widest = Precision.BFLOAT16 if device.type == "cuda" else Precision.FLOAT32
    precision = devices.choose_precision(arguments["precision"] or widest, device)
    arguments = arguments | {"precision": precision}
    narrower: list[dict[str, Any]] = []
    with Judge(recogniser) as judge:
        whole = _run(model, arguments, judge)
        settings: list[dict[str, Any]] = []
        if whole.ranges and not arguments["kv_cache"]:
            settings += [{"kv_cache": kind} for kind in KvCache if kind is not KvCache.FP8 or devices.has_fp8(device)]
        if (
            whole.ranges
            and precision is widest
            and (devices.has_fp8(device) if device.type == "cuda" else int8_available())
        ):
            settings.append({"precision": Precision.FP8 if device.type == "cuda" else Precision.INT8})
        for setting in [] if quick or whole.failed else settings:
            ((name, value),) = setting.items()
            log.info("trying %s=%s", name, value)
            narrow = _run(model, arguments | setting, judge)
            error = relative_error(narrow.sample, whole.sample)
            narrower.append({"setting": f"{name}={value}", "error": error, "failed": narrow.failed})
    machine = devices.describe(device)
    return {
        "model": model,
        "weights": arguments["weights"],
        "precision": precision,
        "kv_cache": arguments["kv_cache"],
        "machine": {name: machine[name] for name in ("antiphon", "python", "torch", "triton", "vllm", "device")},
        "stages": [finding._asdict() for finding in whole.findings],
        "failed": whole.failed,
        "ranges": whole.ranges,
        "narrow": narrower,
    }


def _run(model: str, arguments: dict[str, Any], judge: Judge) -> _Run:
    gc.collect()  # the last run's weights
    try:
        backend = Backend(model, limits=Limits(sessions=1), **arguments)
    except AntiphonError as error:
        return _Run([Finding("loading", False, str(error))], [], None)
    watcher, findings = CacheWatcher(backend.setup.memory), [Finding("loading", True, "every tensor was taken")]
    with backend:
        backend.observe(watcher.observe)
        try:
            for finding in try_stages(backend, judge):
                findings.append(finding)
                if not finding.passed:  # what follows would be judged on its output
                    break
        except AntiphonError as error:
            findings.append(Finding("running", False, str(error)))
    return _Run(findings, watcher.ranges(), watcher.first)
