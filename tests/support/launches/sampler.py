import torch

from antiphon import kernels
from antiphon.kernels.sampling import Penalty

from . import empty

KERNELS = ["sampling"]


def sampler(rows, dtype, vocab, remembered, rule=Penalty.ONCE):
    ids = empty(rows, dtype=torch.int64)
    extras = {"history": empty(9, remembered, dtype=torch.int32), "banned": empty(vocab, dtype=torch.bool)}
    kernels.sample(
        empty(rows, vocab, dtype=dtype), ids, empty(9, 4), ids, ids, rule=rule, **extras if remembered else {}
    )


def run(rows):
    sampler(rows, torch.bfloat16, 151_748, 512)
    sampler(rows, torch.float32, 151_748, 0)
    sampler(rows, torch.float32, 49_152, 64)
    sampler(rows, torch.bfloat16, 32_000, 0)
    sampler(rows, torch.bfloat16, 2048, 0)
    sampler(rows, torch.bfloat16, 6562, 16, Penalty.EACH)
