import pytest
import torch

import antiphon
from antiphon.kernels import chunk_attention, conv, guided_euler, modulated_norm, normed_taps
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.codecs.token2wav.codec import Timbre
from antiphon.model_defs.codecs.token2wav.config import CODES, MELS, SPEAKER_WIDTH
from antiphon.model_defs.codecs.token2wav.flow import Flow
from antiphon.profiling.benchmarks.codec_precision import decibels


@pytest.mark.full
@torch.inference_mode()
def test_the_flow_in_half_precision_on_triton_is_close_to_float32_on_torch(monkeypatch):
    """Tiny weights. The voice is primed in torch under the interpreter, and the second chunk replaces cached frames."""
    random, card = torch.Generator().manual_seed(0), "cuda" if torch.cuda.is_available() else "cpu"
    assert chunk_attention.use_triton(torch.empty(0, device=card))
    codes = torch.randint(CODES, (3, 1, 30), generator=random)
    voice = codes[0, 0], torch.randn(SPEAKER_WIDTH, generator=random), torch.randn(60, MELS, generator=random)

    def choose(triton):
        for module in (chunk_attention, conv, guided_euler, modulated_norm, normed_taps):
            monkeypatch.setattr(module, "use_triton", lambda tensor: triton or tensor.is_cuda)

    def mel(device, precision, triton):
        stage = Flow("tiny", Setup("tiny", precision, antiphon.Limits(sessions=1), Memory(1, torch.device(device))))
        slots, known, final = (torch.tensor([value], device=device) for value in (1, 30, True))
        choose(False)
        Timbre(stage.prime(*(part.to(device) for part in voice)), stage.caches).forward(slots)
        choose(triton)
        return torch.cat([stage.forward(slots, chunk.to(device), known - 3, final)[0] for chunk in codes[1:]]).cpu()

    figure = decibels(mel("cpu", Precision.FLOAT32, False).numpy(), mel(card, Precision.BFLOAT16, True).numpy())
    print(f"{figure:.1f} dB")
    assert 55 < figure < 90
