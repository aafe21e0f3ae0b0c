"""Which back end runs each kernel."""

import pkgutil
from importlib import import_module
from pathlib import Path

import torch

from antiphon.kernels.attention import FLASH, flash_version, flashinfer_decode, unified_attention
from antiphon.kernels.support import triton_api
from antiphon.kernels.support.checking import KERNELS
from antiphon.kernels.support.tuning import architecture


def backends(device: torch.device | str, dtype: torch.dtype, flashinfer: bool = False) -> dict[str, str]:
    """Maps each kernel's name to its back end on this device, or to "missing: " and the remedy."""
    device = torch.device(device)
    if device.type != "cuda" and not (device.type == "cpu" and triton_api.INTERPRETED):
        ours = attention = "torch"
    elif not triton_api.INSTALLED:
        ours = attention = f"missing: {triton_api.MISSING}"
    else:
        ours = "triton (interpreter)" if triton_api.INTERPRETED else "triton"
        attention = _vllm(device, dtype)
        if flashinfer and not attention.startswith("missing"):
            attention = _flashinfer(device, dtype, attention)
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):  # each adds its kernels to KERNELS
        import_module(f"antiphon.kernels.{module.name}")
    return dict.fromkeys(sorted(KERNELS), ours) | {"paged_attention": attention, "fp8_product": "torch"}


def _vllm(device: torch.device, dtype: torch.dtype) -> str:
    if version := flash_version(device, dtype):
        return f"{FLASH}{version}"
    try:
        unified_attention()
    except ImportError as error:
        return f"missing: {error}"
    return "vllm triton"


def _flashinfer(device: torch.device, dtype: torch.dtype, other: str) -> str:
    if dtype == torch.float32 or architecture(device) // 10 not in (9, 10, 12):
        return "missing: FlashInfer needs bfloat16, and a Hopper or Blackwell card"
    try:
        flashinfer_decode()
    except ImportError as error:
        return f"missing: {error}"
    return f"flashinfer for decoding, and otherwise {other}"
