"""Each module's `run(rows)` launches the kernels of the files in its `KERNELS`, at real shapes on meta tensors."""

import torch


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")
