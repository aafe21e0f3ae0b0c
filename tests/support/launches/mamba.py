import torch

from antiphon.kernels.mamba import MambaWeights, Rows, mamba

from . import empty

KERNELS = ["mamba"]


def run(rows):
    ids = empty(rows, dtype=torch.int64)
    for heads, dim in ((128, 80), (64, 24)):
        inner, each = heads * dim, empty(heads)
        channels = inner + 2 * 8 * 128
        weights = MambaWeights(empty(4, channels), empty(channels), each, each, each, empty(inner), 8, 1e-5)
        projected, tails = (
            empty(*shape, dtype=torch.bfloat16) for shape in ((rows, inner + channels + heads), (9, 3, channels))
        )
        mamba(
            projected,
            weights,
            tails,
            empty(9, heads, dim, 128),
            Rows(ids, empty(rows + 1, dtype=torch.int32), ids, (1,) * rows),
        )
