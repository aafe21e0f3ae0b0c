"""One file per kernel: a torch reference that is the specification, a Triton kernel, and a function that picks.

Those that several models share are named here. Slot 0 and page 0 are scratch: any number of padding rows may name
them at once.
"""

from antiphon.kernels.activation import swiglu
from antiphon.kernels.attention import PageLayout, paged_attention
from antiphon.kernels.backend_report import backends
from antiphon.kernels.conv import ConvWeight, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv
from antiphon.kernels.noise import noise_key, normal, uniform
from antiphon.kernels.norm import rms_norm
from antiphon.kernels.pages import Pages
from antiphon.kernels.rope import rope_write
from antiphon.kernels.sampling import sample
from antiphon.kernels.stream_history import Live, stream_delay

__all__ = [
    "ConvWeight",
    "Live",
    "PageLayout",
    "Pages",
    "backends",
    "noise_key",
    "normal",
    "pack_conv",
    "pack_conv_strided",
    "pack_conv_transpose",
    "paged_attention",
    "rms_norm",
    "rope_write",
    "sample",
    "stream_conv",
    "stream_delay",
    "swiglu",
    "uniform",
]
