"""Mimi's checkpoint in its real layout, made from the moshi package's own modules."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from antiphon.model_defs.codecs.mimi.config import FILE, Config
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.peers.moshi_peer import build_mimi, moshi, randomise_mimi

SMALL = Config(filters=4, width=128, heads=2, layers=2, hidden=96, code_width=16)
SMALL_CODEBOOKS = 12


def write_mimi(folder, full_size=False):
    """Returns the folder."""
    with torch.random.fork_rng([]):
        model = moshi().loaders.get_mimi(None) if full_size else build_mimi(SMALL, SMALL_CODEBOOKS)
    randomise_mimi(model)
    # The package renames these two as it loads.
    tensors = {
        name.replace("in_projs.0.weight", "in_proj_weight").replace("out_projs.0.", "out_proj."): tensor
        for name, tensor in model.state_dict().items()
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder) / FILE)
    return folder


def their_mimi(source):
    """The moshi package's MimiModel with 8 codebooks. At full size, nothing of ours sets it up."""
    path = Checkpoint(str(source)).file(FILE)
    tensors = load_file(path)
    if len(tensors["encoder.model.0.conv.conv.bias"]) != SMALL.filters:
        return moshi().loaders.get_mimi(path).requires_grad_(False)
    model = build_mimi(SMALL, SMALL_CODEBOOKS)
    model.load_state_dict(tensors)
    return model
