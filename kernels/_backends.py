"""Which back end runs each kernel."""

import torch

from . import _triton
from .attention import flash_version, unified_attention

_OURS = (
    *("rms_norm", "swiglu", "rope_write", "sample", "duplex_policy"),
    *("stream_conv", "stream_delay", "window_conv", "inverse_stft"),
    *("modulated_norm", "guided_euler", "chunk_attention"),
    *("ring_attention", "nearest_codes", "codebook_sum"),
    *("stream_depthwise", "stream_inverse_stft"),
    *("mamba", "relative_attention", "gated_conv"),
)


def backends(device: torch.device | str, dtype: torch.dtype) -> dict[str, str]:
    """Maps each kernel's name to its back end on this device, or to "missing: " and the remedy."""
    device = torch.device(device)
    if device.type != "cuda" and not (device.type == "cpu" and _triton.INTERPRETED):
        ours = attention = "torch"
    elif not _triton.INSTALLED:
        ours = attention = f"missing: {_triton.MISSING}"
    else:
        ours = "triton (interpreter)" if _triton.INTERPRETED else "triton"
        attention = _attention(device, dtype)
    return dict.fromkeys(_OURS, ours) | {"paged_attention": attention}


def _attention(device: torch.device, dtype: torch.dtype) -> str:
    if version := flash_version(device, dtype):
        return f"vllm flash-attention {version}"
    try:
        unified_attention()
    except ImportError as error:
        return f"missing: {error}"
    return "vllm triton"
