"""One file per kernel: a torch reference that is the specification, a Triton kernel, and a function that picks.

Those that several models share are named here. Slot 0 and page 0 are scratch: any number of padding rows may name
them at once.
"""

from ._backends import backends
from .activation import swiglu
from .attention import PageLayout, paged_attention
from .conv import ConvWeight, pack_conv, pack_conv_strided, pack_conv_transpose, stream_conv
from .history import Live, stream_delay
from .noise import noise_key, normal, uniform
from .norm import rms_norm
from .pages import Pages
from .rope import rope_write
from .sampling import sample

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
