import torch

from antiphon.kernels.policy import Controls, Field, Lexicon, duplex_policy

from . import empty

KERNELS = ["policy"]


def run(rows):
    table, ids = empty(151_748, dtype=torch.uint8), empty(rows, dtype=torch.int64)
    lexicon = Lexicon(Controls(151_705, 151_706, 151_703, 151_717, 151_718, 151_721), table, table)
    state = empty(9, len(Field), dtype=torch.int32), empty(9, 512, dtype=torch.int32), empty(9, 4)
    for dtype in (torch.bfloat16, torch.float32):
        for cues in (ids, None):
            duplex_policy(empty(rows, 151_748, dtype=dtype), ids, cues, lexicon, *state, ids)
