import torch

from antiphon import kernels
from antiphon.kernels.fp8 import to_fp8
from antiphon.kernels.pages import FP8, INT4, INT8, page_elements

from . import empty

KERNELS = ["activation", "fp8", "norm", "rope"]


def thinker(rows, dtype, width, hidden, heads, kv_heads, dim, normed):
    x = empty(rows, width, dtype=dtype)
    kernels.rms_norm(x, x[0], 1e-5)
    kernels.rms_norm(x, x[0], 1e-5, x)
    kernels.rms_norm(x, x[0], 1e-5, x, True)
    to_fp8(x)
    kernels.swiglu(empty(rows, 2 * hidden, dtype=dtype))
    qkv, cells = empty(rows, (heads + 2 * kv_heads) * dim, dtype=dtype), empty(rows, dtype=torch.int64)
    norms = (empty(dim, dtype=dtype), empty(dim, dtype=dtype), 1e-6) if normed else None
    for kind in (dtype, FP8, INT8, INT4):
        pages = kernels.Pages.within(empty(2, 9, page_elements(16, kv_heads, dim, kind), dtype=kind), 16, kv_heads, dim)
        kernels.rope_write(qkv, cells, pages, (empty(rows, dim), empty(rows, dim)) if heads else None, norms)


def run(rows):
    thinker(rows, torch.bfloat16, 4096, 11264, 32, 32, 128, normed=False)
    thinker(rows, torch.bfloat16, 960, 2560, 15, 5, 64, normed=False)
    thinker(rows, torch.bfloat16, 4096, 12288, 32, 8, 128, normed=True)
    thinker(rows, torch.bfloat16, 768, 3072, 12, 12, 64, normed=False)
    thinker(rows, torch.float32, 384, 1536, 0, 6, 64, normed=False)
