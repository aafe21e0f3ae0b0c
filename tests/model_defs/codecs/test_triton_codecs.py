"""Each codec on Triton equals itself on torch. At full size on a GPU. Two chunks of two rows and a padding row."""

import pytest
import torch

import antiphon
from antiphon.kernels import codebook, conv, depthwise, istft
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.easymagpie import codec as magpie
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat import codec as voicechat

CUDA = torch.cuda.is_available()


def decode_magpie(memory, precision, slots, codes):
    """Generated "random" weights differ between devices and "tiny" ones do not, so the sizes are swapped in."""
    books = magpie.TINY_CODEC.num_codebooks
    codec = magpie.Codec("tiny", Setup("tiny", precision, antiphon.Limits(sessions=2), memory), books, 1024)
    return [codec.forward(slots, codes[n, ..., :books], (slots > 0) & (n == 0)) for n in (0, 1)]


def decode_voicechat(memory, precision, slots, codes):
    weights = Weights("tiny", None, memory.device, precision)
    codec = voicechat.Codec(voicechat.RELEASED_CODEC if CUDA else voicechat.TINY_CODEC, weights, memory)
    return [codec(slots, codes[n, :, 0] % 32) for n in (0, 1)]


@pytest.mark.parametrize("decode", [decode_magpie, decode_voicechat])
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [(Precision.FLOAT32, 1e-4), pytest.param(Precision.BFLOAT16, 1e-2, marks=pytest.mark.full)],
)
def test_the_codec_on_triton_equals_the_codec_on_torch(monkeypatch, decode, precision, tolerance):
    assert conv.use_triton(torch.empty(0, device="cuda" if CUDA else "cpu"))
    if CUDA:
        monkeypatch.setattr(magpie, "TINY_CODEC", magpie.CodecConfig())
    else:  # the interpreter's time goes by the number of tiles
        monkeypatch.setitem(conv._convolve.columns, "BLOCK_STEPS", (2048, 2048))
        monkeypatch.setitem(
            depthwise._convolve_depthwise.columns, "BLOCK_STEPS", lambda s: (4096 // s["BLOCK_OUT"],) * 2
        )
        monkeypatch.setitem(istft._overlap_add_stream.columns, "BLOCK_HOPS", (512, 512))
    codes = torch.randint(1024, (2, 3, 8 if CUDA else 1, 31), generator=torch.Generator().manual_seed(0))

    def samples(device):
        slots = torch.tensor([2, 1, 0], device=device)
        return torch.cat(decode(Memory(2, slots.device), precision, slots, codes.to(device)), 1)[:2].cpu()

    ours = samples("cuda" if CUDA else "cpu")
    for module in (codebook, conv, depthwise, istft):
        monkeypatch.setattr(module, "use_triton", lambda _: False)
    torch.testing.assert_close(ours, samples("cpu"), atol=tolerance, rtol=0)
    assert ours.std() > 0.02
