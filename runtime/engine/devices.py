"""Which device and precision a runtime uses."""

import math
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from antiphon._version import __version__
from antiphon.kernels import backends
from antiphon.kernels.linear import int8_available
from antiphon.kernels.support.tuning import architecture
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.base.model import Precision
from antiphon.scheduler.errors import Unsupported

FP8_ARCHITECTURE = 89
WORKING_BYTES = 5 * 2**30  # left free on a GPU, for graphs, activations and prepared voices


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise Unsupported(f"device {name!r} is not supported: use cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise Unsupported(f"device {str(name)!r} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_precision(name: str | None, device: torch.device) -> Precision:
    """The named precision, checked against the device, or else the device's default."""
    if device.type == "cuda":
        offered = [Precision.BFLOAT16, Precision.FP8, Precision.FLOAT32]
    else:
        offered = [Precision.INT8, Precision.FLOAT32] if int8_available() else [Precision.FLOAT32]
    if name is not None and name not in offered:
        raise Unsupported(f"precision {name!r} is not supported on this {device.type}: use {' or '.join(offered)}")
    return Precision(name or offered[0])


def choose_kv_cache(name: str | None) -> KvCache | None:
    if name is not None and name not in list(KvCache):
        raise Unsupported(
            f"kv_cache {name!r} is not supported: use {', '.join(KvCache)}, or None for the model's precision"
        )
    return None if name is None else KvCache(name)


def choose_attention(name: str | None, device: torch.device, kv_cache: KvCache | None = None) -> str:
    """The attention back end. $ANTIPHON_ATTENTION applies only to GPUs, so that it can be set for a whole machine."""
    if name is None and device.type != "cuda":
        return "torch"
    chosen = os.environ.get("ANTIPHON_ATTENTION") or "vllm" if name is None else name
    if chosen not in ("vllm", "flashinfer"):
        source = "ANTIPHON_ATTENTION" if name is None else "attention"
        raise Unsupported(f"{source} {chosen!r} is not supported: use vllm or flashinfer")
    if device.type != "cuda":
        raise Unsupported(f"attention {name!r} needs a CUDA device: on a {device.type}, attention runs in torch")
    if chosen == "flashinfer" and kv_cache in (KvCache.INT8, KvCache.INT4):
        raise Unsupported(f"FlashInfer cannot read {kv_cache} pages: use attention='vllm', or kv_cache='fp8'")
    return chosen


def free_bytes(device: torch.device) -> float:
    """The memory left for weights, slots and pages. Unbounded on a CPU, where a page takes none until it is used."""
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()  # what loading left behind
    return torch.cuda.mem_get_info(device)[0] - WORKING_BYTES


def has_fp8(device: torch.device) -> bool:
    return architecture(device) >= FP8_ARCHITECTURE


def check_backends(device: torch.device, precision: Precision, flashinfer: bool, pages: KvCache | None = None) -> None:
    lack = f"needs an Ada, Hopper or Blackwell card, which {device} is not"
    if precision is Precision.FP8 and not has_fp8(device):
        raise Unsupported(f"precision 'fp8' {lack}: use bfloat16")
    if pages is KvCache.FP8 and not has_fp8(device):
        raise Unsupported(f"kv_cache 'fp8' {lack}: use int8, which is as small")
    for kernel, backend in backends(device, precision.dtype, flashinfer).items():
        if backend.startswith("missing"):
            raise Unsupported(f"{kernel} cannot run on {device} ({backend}); device='cpu' needs nothing more")


def card_name(device: torch.device) -> str:
    """The GPU's name and Triton's version, which is all that a kernel's best launch settings depend on."""
    return f"{torch.cuda.get_device_name(device)}, Triton {_version('triton')}"


def describe(device: torch.device) -> dict[str, Any]:
    precision = choose_precision(None, device)
    attention = choose_attention(None, device)
    linear = "cublas" if device.type == "cuda" else "fbgemm int8" if precision is Precision.INT8 else "torch"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {
        "antiphon": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "vllm": _version("vllm"),
        "flashinfer": _version("flashinfer-python"),
        "device": f"{device} ({name})",
        "precision": str(precision),
        "attention": attention,
        "kernels": backends(device, precision.dtype, attention == "flashinfer") | {"linear": linear},
    }


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{name}, {torch.get_num_threads()} threads"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
