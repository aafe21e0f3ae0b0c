import torch

from antiphon.kernels import flow

from . import empty

KERNELS = ["flow"]


def attend(rows, heads, dim, cells, operands, dtype):
    frames, numbers = 16 * rows, empty(rows, dtype=torch.int64)
    chunk = flow.Chunk(numbers, numbers, numbers, empty(rows, frames, dtype=torch.int64), cells)
    cache, norm = empty(9, 160, 2, heads, cells, dim, dtype=dtype)[:, 0], (empty(dim), empty(dim))
    flow.chunk_attention(empty(rows, frames, 3, heads, dim, dtype=operands), norm, norm, cache, chunk)


def run(rows):
    x, vector = empty(rows, 50, 512), empty(512)
    flow.modulated_norm(x, (vector, vector), 1e-6)
    flow.modulated_norm(x, (vector, vector), 1e-6, (vector, x.half()), torch.float16)
    flow.guided_euler(empty(rows, rows, 80), empty(2 * rows, rows, 80), 0.7, 1 / rows)
    attend(rows, 8, 64, 400, torch.float16, torch.float16)
    attend(rows, 8, 64, 400, torch.float32, torch.float32)
    attend(rows, 2, 16, 200, torch.float16, torch.float16)
