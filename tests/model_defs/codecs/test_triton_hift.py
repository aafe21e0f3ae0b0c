import pytest
import torch

import antiphon
from antiphon.kernels import conv, istft
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.codecs.token2wav.hift import Hift


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [(Precision.FLOAT32, 2e-5), pytest.param(Precision.BFLOAT16, 2e-3, marks=pytest.mark.full)],
)
def test_the_vocoder_on_triton_equals_the_vocoder_on_torch(monkeypatch, precision, tolerance):
    """At full size on a GPU. Two chunks of two rows and a padding row."""
    device, source, window = ("cuda", "random", 56) if torch.cuda.is_available() else ("cpu", "tiny", 9)
    assert conv.use_triton(torch.empty(0, device=device))
    if device == "cpu":  # the interpreter's time goes by the number of tiles
        monkeypatch.setitem(conv._convolve.columns, "BLOCK_STEPS", (2048, 2048))
        monkeypatch.setitem(istft._overlap_add.columns, "BLOCK_HOPS", (1024, 1024))
    mel = torch.randn(2, 3, window, 80, generator=torch.Generator().manual_seed(0))

    def decode(device):
        memory = Memory(2, torch.device(device))
        hift = Hift(source, Setup(source, precision, antiphon.Limits(sessions=2), memory))
        memory.follow({1: 11, 2: 12})
        slots, frames = torch.tensor([[2, 1, 0], [window, 8, 0]], device=device)
        chunks = [
            hift(slots, mel[n].to(device), frames, (slots > 0) & (n == 0), (slots > 0) & (n == 1)) for n in (0, 1)
        ]
        return [part[:2].cpu() for chunk in chunks for part in chunk]

    ours = decode(device)
    for module in (conv, istft):
        monkeypatch.setattr(module, "use_triton", lambda _: False)
    torch.testing.assert_close(ours, decode("cpu"), atol=tolerance, rtol=0)
    assert ours[2].std() > 0.01
