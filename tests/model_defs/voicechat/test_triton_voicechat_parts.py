"""VoiceChat's perception and talker through the Triton kernels and vLLM's attention, against the torch path."""

import pkgutil
from dataclasses import replace
from importlib import import_module

import torch

import antiphon
from antiphon import kernels
from antiphon.engine.startup import set_cuda_arithmetic
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.text.tokenizer import byte_tokenizer
from antiphon.model_defs.voicechat.config import EOS, TINY_PERCEPTION, TINY_TALKER
from antiphon.model_defs.voicechat.perception import FRAME_SAMPLES, Perception
from antiphon.model_defs.voicechat.talker import Talker

# The release's head size, which is no power of two. Few codebooks, as the interpreter is slow.
TALKER = replace(TINY_TALKER, backbone=replace(TINY_TALKER.backbone, head_dim=72), codebooks=3)


@torch.inference_mode()
def two_ticks(device):
    memory, weights = Memory(1, device), Weights("tiny", None, device, Precision.FLOAT32)
    setup = Setup("tiny", Precision.FLOAT32, antiphon.Limits(), memory)
    perception = Perception(TINY_PERCEPTION, weights, memory, 64)
    talker = Talker(TALKER, weights, byte_tokenizer([]), setup, 2)
    memory.allocate_pages()
    talker.kv.table[1] = torch.tensor([3, 1, 2])
    slots, results = torch.tensor([1, 0], device=device), []
    talker.prompt.forward(slots[:1])
    for frame, samples in enumerate(torch.randn(2, 2, FRAME_SAMPLES, generator=torch.Generator().manual_seed(0))):
        results.append(perception(slots, samples.to(device))[0][0])
        results.append(talker(slots, slots * (EOS + frame), slots * frame)[0])
    return [tensor.cpu() for tensor in (*results, talker.kv.pages[:, :, 1:])]


def test_both_paths_agree(monkeypatch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert kernels.backends(device, torch.float32)["sample"].startswith("triton")
    set_cuda_arithmetic()
    ours = two_ticks(device)
    for found in pkgutil.iter_modules(kernels.__path__):
        if hasattr(module := import_module(f"antiphon.kernels.{found.name}"), "use_triton"):
            monkeypatch.setattr(module, "use_triton", lambda _: False)
    torch.testing.assert_close(ours, two_ticks(torch.device("cpu")), atol=1e-4, rtol=0)
