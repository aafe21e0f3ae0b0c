"""A checkpoint's assets/token2wav, with seeded random weights that the reference's own modules name and shape."""

from pathlib import Path

import torch
from vocoder_files import write_vocoder_files

from antiphon.model_defs.codecs.token2wav.config import FlowConfig
from antiphon.profiling.peers.token2wav_peer import build_flow, flow_yaml, randomise

# No two sizes are the same, so that one read in place of another shows.
SMALL = FlowConfig(24, 3, 40, 3, 2, 16, 2, 4, 48, 2, guidance=0.6)


def write_flow_files(folder, full_size=False):
    assets = Path(folder, "assets", "token2wav")
    assets.mkdir(parents=True, exist_ok=True)
    text = flow_yaml(FlowConfig() if full_size else SMALL)
    flow = build_flow(text, steps=1)
    randomise(flow)
    (assets / "flow.yaml").write_text(text)
    torch.save(flow.state_dict(), assets / "flow.pt")


def write_token2wav_files(folder, full_size=False):
    write_flow_files(folder, full_size)
    write_vocoder_files(folder, full_size)
