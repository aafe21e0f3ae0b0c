import torch

from antiphon import kernels

from . import empty

KERNELS = ["sampling"]


def sampler(rows, dtype, vocab, remembered):
    ids = empty(rows, dtype=torch.int64)
    extras = {"history": empty(9, remembered, dtype=torch.int32), "banned": empty(vocab, dtype=torch.bool)}
    kernels.sample(empty(rows, vocab, dtype=dtype), ids, empty(9, 4), ids, ids, **extras if remembered else {})


def run(rows):
    sampler(rows, torch.bfloat16, 151_748, 512)
    sampler(rows, torch.float32, 151_748, 0)
    sampler(rows, torch.float32, 49_152, 64)
